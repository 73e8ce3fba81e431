"""`torch.compile(module, backend="npulab")`. Forward and backward graphs both run on the simulated device."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from npulab.api.compiling import compile, require_pass_of_run
from npulab.api.options import read_options
from npulab.api.running import run
from npulab.api.runs import Run
from npulab.compiler.frontend.pytorch import require_exporter
from npulab.compiler.frontend.pytorch.tensors import to_array
from npulab.compiler.model import Model
from npulab.simulator.errors import InputError, some

if TYPE_CHECKING:
    from npulab.compiler.frontend.pytorch.compiled import Specialised

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""PyTorch's modes. They tune a GPU's kernels and launches, so none changes what npulab does."""


def backend(
    traced: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = "default"
) -> Any:
    """Compile a traced graph. `options` adds to `npulab.compile`'s: `out`, a run folder, and `on_run`, a callback."""
    require_exporter()
    from npulab.compiler.frontend.pytorch.compiled import split_by_autograd

    if mode not in MODES:
        raise InputError(f"the mode must be one of {', '.join(MODES)}, got {mode!r}")
    chosen: Any = dict(options or {})
    out, on_run = chosen.pop("out", None), chosen.pop("on_run", None)
    read_options(chosen)

    def finish(finished: Run) -> None:
        if out:
            finished.save(out)
        if on_run:
            on_run(finished)
        require_pass_of_run(finished)
        if lost := finished.summary.get("overflows"):  # no summary is printed here to say so
            tensors = some(repr(each["tensor"]) for each in lost)
            warnings.warn(f"values of {tensors} are out of range for {lost[0]['dtype']}", RuntimeWarning, stacklevel=1)

    return split_by_autograd(traced, example_inputs, lambda specialise: _OnDevice(specialise, chosen, finish))


@dataclass(eq=False)
class _OnDevice:
    """Runs one graph. It is exported again for new shapes, and compiled again for new weights."""

    specialise: Callable[[Sequence[Any]], "Specialised"]
    options: Mapping[str, Any]
    finish: Callable[[Run], None]
    compiled: dict[Hashable, tuple["Specialised", Model]] = field(default_factory=dict)

    def __call__(self, *arguments: Any) -> list[Any]:
        key = tuple((each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments)
        known, model = self.compiled.get(key, (None, None))
        graph = known.with_weights_of(arguments) if known else self.specialise(arguments)
        if not graph.source.model.graph.output:
            return graph.results({})
        if not model or graph is not known:
            model = compile(graph.source, **self.options)
            self.compiled[key] = graph, model
        # PyTorch's generator seeds the run, so that `torch.manual_seed` repeats it.
        seed = int(torch.randint(2**62, ())) if graph.is_random else 0
        finished = run(model, {name: to_array(arguments[at]) for name, at in graph.inputs.items()}, seed=seed)
        self.finish(finished)
        return graph.results(finished.outputs)
