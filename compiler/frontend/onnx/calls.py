"""An ONNX node on its way in, with its inputs resolved and its attributes decoded."""

from dataclasses import dataclass, replace
from typing import Any

from npulab.compiler.graph import UnsupportedError, Value, Weight
from npulab.compiler.ops.storage import Constant

MAX_STEERING_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Call:
    domain: str
    op_type: str
    version: int
    """The opset of the node's domain in its model."""
    inputs: tuple[Value | None, ...]
    attributes: dict[str, Any]
    outputs: int
    """How many outputs the node declares."""
    used_outputs: int
    """How many of them it takes to cover all that are read."""
    first_output: str

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operand(self) -> Value:
        """The first input, which the schema has made sure of."""
        assert self.inputs[0]
        return self.inputs[0]

    def with_input(self, position: int, value: Value | None) -> "Call":
        padded = [*self.inputs, *[None] * (position + 1 - len(self.inputs))]
        return replace(self, inputs=(*padded[:position], value, *padded[position + 1 :]))

    def with_attributes(self, **changes: Any) -> "Call":
        """None removes an attribute."""
        merged = self.attributes | changes
        return replace(self, attributes={key: value for key, value in merged.items() if value is not None})

    def with_attribute_as_input(self, name: str, position: int, dtype: Any) -> "Call":
        if name not in self.attributes:
            return self
        return self.with_input(position, constant(self.attributes[name], dtype)).with_attributes(**{name: None})


def constant(values: Any, dtype: Any) -> Value:
    return Constant(Weight.of(values, dtype))()


def known(value: Value) -> Any:
    """The elements of a value that steers an op, as a Python number or list."""
    if value.weight is None or value.type.size > MAX_STEERING_ELEMENTS:
        raise UnsupportedError(f"it depends on {value.name!r}, which is known only at run time")
    return value.weight.load().tolist()
