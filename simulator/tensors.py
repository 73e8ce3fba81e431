"""What a run of bytes holds."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

_SHORT_NAMES = {
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "bf16",
}
_LONG_NAMES = {short: name for name, short in _SHORT_NAMES.items()}


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return _SHORT_NAMES.get(dtype.name, dtype.name)


def dtype_named(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`."""
    try:
        dtype = np.dtype(_LONG_NAMES.get(name, name))
    except TypeError:
        raise ValueError(f"{name!r} is not a dtype") from None
    if not is_numeric(dtype):
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or hasattr(ml_dtypes, dtype.name)


@cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


DType: TypeAlias = Annotated[np.dtype[Any], PlainValidator(dtype_named), PlainSerializer(dtype_name)]


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape
    layout: str = "ND"

    @classmethod
    def of(cls, array: Array) -> "TensorType":
        return cls(array.dtype, array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape | list[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape), self.layout)

    def with_dtype(self, dtype: Any) -> "TensorType":
        return TensorType(np.dtype(dtype), self.shape, self.layout)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"
