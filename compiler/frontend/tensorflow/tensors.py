"""The tensors of the ONNX model that is being written, and what is known of each before it runs."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from npulab.compiler.frontend.tensorflow.protos import Dims, NumpyType
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.limits import require_possible
from npulab.simulator.program.tensors import Array, TensorType

INT32, INT64, FLOAT32, BOOL = (np.dtype(kind) for kind in (np.int32, np.int64, np.float32, np.bool_))
MAX_FOLDED = 64


class Provenance(IntEnum):
    """What a constant was before its graph was frozen. Of two findings, the later in this list holds."""

    LITERAL = 0
    UNCLEAR = 1
    VARIABLE = 2
    STATISTIC = 3


@dataclass(eq=False)
class TranslatedTensor:
    dtype: NumpyType
    dims: Dims | None
    name: str = ""
    is_named: bool = False
    """Whether `name` is the user's, and so comes first where two tensors want it."""
    stored: Array | None = None
    """The elements of a constant that no node gives."""
    is_weight: bool = False
    provenance: Provenance = Provenance.LITERAL
    is_constant: bool = False
    value: Array | None = None
    """The elements, if they are few and known."""
    outline: Array | None = None
    """For sizes of which only some are known: floats, with NaN for the others."""
    first: "TranslatedTensor | None" = None
    """The same elements with the channels first, if they were computed that way."""
    flattened: "TranslatedTensor | None" = None
    """The channels-first image whose channels-last form was reshaped to these rows."""
    interleaved: "tuple[TranslatedTensor, list[int]] | None" = None
    """The channels-first image whose blocks, of these sizes, were moved to this batch."""
    is_sequence: bool = False

    def __post_init__(self) -> None:
        if self.dims:
            require_possible(TensorType(self.dtype, tuple(1 if size is None else size for size in self.dims)))

    @property
    def shape(self) -> Dims:
        if self.dims is None:
            raise UnsupportedError(f"it needs the rank of {self.name!r}; --input-shape may settle it")
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and None not in self.dims

    @property
    def is_small(self) -> bool:
        return self.is_static and math.prod(map(self.size_of, range(self.rank))) <= MAX_FOLDED

    def size_of(self, axis: int) -> int:
        if (size := self.shape[axis]) is None:
            raise UnsupportedError(f"it needs the size of axis {axis} of {self.name!r}; --input-shape may settle it")
        return size

    def axis(self, axis: int) -> int:
        """Counted from the front, where the rank is known."""
        if self.dims is not None and not -self.rank <= axis < self.rank:
            raise ShapeError(f"{self.name!r} has {self.rank} axes, and so no axis {axis}")
        return axis if self.dims is None else axis % self.rank

    def known(self) -> Array:
        if (values := self.stored if self.value is None else self.value) is None:
            raise UnsupportedError(f"it needs {self.name!r} to be a constant")
        return values

    def integers(self) -> list[int]:
        return [int(each) for each in self.known().ravel()]

    def integer(self) -> int:
        return int(self.known().item())

    @property
    def sizes(self) -> Dims | None:
        """The shape that this vector holds, as far as it is known."""
        if (values := self.outline if self.value is None else self.value) is not None:
            return tuple(int(size) if size >= 0 else None for size in values.ravel())
        return (None,) * length if self.dims and (length := self.dims[0]) is not None else None


Operand: TypeAlias = TranslatedTensor | int | float | list[int] | None
"""A number takes the dtype of the tensors beside it, and a list is of int64."""


@dataclass(eq=False)
class PendingNode:
    """An ONNX node, whose tensors get their final names when the model is written."""

    op: str
    inputs: list[TranslatedTensor | None]
    outputs: list[TranslatedTensor]
    attributes: dict[str, Any]
    name: str
    domain: str = ""
    is_named: bool = False


@dataclass(eq=False)
class TranslatedBody:
    inputs: list[TranslatedTensor] = field(default_factory=list)
    steps: list[PendingNode] = field(default_factory=list)
    outputs: list[TranslatedTensor] = field(default_factory=list)
    checks: list[TranslatedTensor] = field(default_factory=list)
    """A result of each step that can stop the run, and so stays though nothing reads it."""
    is_root: bool = False


def constant(values: Any, dtype: Any = INT64) -> TranslatedTensor:
    array = np.asarray(values, dtype)
    small = array if array.size <= MAX_FOLDED and array.dtype != object else None
    return TranslatedTensor(array.dtype, array.shape, "constant", stored=array, is_constant=True, value=small)


def either(first: Dims | None, second: Dims | None) -> Dims | None:
    """What two shapes agree on."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))
