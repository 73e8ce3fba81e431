"""Translates ATC's flags, and the files that they name, into the options of a build."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from npulab.atc.flags import Flags, entries
from npulab.compiler.options import GearKind, Precision
from npulab.compiler.passes.fusion import FUSIONS
from npulab.compiler.passes.precision.keeping import BY_OP_TYPE
from npulab.options import CompileOptions
from npulab.simulator.errors import InputError, describe_invalid, some
from npulab.simulator.reading import read_text

_PRECISIONS = {
    "precision_mode": {
        "force_fp16": Precision.FP16,
        "must_keep_origin_dtype": Precision.KEEP,
        "force_fp32": Precision.KEEP,
        "allow_fp32_to_fp16": Precision.CUBE,
        "allow_mix_precision": Precision.MIXED,
        "allow_mix_precision_fp16": Precision.MIXED,
    },
    "precision_mode_v2": {"fp16": Precision.FP16, "origin": Precision.KEEP, "mixed_float16": Precision.MIXED},
}
_UB_FUSIONS = ("conv-epilogue", "matmul-epilogue", "elementwise")
_GROUPS = {"GraphFusion": [name for name in FUSIONS if name not in _UB_FUSIONS], "UBFusion": list(_UB_FUSIONS)}
_SWITCH_FILE = TypeAdapter(dict[Literal["Switch"], dict[Literal["GraphFusion", "UBFusion"], dict[str, str]]])
_MIXLIST = TypeAdapter(dict[str, dict[Literal["to-add", "to-remove"], list[str]]])


def compile_options(flags: Flags) -> CompileOptions:
    if flags.dynamic_image_size and flags.layout not in ("NCHW", "NHWC"):
        raise InputError(f"--dynamic_image_size needs --input_format NCHW or NHWC, not {flags.layout}")
    precision = _precision(flags)
    memory = {
        "weight_files": ("none", "separate", "combined")[int(flags.external_weight)],
        "clears": ("gathered", "separate")[int(flags.atomic_clean_policy)],
    }
    gears: Any = {kind.value: given for kind in GearKind if (given := getattr(flags, kind)) is not None}
    options: CompileOptions = {
        "device": flags.soc_version,
        "precision": precision,
        "keep_dtype": [*_keep_list(flags.keep_dtype), *_black_list(flags, precision)],
        "streams": "single" if flags.enable_single_stream == "true" else "auto",
        "memory": "unshared" if flags.disable_reuse_memory == "1" else "packed",
        "static_ops": flags.static_model_ops_lower_limit,
        "disable_passes": [name for name, is_on in _passes(flags).items() if not is_on],
        "directives": {"memory": memory, "shapes": {"cpu_stream": flags.ac_parallel_enable == "1"}},
    }
    options.update(gears)
    return options


def _precision(flags: Flags) -> Precision:
    given = {flag: mode for flag in _PRECISIONS if (mode := getattr(flags, flag))}
    if len(given) > 1:
        raise InputError("give --precision_mode or --precision_mode_v2, not both")
    if not given:
        return Precision.FP16
    flag, mode = given.popitem()
    if mode not in _PRECISIONS[flag]:
        raise InputError(f"npulab does not implement --{flag}={mode}; give {some(_PRECISIONS[flag])}")
    return _PRECISIONS[flag][mode]


def _keep_list(path: str) -> list[str]:
    return entries(";".join(_lines(path))) if path else []


def _black_list(flags: Flags, precision: Precision) -> Iterator[str]:
    if not flags.modify_mixlist:
        return
    if precision is not Precision.MIXED:
        raise InputError("--modify_mixlist needs --precision_mode=allow_mix_precision")
    for name, changes in _json(_MIXLIST, flags.modify_mixlist).items():
        for change, op_types in changes.items():
            if op_types and (name, change) != ("black-list", "to-add"):
                raise InputError(
                    f"npulab does not implement {name} {change} in --modify_mixlist, only black-list to-add"
                )
            yield from (BY_OP_TYPE + op_type for op_type in op_types)


def _passes(flags: Flags) -> dict[str, bool]:
    """Whether each fusion pass is on. A later source beats an earlier one, and within one, a name beats ALL."""
    passes = dict.fromkeys(FUSIONS, flags.oo_level == "O3")
    for group, switches in (
        *_switch_file(flags.fusion_switch_file),
        (list(FUSIONS), _switches(entries(flags.optimization_switch))),
    ):
        for name, state in sorted(switches.items(), key=lambda switch: switch[0] != "ALL"):
            if name != "ALL" and name not in passes:
                raise InputError(f"npulab has no pass named {name!r}; name ALL, {', '.join(passes)}")
            if state.lower() not in ("on", "off"):
                raise InputError(f"the pass {name!r} must be on or off, got {state!r}")
            passes |= dict.fromkeys(group if name == "ALL" else [name], state.lower() == "on")
    return passes


def _switch_file(path: str) -> list[tuple[list[str], dict[str, str]]]:
    if not path:
        return []
    if not read_text(path).lstrip().startswith("{"):
        return [(list(FUSIONS), _switches(_lines(path)))]
    return [(_GROUPS[group], switches) for group, switches in _json(_SWITCH_FILE, path).get("Switch", {}).items()]


def _switches(lines: list[str]) -> dict[str, str]:
    return {name.strip(): state.strip() for name, _, state in (line.partition(":") for line in lines)}


def _lines(path: str) -> list[str]:
    return [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]


def _json(form: TypeAdapter[Any], path: str) -> Any:
    try:
        return form.validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"cannot read {path}: {describe_invalid(error)}") from None
