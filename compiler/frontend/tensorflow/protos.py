"""TensorFlow's dtypes, shapes and tensors as NumPy's. The numbers are those of its `types.proto`."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from npulab.compiler.graph import UnsupportedError
from npulab.compiler.limits import require_possible
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, TensorType

Dims: TypeAlias = tuple[int | None, ...]
NumpyType: TypeAlias = np.dtype[Any]

INT32, INT64, FLOAT32, BOOL, STRING = map(np.dtype, ("int32", "int64", "float32", "bool", "object"))
_MAX_SPELT_OUT = 1 << 28
_REFERENCE_OFFSET = 100
_STORAGE: dict[int, tuple[type[Any] | NumpyType, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    7: (STRING, "string_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (ml_dtypes.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
    # The quantised types are integers whose range is kept elsewhere.
    11: (np.int8, "int_val"),
    12: (np.uint8, "int_val"),
    13: (np.int32, "int_val"),
}
_FOREIGN = {8: "complex64", 18: "complex128", 20: "resource", 21: "variant"}


def dtype_of(number: int) -> NumpyType:
    if (plain := number % _REFERENCE_OFFSET) not in _STORAGE:
        raise UnsupportedError(f"npulab has no tensors of the dtype {_FOREIGN.get(plain, number)}")
    return np.dtype(_STORAGE[plain][0])


def number_of(dtype: NumpyType) -> int:
    return next(number for number, (kind, _) in _STORAGE.items() if kind == dtype)


def dims_of(shape: Any) -> Dims | None:
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def common_dims(first: Dims | None, second: Dims | None) -> Dims | None:
    """Return what two shapes agree on."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def array_of(tensor: Any) -> Array:
    """Decode a TensorProto. A list of values that is too short repeats its last, and a single value takes no memory."""
    dtype, shape = dtype_of(tensor.dtype), tuple(dim.size for dim in tensor.tensor_shape.dim)
    if min(shape, default=0) < 0:
        raise InputError(f"its tensor has the negative dimensions {list(shape)}")
    require_possible(TensorType(dtype, shape))
    size, field = math.prod(shape), _STORAGE[tensor.dtype % _REFERENCE_OFFSET][1]
    if content := tensor.tensor_content:
        if dtype == STRING or len(content) != size * dtype.itemsize:
            raise InputError(f"its tensor has {len(content)} bytes, which do not fill {dtype.name}{list(shape)}")
        return np.frombuffer(content, dtype).reshape(shape)
    listed = list(getattr(tensor, field)) or [b"" if dtype == STRING else 0]
    values = np.array(listed).astype(np.uint16).view(dtype) if field == "half_val" else np.array(listed, dtype)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    if not len(values) <= size <= _MAX_SPELT_OUT:
        raise InputError(f"its tensor lists {len(values)} values for the shape {list(shape)}")
    return np.concatenate([values, values[-1:].repeat(size - len(values))]).reshape(shape)
