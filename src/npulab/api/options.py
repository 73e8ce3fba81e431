"""The keyword arguments that several public functions share, and their checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import StrEnum
from functools import partial
from os import PathLike
from typing import Any, TypedDict, TypeVar

from npulab.api.calls import require_kinds
from npulab.compiler.directives import read_directives
from npulab.compiler.frontend.shapes import OpenShape, fixed, parse_shapes, read_gears, read_shape
from npulab.compiler.options import (
    MAX_EFFORT,
    BuildOptions,
    ConstantLifetime,
    Gearing,
    GearKind,
    MemoryLimit,
    MemoryPolicy,
    Precision,
    StreamPolicy,
    require_gear_count,
)
from npulab.profiling.quantities import BYTES, quantity
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import DEFAULT_DEVICE, Device, load_device
from npulab.simulator.program.tensors import Shape

Choice = TypeVar("Choice", bound=StrEnum)
_GEAR_FLAGS = ", ".join(kind.flag for kind in GearKind)


class CompileOptions(TypedDict, total=False):
    device: str | PathLike[str] | Device
    input_shapes: Mapping[str, Sequence[int | str | tuple[int, int]]] | str
    outputs: Sequence[str] | str
    streams: str
    memory: str
    constants: str
    fallback: bool
    allow_tensorflow: bool
    fp_point: str
    bp_point: str
    precision: str
    memory_limit: str | int
    effort: int
    directives: Mapping[str, Any] | str | PathLike[str]
    keep_dtype: Sequence[str] | str
    disable_passes: Sequence[str] | str
    dynamic_batch_size: Sequence[int] | str
    dynamic_image_size: Sequence[Sequence[int]] | str
    dynamic_dims: Sequence[Sequence[int]] | str
    hybrid: bool
    static_ops: int


class Options(CompileOptions, total=False):
    example_inputs: Any


@dataclass(frozen=True)
class Request:
    """The options, read and checked once."""

    named_device: Device | None = None
    shapes: Mapping[str, OpenShape] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    choices: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `BuildOptions` that the user gave."""
    allow_tensorflow: bool = False
    example_inputs: Any = None

    @property
    def device(self) -> Device:
        return self.named_device or load_device(DEFAULT_DEVICE)

    @property
    def fixed_shapes(self) -> dict[str, Shape]:
        return {name: sizes for name, shape in self.shapes.items() if (sizes := fixed(shape)) is not None}

    def build_options(self, defaults: BuildOptions | None = None) -> BuildOptions:
        options = replace(defaults or BuildOptions(), **self.choices)
        if options.hybrid and not options.gearing:
            raise InputError(f"--hybrid serves the shapes that match no gear, so it needs one of {_GEAR_FLAGS}")
        return options


def read_options(options: Mapping[str, Any]) -> Request:
    """An option that is None is left to its default."""
    if unknown := options.keys() - Options.__annotations__.keys():
        near = get_close_matches(name := min(unknown), Options.__annotations__, n=1)
        raise TypeError(f"unexpected keyword argument {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    given = {name: value for name, value in options.items() if value is not None}
    require_kinds(given, Options.__annotations__)
    choices = {name: read(given[name]) for name, read in _READERS.items() if name in given}
    if gearing := _gearing(given):
        choices["gearing"] = gearing
    device = given.get("device")
    return Request(
        named_device=device if isinstance(device, Device | None) else load_device(device),
        shapes=_shapes(given.get("input_shapes") or {}),
        outputs=_names(given.get("outputs", ())),
        choices=choices,
        allow_tensorflow=bool(given.get("allow_tensorflow")),
        example_inputs=given.get("example_inputs"),
    )


def choose(kind: type[Choice], option: str, text: str) -> Choice:
    try:
        return kind(str(text).strip().lower())
    except ValueError:
        raise InputError(f"{option} must be one of {', '.join(kind)}, got {text!r}") from None


def _gearing(options: Mapping[str, Any]) -> Gearing | None:
    if not (kinds := [kind for kind in GearKind if kind in options]):
        return None
    kind, *others = kinds
    if others:
        raise InputError(f"give only one of {_GEAR_FLAGS}")
    values = read_gears(options[kind], kind.flag, one_each=kind is GearKind.BATCH)
    require_gear_count(values, kind.flag)
    return Gearing(kind, values)


def _static_ops(count: int) -> int:
    if not isinstance(count, int) or count < -1:
        raise InputError(f"--static-ops must be a whole number from -1 up, got {count!r}")
    return count


def _memory_limit(limit: str | int) -> MemoryLimit:
    text = str(limit).strip().lower()
    with suppress(InputError):
        if text == "none":
            return MemoryLimit()
        if text.endswith(("x", "×")):
            return MemoryLimit(ratio=quantity(text, {"x": 1, "×": 1}))
        return MemoryLimit(int(text) if text.isdecimal() else int(quantity(text, BYTES)))
    raise InputError(
        f"cannot read the memory limit {limit!r}; write a size such as 64MiB, a multiple such as 1.1x, or none"
    )


def _effort(effort: int) -> int:
    if effort not in range(MAX_EFFORT + 1):
        raise InputError(f"the effort must be a whole number from 0 to {MAX_EFFORT:,}, got {effort!r}")
    return int(effort)


def _shapes(shapes: object) -> dict[str, OpenShape]:
    if isinstance(shapes, str):
        return parse_shapes(shapes)
    if not isinstance(shapes, Mapping):
        raise InputError(f"input_shapes must map each input's name to its shape, got {shapes!r}")
    return {name: read_shape(name, dims) for name, dims in shapes.items()}


def _names(names: Sequence[str] | str) -> tuple[str, ...]:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(";") if name.strip())
    if not isinstance(names, Iterable):
        raise InputError(f'names are a list, or text such as "a;b"; got {names!r}')
    return tuple(names)


_READERS: Mapping[str, Callable[[Any], object]] = {
    "streams": partial(choose, StreamPolicy, "streams"),
    "memory": partial(choose, MemoryPolicy, "memory"),
    "constants": partial(choose, ConstantLifetime, "constants"),
    "precision": partial(choose, Precision, "precision"),
    "fallback": bool,
    "hybrid": bool,
    "fp_point": lambda name: name or None,
    "bp_point": lambda name: name or None,
    "keep_dtype": _names,
    "disable_passes": _names,
    "memory_limit": _memory_limit,
    "effort": _effort,
    "directives": read_directives,
    "static_ops": _static_ops,
}
"""For each option that is a field of `BuildOptions`."""
