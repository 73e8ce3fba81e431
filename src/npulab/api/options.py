"""The keyword arguments that several public functions share, and their checks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import wraps
from os import PathLike
from typing import Any, ParamSpec, TypedDict, TypeVar

from npulab.compiler.directives import read_directives
from npulab.compiler.framework import allowing_tensorflow
from npulab.compiler.frontend.shapes import OpenShape, parse_shapes, read_gears, read_shape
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
from npulab.simulator.device import Device, load_device
from npulab.simulator.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")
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
    example_inputs: Any
    static_ops: int


def choose(kind: type[Choice], option: str, text: str) -> Choice:
    try:
        return kind(str(text).strip().lower())
    except ValueError:
        raise InputError(f"{option} must be one of {', '.join(kind)}, got {text!r}") from None


def require_known(options: CompileOptions) -> None:
    if unknown := options.keys() - CompileOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def heeding_allow_tensorflow(function: Callable[P, T]) -> Callable[P, T]:
    """TensorFlow may run only within a call that allows it, whatever the model was compiled with."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with allowing_tensorflow(bool(options.get("allow_tensorflow"))):
            return function(*arguments, **options)

    return call


def build_options(options: CompileOptions, defaults: BuildOptions) -> BuildOptions:
    gearing, hybrid = _gearing(options) or defaults.gearing, options.get("hybrid", defaults.hybrid)
    if hybrid and not gearing:
        raise InputError(f"--hybrid serves the shapes that match no gear, so it needs one of {_GEAR_FLAGS}")
    return BuildOptions(
        gearing=gearing,
        hybrid=hybrid,
        static_ops=_static_ops(options.get("static_ops", defaults.static_ops)),
        streams=choose(StreamPolicy, "streams", options.get("streams", defaults.streams)),
        memory=choose(MemoryPolicy, "memory", options.get("memory", defaults.memory)),
        constants=choose(ConstantLifetime, "constants", options.get("constants", defaults.constants)),
        fallback=options.get("fallback", defaults.fallback),
        fp_point=options.get("fp_point", defaults.fp_point) or None,
        bp_point=options.get("bp_point", defaults.bp_point) or None,
        memory_limit=_memory_limit(options["memory_limit"]) if "memory_limit" in options else defaults.memory_limit,
        effort=_effort(options.get("effort", defaults.effort)),
        directives=read_directives(options.get("directives", defaults.directives)),
        precision=choose(Precision, "precision", options.get("precision", defaults.precision)),
        keep_dtype=tuple(_names(options.get("keep_dtype", defaults.keep_dtype))),
        kept_by_type=defaults.kept_by_type,
        disabled_passes=tuple(_names(options.get("disable_passes", defaults.disabled_passes))),
    )


def _gearing(options: Mapping[str, Any]) -> Gearing | None:
    kinds = [kind for kind in GearKind if options.get(kind) is not None]
    if len(kinds) > 1:
        raise InputError(f"give only one of {_GEAR_FLAGS}")
    for kind in kinds:
        values = read_gears(options[kind], kind.flag, one_each=kind is GearKind.BATCH)
        require_gear_count(values, kind.flag)
        return Gearing(kind, values)
    return None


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


def device_of(options: CompileOptions, default: str | Device = "910B2") -> Device:
    device = options.get("device", default)
    return device if isinstance(device, Device) else load_device(device)


def shapes_of(options: CompileOptions) -> dict[str, OpenShape]:
    shapes = options.get("input_shapes") or {}
    if isinstance(shapes, str):
        return parse_shapes(shapes)
    if not isinstance(shapes, Mapping):
        raise InputError(f"input_shapes must map each input's name to its shape, got {shapes!r}")
    return {name: read_shape(name, dims) for name, dims in shapes.items()}


def outputs_of(options: CompileOptions) -> list[str]:
    return _names(options.get("outputs") or ())


def _names(names: Sequence[str] | str) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(";") if name.strip()]
    return list(names)
