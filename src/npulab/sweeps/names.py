"""What a sweep can vary or fix: the options of `run` and `train`, the inputs' dimensions, and a device's figures."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from inspect import Parameter, signature
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from npulab.api.options import CompileOptions
from npulab.api.running import run
from npulab.api.training import train
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import SECTIONS

BATCH, DIM_PREFIX = "batch", "dim."
DEVICE_FIGURES = {
    f"{section}.{key}": field.annotation
    for section, figures in SECTIONS.items()
    for key, field in figures.model_fields.items()
    if key != "cube_dtypes"  # a list, which an axis cannot hold
}
_ALIASES = {
    **{figure.partition(".")[2]: figure for figure in DEVICE_FIGURES},
    "batch_size": BATCH,
    "input_shape": "input_shapes",
    "disable_pass": "disable_passes",
    "fault": "faults",
}


class Option(NamedTuple):
    hint: Any
    default: Any = Parameter.empty

    @property
    def _alternatives(self) -> tuple[Any, ...]:
        return get_args(self.hint) if get_origin(self.hint) in (Union, UnionType) else (self.hint,)

    @property
    def kind(self) -> type:
        """What typed text is read as."""
        return next((kind for kind in (str, bool, int, float) if kind in self._alternatives), str)

    @property
    def may_be_none(self) -> bool:
        return self.default is None or Sequence[str] in self._alternatives


def options_of(training: bool) -> dict[str, Option]:
    """From the functions themselves, so that a new option can be swept at once."""
    parameters = signature(train if training else run).parameters.values()
    own = {each.name: Option(each.annotation, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY}
    shared = {name: Option(hint) for name, hint in get_type_hints(CompileOptions).items()}
    return {name: option for name, option in (own | shared).items() if name != "runtime"}


def fixed_options(given: Mapping[str, Any], training: bool) -> dict[str, Any]:
    """Without those at their default, so that naming one or leaving it out is the same sweep."""
    own, either = options_of(training), options_of(not training) | options_of(training)
    defaults = {name: option.default for name, option in either.items()} | {"ranks": 1}
    chosen = {
        name: value
        for name, value in given.items()
        if name not in defaults or not (value is None or value == defaults[name])
    }
    for name in chosen:
        if name not in own:
            raise _unknown(name, list(own), training)
    return chosen


def axis_named(typed: str, training: bool) -> tuple[str, Option]:
    """The name as the table has it. Dashes serve as underscores, and a device's figure needs no section."""
    if typed.startswith(DIM_PREFIX):
        return typed, Option(int)
    known = options_of(training) | {name: Option(hint) for name, hint in {**DEVICE_FIGURES, BATCH: int}.items()}
    name = typed.strip().lstrip("-").lower().replace("-", "_").removeprefix("device.")
    name = name if name in known else _ALIASES.get(name, name)
    if name == "timing_only":
        raise InputError("timing_only changes neither time nor memory, so it cannot be varied; give it as an option")
    if name not in known:
        raise _unknown(name, [*known, *_ALIASES], training)
    return name, known[name]


def _unknown(name: str, known: Sequence[str], training: bool) -> InputError:
    if name in options_of(not training):
        return InputError(f"{name} is an option of {'run; drop' if training else 'training; add'} --train")
    near = [figure for figure in DEVICE_FIGURES if figure.endswith("_gb_s")] if "bandwidth" in name else []
    near = near or get_close_matches(name, known, n=1)
    hint = f"did you mean {' or '.join(near)}?" if near else f"choose from {', '.join(known)}"
    return InputError(f"a sweep has no option {name!r}; {hint}")
