"""A place in a checkpoint's tree of modules. It gives that module's parameters, and its name to the nodes there."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npulab.compiler.frontend.language.checkpoint import Checkpoint
from npulab.compiler.graph import Node, Op, Origin, Value, origin
from npulab.compiler.graph.scopes import module_scope
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import Reshape
from npulab.simulator.program.tensors import TensorType


@dataclass(frozen=True)
class Submodule:
    checkpoint: Checkpoint
    dtype: np.dtype[Any]
    path: str = ""
    _parameters: dict[str, Value] = field(default_factory=dict)
    """Those of the whole tree, so that a tied one is one value."""

    def __truediv__(self, child: str | int) -> "Submodule":
        return Submodule(self.checkpoint, self.dtype, self.name_of(str(child)), self._parameters)

    def name_of(self, member: str) -> str:
        return ".".join(filter(None, (self.path, member)))

    def has(self, parameter: str) -> bool:
        return self.name_of(parameter) in self.checkpoint.tensors

    def parameter(self, member: str, *shape: int, copy: str = "") -> Value:
        if (name := self.name_of(member)) not in self._parameters:
            weight = self.checkpoint.weight(name, TensorType(self.dtype, shape), copy)
            with origin(Origin(name, (name,), scope=module_scope(self.path))):
                self._parameters[name] = Constant(weight, name, learnt=True)()
        return self._parameters[name]

    def node(self, op: Op, *inputs: Value | None, name: str = "") -> Node:
        """A node that is called as the module is or, if it does only a part of its work, `module/name`."""
        name = "/".join(filter(None, (self.path, name)))
        with origin(Origin(name, (), (name,), op.type_name, module_scope(self.path))):
            return op.node(*inputs)

    def __call__(self, op: Op, *inputs: Value | None, name: str = "") -> Value:
        return self.node(op, *inputs, name=name).output

    def view(self, x: Value, *shape: int) -> Value:
        return x if x.shape == shape else self(Reshape(shape), x, name="view")
