"""ATC's files of image preprocessing: `aipp_op { key: value … }` blocks in protobuf's text form."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeInt, ValidationError, create_model

from npulab.api.atc.translation import read_text
from npulab.compiler.frontend.shapes import OpenShape, Span, format_dims
from npulab.compiler.ops.images import CHANNELS, Preprocess
from npulab.simulator.errors import InputError, describe_invalid

_FORMATS = {"RGB888_U8": "RGB", "XRGB8888_U8": "RGBX", "YUV420SP_U8": "NV12", "YUV400_U8": "GREY"}
_SIDES = ("top", "bottom", "left", "right")
_BIASES = (16, 128, 128)
_KEYS: dict[str, Any] = {
    "aipp_mode": (Literal["static"], ...),
    "input_format": (Literal["RGB888_U8", "XRGB8888_U8", "YUV420SP_U8", "YUV400_U8"], ...),
    "related_input_rank": (NonNegativeInt, 0),
    "related_input_name": (str, ""),
    **dict.fromkeys(("crop", "padding", "csc_switch", "rbuv_swap_switch", "ax_swap_switch"), (bool, False)),
    **{
        f"{key}_{side}": (NonNegativeInt, 0)
        for key in ("src_image_size", "load_start_pos", "crop_size")
        for side in "hw"
    },
    **{f"{side}_padding_size": (NonNegativeInt, 0) for side in _SIDES},
    "padding_value": (float, 0),
    **{f"matrix_r{row}c{column}": (int, 0) for row in range(3) for column in range(3)},
    **{f"{side}_bias_{at}": (int, bias) for side in ("input", "output") for at, bias in enumerate(_BIASES)},
    **{f"{key}_chn_{at}": (float, key == "var_reci") for key in ("mean", "min", "var_reci") for at in range(4)},
    # Resizing is not implemented, so these may only say that it is off.
    **dict.fromkeys(("resize", "single_line_mode"), (Literal["false"], "false")),
}
_Settings = create_model("aipp_op", __config__=ConfigDict(extra="forbid"), **_KEYS)
_BLOCK = re.compile(r"aipp_op\s*:?\s*\{([^{}]*)\}")
_ENTRY = re.compile(r"""(\w+)\s*:\s*("[^"]*"|'[^']*'|[^\s,;]+)[,;]?""")


@dataclass(frozen=True)
class Aipp:
    settings: dict[str, Any]

    def input_among(self, names: Sequence[str]) -> str:
        name, rank = self._each("related_input_{}", ("name", "rank"))
        if not name and rank >= len(names):
            raise InputError(f"related_input_rank is {rank}, but the model has {len(names)} input(s)")
        return str(name or names[rank])

    def for_input(self, name: str, shape: OpenShape, channels_last: bool) -> tuple[Preprocess, tuple[int | Span, ...]]:
        """The op that gives the model's `shape`, and the shape of the image that it takes."""
        if shape is None or len(shape) != 4 or shape[3 if channels_last else 1] not in (1, 3):
            raise InputError(
                f"an aipp_op gives images of 1 or 3 channels, but input {name!r} is [{format_dims(shape)}]"
            )
        settings, (batch, *sides) = self.settings, shape
        channels = sides.pop(2 if channels_last else 0)
        pads = self._each("{}_padding_size", _SIDES) if settings["padding"] else (0,) * 4
        format = (
            "XRGB"
            if settings["ax_swap_switch"] and settings["input_format"] == "XRGB8888_U8"
            else _FORMATS[settings["input_format"]]
        )
        (rows, columns), crop = self._geometry(name, sides, pads)
        if format == "NV12":
            if not (isinstance(rows, int) and isinstance(columns, int)) or rows % 2 or columns % 2:
                raise InputError(
                    f"an image in YUV420SP_U8 needs a fixed, even height and width, got {rows} × {columns}"
                )
            rows = rows * 3 // 2
        means = zip(self._each("mean_chn_{}", "012"), self._each("min_chn_{}", "012"), strict=True)
        attributes = {
            "format": format,
            "crop": crop,
            "swap": settings["rbuv_swap_switch"],
            **(self._colours(from_yuv=format in ("NV12", "GREY")) if settings["csc_switch"] else {}),
            "mean": [mean + least for mean, least in means],
            "scale": self._each("var_reci_chn_{}", "012"),
            "pads": pads,
            "pad_value": settings["padding_value"],
            "channels": channels,
            "channels_last": channels_last,
        }
        return Preprocess.from_attributes(attributes), (batch, rows, columns, CHANNELS[format])

    def _geometry(
        self, name: str, sides: Sequence[int | Span], pads: Sequence[int]
    ) -> tuple[Sequence[int | Span], tuple[int, ...] | None]:
        """The image's height and width, and the part to crop. A size of 0 means what the model takes."""
        source, is_cropped = self._each("src_image_size_{}", "hw"), self.settings["crop"]
        height, width = sides
        if not (isinstance(height, int) and isinstance(width, int)):
            if is_cropped or any(pads) or any(source):
                raise InputError(f"input {name!r} has an open size, so its aipp_op can have no size, crop or padding")
            return sides, None
        wanted = height - sum(pads[:2]), width - sum(pads[2:])
        sizes = self._each("crop_size_{}", "hw") if is_cropped else source
        if (given := tuple(size or usual for size, usual in zip(sizes, wanted, strict=True))) != wanted:
            raise InputError(
                f"the aipp_op gives {given[0]} × {given[1]} pixels before padding, "
                f"but input {name!r} needs {wanted[0]} × {wanted[1]}"
            )
        if is_cropped and not all(source):
            raise InputError("an aipp_op that crops needs src_image_size_h and src_image_size_w")
        return (source, (*self._each("load_start_pos_{}", "hw"), *wanted)) if is_cropped else (wanted, None)

    def _colours(self, *, from_yuv: bool) -> dict[str, Any]:
        """The biases belong to the side that is YUV."""
        bias = "input_bias" if from_yuv else "output_bias"
        matrix = self._each("matrix_{}", [f"r{row}c{column}" for row in range(3) for column in range(3)])
        return {"matrix": matrix, bias: self._each(bias + "_{}", "012")}

    def _each(self, pattern: str, parts: Sequence[str]) -> tuple[Any, ...]:
        return tuple(self.settings[pattern.format(part)] for part in parts)


def read_aipp(path: str) -> Iterator[Aipp]:
    text = re.sub(r"#.*", "", read_text(path))
    if not (blocks := _BLOCK.findall(text)) or _BLOCK.sub("", text).strip():
        raise InputError(f"{path} must hold aipp_op {{ … }} blocks, and nothing else")
    for block in blocks:
        pairs = [(key, value.strip("\"'")) for key, value in _ENTRY.findall(block)]
        if rest := _ENTRY.sub("", block).split():
            raise InputError(f"cannot read {rest[0]!r} in {path}; write each entry as key: value")
        if len(given := dict(pairs)) < len(pairs):
            raise InputError(f"{path} gives a key twice in one aipp_op")
        if given.get("aipp_mode") == "dynamic":
            raise InputError(f"npulab does not implement aipp_mode: dynamic in {path}")
        if unknown := [key for key in given if key not in _KEYS]:
            raise InputError(f"npulab does not implement {unknown[0]} in {path}")
        try:
            yield Aipp(_Settings.model_validate(given).model_dump())
        except ValidationError as error:
            raise InputError(f"cannot use {path}: {describe_invalid(error)}") from None
