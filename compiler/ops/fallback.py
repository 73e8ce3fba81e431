"""Ops with no kernel of ours, which a library runs on the CPU engine."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.tensorflow_parts import run_in_tensorflow
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import Engine, OpClass


class Fallback(Op):
    """An ONNX op, run by `onnx.reference`."""

    domain: ClassVar[str | None] = None
    op_class = OpClass.OTHER
    widens = False

    op_type: str
    model: bytes
    """An ONNX model of the one node, at the newest opset: the library is silently wrong on some older ones."""
    results: tuple[TensorType, ...]

    @property
    def type_name(self) -> str:
        return self.op_type

    @property
    def attributes(self) -> dict[str, Any]:
        return {"op_type": self.op_type}

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def engine(self, operands: Sequence[TensorType]) -> Engine:
        return Engine.CPU

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        # The copies keep device memory safe from the few reference kernels that change their inputs.
        feeds = dict(zip(self.evaluator.input_names, map(np.array, inputs), strict=True))
        try:
            return tuple(self.evaluator.run(None, feeds))
        except Exception as error:
            raise ShapeError(f"onnx.reference failed: {error.__cause__ or error}") from None

    @cached_property
    def evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.model)


class TensorFlowOp(Fallback):
    """A TensorFlow op with no translation, run by TensorFlow. Its `model` is a `TensorFlowSubgraph`, as text."""

    domain = DEVICE_DOMAIN

    def fold(self, node: Node, types: Sequence[TensorType]) -> None:
        """Never fold, since the weight could be read where the user has not allowed TensorFlow."""

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        try:
            return tuple(run_in_tensorflow(self.op_type, self.model.decode(), inputs))
        except InputError as error:
            raise ShapeError(str(error)) from None
