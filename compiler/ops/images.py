"""Image preprocessing on the device, from a decoder's bytes to the floats that a network takes."""

from typing import Literal

import numpy as np

from npulab.compiler.graph import Op, ShapeError
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass

CHANNELS = {"RGB": 3, "XRGB": 4, "RGBX": 4, "NV12": 1, "GREY": 1}
"""The last dimension of an image in each format. NV12 has half as many rows again, which hold its colour."""


class Preprocess(Op):
    """Crops an image, swaps its channels, converts its colours, normalises it and pads it, in that order."""

    domain = DEVICE_DOMAIN
    op_class = OpClass.TRANSPOSE
    widens = False

    format: Literal["RGB", "XRGB", "RGBX", "NV12", "GREY"] = "RGB"
    crop: tuple[int, int, int, int] | None = None
    """The crop's top, left, height and width."""
    swap: bool = False
    """Whether to swap red with blue, or in NV12, U with V."""
    matrix: tuple[int, int, int, int, int, int, int, int, int] | None = None
    """The colour matrix by rows, in 256ths. It multiplies the pixel less `input_bias`, and `output_bias` is added."""
    input_bias: tuple[int, int, int] = (0, 0, 0)
    output_bias: tuple[int, int, int] = (0, 0, 0)
    mean: tuple[float, float, float] = (0, 0, 0)
    scale: tuple[float, float, float] = (1, 1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The padding at the top, bottom, left and right."""
    pad_value: float = 0
    channels: Literal[1, 3] = 3
    channels_last: bool = False

    def infer(self, image: TensorType) -> TensorType:
        depth = CHANNELS[self.format]
        if image.dtype != np.uint8 or image.rank != 4 or image.shape[3] != depth:
            raise ShapeError(f"an image in {self.format} is u8[batch,rows,columns,{depth}], got {image}")
        batch, rows, columns, _ = image.shape
        if self.format == "NV12":
            if rows % 3 or columns % 2:
                raise ShapeError(f"an image in NV12 has an even height and width, and so cannot be {image}")
            rows = rows * 2 // 3
        top, left, height, width = self.crop or (0, 0, rows, columns)
        if min(top, left, height, width, *self.pads) < 0 or top + height > rows or left + width > columns:
            raise ShapeError(
                f"{height} × {width} pixels from ({top}, {left}) do not lie in an image of {rows} × {columns}"
            )
        sides = height + sum(self.pads[:2]), width + sum(self.pads[2:])
        shape = (batch, *sides, self.channels) if self.channels_last else (batch, self.channels, *sides)
        return TensorType(np.dtype(np.float32), shape)

    def compute(self, image: Array) -> Array:
        pixels = self._unpacked(image).astype(np.int32)
        if self.crop:
            top, left, height, width = self.crop
            pixels = pixels[:, top : top + height, left : left + width]
        if self.swap:
            pixels = pixels[..., [0, 2, 1] if self.format == "NV12" else [2, 1, 0]]
        if self.matrix:
            converted = ((pixels - self.input_bias) @ np.reshape(self.matrix, (3, 3)).T >> 8) + self.output_bias
            pixels = converted.clip(0, 255)
        values = ((pixels - self.mean) * self.scale)[..., : self.channels]
        padded = np.pad(values, [(0, 0), self.pads[:2], self.pads[2:], (0, 0)], constant_values=self.pad_value)
        return padded if self.channels_last else padded.transpose(0, 3, 1, 2)

    def _unpacked(self, image: Array) -> Array:
        """Return the image with three channels for each pixel."""
        if self.format == "NV12":
            batch, rows, columns, _ = image.shape
            light, colour = np.split(image, [rows * 2 // 3], axis=1)
            colour = colour.reshape(batch, rows // 3, columns // 2, 2).repeat(2, 1).repeat(2, 2)
            return np.concatenate([light, colour], 3)
        return image[..., {"XRGB": [1, 2, 3], "GREY": [0, 0, 0]}.get(self.format, [0, 1, 2])]
