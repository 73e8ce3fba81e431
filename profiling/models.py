"""Checks compiled models without running them."""

from collections.abc import Sequence

from npulab.compiler.model import Model
from npulab.profiling.checker import Verdict, check_trace
from npulab.profiling.garbage import collector_paused
from npulab.profiling.summary import declared_by
from npulab.runtime.runtime import Runtime
from npulab.simulator.chip import Chip
from npulab.simulator.rehearsal import rehearse

STEPS = 2
"""Every step is the same, so two show all that can go wrong between any two."""


@collector_paused()
def check_models(models: Sequence[Model], *, with_advice: bool = False) -> Verdict:
    """Check the models of all ranks together."""
    programs = Runtime(models[0].device, len(models)).load(models).programs
    return check_trace(rehearse(programs, STEPS), declared_by(models), endless=True, with_advice=with_advice)


@collector_paused()
def check_model(model: Model, *, with_advice: bool = False) -> Verdict:
    """Check one model by itself, on a rank that is in all its groups. Its peers are taken to enter what it enters."""
    loaded = Chip(model.device, model.home_rank).load(model.program)
    return check_trace(rehearse([loaded], STEPS), declared_by([model]), endless=True, with_advice=with_advice)
