"""The flags of ATC that have a counterpart here. Any other is refused by name."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from npulab.simulator.errors import InputError, some

FRAMEWORKS = {"3": "TensorFlow", "5": "ONNX"}
_REQUIRED = {"0": ("model", "framework", "output", "soc_version"), "6": ("om",)}
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_Switch = Literal["0", "1"]


class Flags(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    mode: Literal["0", "6"] = "0"
    model: str = ""
    framework: Literal["3", "5"] = "5"
    output: str = ""
    om: str = ""
    soc_version: str = ""
    input_shape: str = ""
    input_format: Literal["NCHW", "NHWC", "ND", "NCDHW", "NDHWC"] | None = None
    dynamic_batch_size: str | None = None
    dynamic_image_size: str | None = None
    dynamic_dims: str | None = None
    out_nodes: str = ""
    output_type: str = ""
    input_fp16_nodes: str = ""
    precision_mode: str = ""
    precision_mode_v2: str = ""
    keep_dtype: str = ""
    modify_mixlist: str = ""
    enable_single_stream: Literal["true", "false"] = "false"
    ac_parallel_enable: _Switch = "0"
    external_weight: Literal["0", "1", "2"] = "0"
    disable_reuse_memory: _Switch = "0"
    atomic_clean_policy: _Switch = "0"
    static_model_ops_lower_limit: int = 4
    oo_level: Literal["O1", "O3"] = "O3"
    fusion_switch_file: str = ""
    optimization_switch: str = ""
    insert_op_conf: str = ""
    log: Literal["debug", "info", "warning", "error", "null"] = "null"

    @property
    def layout(self) -> str:
        return self.input_format or ("NHWC" if self.framework == "3" else "NCHW")


def read_flags(arguments: Sequence[str]) -> Flags:
    given = _by_name(arguments)
    if unknown := [name for name in given if name not in Flags.model_fields]:
        near = [match for name in unknown for match in get_close_matches(name, Flags.model_fields, 1, 0.85)]
        hint = f"did you mean --{near[0]}?" if near else "`npulab atc --help` lists those that it does"
        raise InputError(f"npulab does not implement {some(f'--{name}' for name in unknown)}; {hint}")
    try:
        flags = Flags.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        name, allowed = fault["loc"][0], fault["msg"].replace("Input should be", "give")
        raise InputError(f"npulab does not implement --{name}={fault['input']}; {allowed}") from None
    if missing := [f"--{name}" for name in _REQUIRED[flags.mode] if not given.get(name)]:
        raise InputError(f"--mode={flags.mode} needs {some(missing)}")
    misplaced = given.keys() - {"mode", "om", "log"} if flags.mode == "6" else given.keys() & {"om"}
    if misplaced:
        raise InputError(f"--{min(misplaced)} has no meaning in --mode={flags.mode}")
    return flags


def _by_name(arguments: Sequence[str]) -> dict[str, str]:
    """The value of each `--flag=value` or `--flag value`. As in ATC, one dash does for two, and `-` for `_`."""
    given, pending = {}, list(arguments)[::-1]
    while pending:
        if not (found := _FLAG.fullmatch(word := pending.pop())):
            raise InputError(f"cannot read {word!r}; write each flag as --name=value, and quote a value with spaces")
        name, value = found[1].replace("-", "_"), found[2]
        if value is None and pending and not _FLAG.fullmatch(pending[-1]):
            value = pending.pop()
        if value is None and name in Flags.model_fields:
            raise InputError(f"--{name} has no value; write --{name}=VALUE")
        if name in given:
            raise InputError(f"--{name} is given twice")
        given[name] = value or ""
    return given


def in_atc_spelling(message: str) -> str:
    """An error message, with npulab's flags replaced by ATC's."""

    def respelt(flag: re.Match[str]) -> str:
        name = {"outputs": "out_nodes", "static-ops": "static_model_ops_lower_limit"}.get(flag[1], flag[1])
        return f"--{name}" if (name := name.replace("-", "_")) in Flags.model_fields else flag[0]

    return re.sub(r"--([a-z][a-z-]*)(?![\w=])", respelt, message.replace("with --inputs, or with", "with"))


def entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(";") if entry.strip()]
