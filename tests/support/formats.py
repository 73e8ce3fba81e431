"""The blocked layouts by their index formulas, sharing nothing with the simulator's reshapes."""

import numpy as np


def laid_out(values, layout):
    c0 = 32 if values.dtype in (np.int8, np.uint8) else 16
    if layout == "ND":
        return values
    if layout == "FRACTAL_NZ":
        *batch, m, k = np.indices(values.shape)
        place = (*batch, k // c0, m // 16, m % 16, k % c0)
        return _placed(values, place, (16, c0))
    (n, c, h, w), (height, width) = np.indices(values.shape), values.shape[2:]
    if layout == "NC1HWC0":
        return _placed(values, (n, c // c0, h, w, c % c0), (c0,))
    if layout == "FRACTAL_Z":
        return _placed(values, (c // c0 * height * width + h * width + w, n // 16, n % 16, c % c0), (16, c0))
    assert layout == "C1HWNCoC0"
    c, n = n, c  # ONNX has a depthwise filter's channel first
    return _placed(values, (c // c0, h, w, n, c % c0, c % c0), (c0, c0))


def _placed(values, place, block):
    stored = np.zeros((*(index.max() + 1 for index in place[: -len(block)]), *block), values.dtype)
    stored[place] = values
    return stored
