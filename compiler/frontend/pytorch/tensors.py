"""Converts between PyTorch's tensors and arrays, by their bytes, since NumPy itself has no bfloat16 or float8."""

from typing import Any

import numpy as np
import torch

from npulab.simulator.program.tensors import Array, dtype_named


def dtype_of(tensor: Any) -> np.dtype[Any]:
    return dtype_named(str(tensor.dtype).removeprefix("torch."))


def to_array(tensor: Any) -> Array:
    """Return a copy of a tensor's values, which later changes to the tensor do not reach."""
    data = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy()
    array: Array = data.view(dtype_of(tensor)).reshape(tuple(tensor.shape))
    return array


def to_tensor(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values
    array = np.array(values, order="C")
    data = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)
