"""What `npulab.accuracy` finds, as data and as text."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from npulab.profiling.accuracy.blame import Culprit, TensorError
from npulab.profiling.render.text.sections import laid_out
from npulab.profiling.run.values import MadeUp, describe_made_up, describe_overflows
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.errors import some
from npulab.simulator.units import counted, format_time

WORST_SHOWN = 5


@dataclass(frozen=True)
class Trial:
    """One run of the compiled model on the simulator."""

    keep_dtype: tuple[str, ...]
    errors: Mapping[str, float]
    """The error of each output. An overflow is an infinite error."""
    step_ns: int
    overflows: tuple[Overflow, ...] = ()

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0)


@dataclass(frozen=True)
class Accuracy:
    model: str
    precision: str
    tolerance: float
    float32_step_ns: int
    as_given: Trial
    mended: Trial | None
    """The trial with the keep-list that restores the tolerance, if one was needed and found."""
    culprit: Culprit | None
    tensors: tuple[TensorError, ...]
    """Every tensor's error with the options as given, in the order that they are computed."""
    trials: int
    made_up: MadeUp | None = None
    undefined: tuple[str, ...] = ()
    """The outputs in which float32 itself has NaNs, which are not compared."""

    @property
    def holds(self) -> bool:
        return self.as_given.error <= self.tolerance

    @property
    def passed(self) -> bool:
        """Whether the tolerance holds, as given or with the keep-list."""
        return self.holds or self.mended is not None

    def __bool__(self) -> bool:
        return self.passed

    @property
    def keep_dtype(self) -> tuple[str, ...]:
        """What to compile with: the entries that were given, and those that were found."""
        return (self.mended or self.as_given).keep_dtype

    def as_json(self) -> dict[str, Any]:
        """The findings as JSON, which has no infinity: the error of an overflow is null."""
        facts = asdict(self, dict_factory=lambda fields: {name: _for_json(name, each) for name, each in fields})
        return {"holds": self.holds, "passed": self.passed, "keep_dtype": self.keep_dtype, **facts}

    def __str__(self) -> str:
        sections = {
            "made up": describe_made_up(self.made_up) if self.made_up else [],
            "outputs": [f"{name}: {_error(error)}" for name, error in self.as_given.errors.items()],
            "culprit": list(_describe_culprit(self.culprit)) if self.culprit else [],
            "lost": describe_overflows(self.as_given.overflows),
            "worst": list(self._worst()),
            "step time": [
                f"{format_time(self.as_given.step_ns)}; {format_time(self.float32_step_ns)} with --precision keep"
            ],
            "verdict": list(self._verdict()),
        }
        compared = counted(len(self.tensors), "tensor") if self.tensors else "only the outputs"
        title = f"{self.model} in {self.precision} against float32, {compared} compared"
        return laid_out(title, list(sections.items()))

    def _worst(self) -> Iterator[str]:
        for found in sorted(self.tensors, key=lambda found: -found.error)[:WORST_SHOWN]:
            if found.error:
                yield f"{found.tensor} ({found.op}, {found.dtype}): {_error(found.error)}"

    def _verdict(self) -> Iterator[str]:
        tolerance = f"the tolerance of {self.tolerance:g}"
        if self.holds:
            yield f"{tolerance} holds" + " for these made-up values; real ones may miss it" * bool(self.made_up)
        elif not self.mended:
            yield f"{tolerance} is missed, and no keep-list restores it"
        else:
            extra, before = self.mended.step_ns - self.as_given.step_ns, self.as_given.step_ns
            yield f"{tolerance} is missed; this restores it, found in {counted(self.trials, 'trial run')}:"
            yield f"--precision {self.precision} --keep-dtype {shlex.quote(';'.join(self.keep_dtype))}"
            yield f"the outputs are then {_error(self.mended.error)}"
            yield f"a step then takes {format_time(self.mended.step_ns)} ({extra / (before or 1):+.1%})"
            if self.mended.step_ns >= self.float32_step_ns:
                yield "that is no faster than --precision keep"
        if self.undefined:
            yield f"float32 itself gives NaNs in {some(map(repr, self.undefined))}, and those are not compared"
        if self.passed and (hidden := (self.mended or self.as_given).overflows):
            tensors = some((repr(each["tensor"]) for each in hidden), limit=3)
            yield f"but later ops only hide what {tensors} lost, and other inputs may bring that out"


def _describe_culprit(culprit: Culprit) -> Iterator[str]:
    node = f"{culprit.op} {culprit.node!r}"
    if culprit.too_large:
        name, magnitude = culprit.too_large
        yield f"{node} overflows: its input {name!r} reaches {magnitude:.6g} in float32"
    elif culprit.overflows:
        lost = f"{counted(culprit.overflows, 'value')} of {culprit.tensor!r}"
        yield f"{node} overflows: {lost} infinite or NaN in {culprit.dtype}; float32 reaches {culprit.largest:.6g}"
    else:
        yield f"{node} is the first to drift: {culprit.tensor!r} is {_error(culprit.error)}"
    if len(culprit.nodes) > 1:
        yield f"it is one kernel for {some(map(repr, culprit.nodes))}"
    if culprit.declared:
        yield f"the model itself declares {culprit.dtype} there; export it in float32 to let --keep-dtype choose"


def _error(error: float) -> str:
    if not error:
        return "exact"
    return f"off by {error:.1e}" if math.isfinite(error) else "not finite"


def _for_json(field: str, value: Any) -> Any:
    if field == "errors":
        return {name: _for_json("error", error) for name, error in value.items()}
    return None if field == "error" and not math.isfinite(value) else value
