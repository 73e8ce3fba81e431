"""`torch.compile(module, backend="npulab")`. Forward and backward graphs both run on the simulated device."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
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
"""PyTorch's. They tune a GPU's kernels and launches, so none changes what npulab does."""


def backend(
    traced: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = "default"
) -> Any:
    """`options` are those of `npulab.compile`, with `out`, a run folder to write, and `on_run`, which gets each run."""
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


@dataclass
class _Compiled:
    graph: "Specialised"
    model: Model


class _OnDevice:
    """Runs one graph. It is exported again for new shapes, and compiled again for new weights."""

    def __init__(
        self,
        specialise: Callable[[Sequence[Any]], "Specialised"],
        options: Mapping[str, Any],
        finish: Callable[[Run], None],
    ) -> None:
        self._specialise, self._options, self._finish = specialise, options, finish
        self._compiled: dict[Hashable, _Compiled] = {}

    def __call__(self, *arguments: Any) -> list[Any]:
        key = tuple((each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments)
        known = self._compiled.get(key)
        graph = known.graph.with_weights_of(arguments) if known else self._specialise(arguments)
        if not graph.source.model.graph.output:
            return graph.results({})
        if not known or graph is not known.graph:
            known = self._compiled[key] = _Compiled(graph, compile(graph.source, **self._options))
        # PyTorch's generator seeds the run, so that `torch.manual_seed` repeats it.
        seed = int(torch.randint(2**62, ())) if graph.is_random else 0
        finished = run(known.model, {name: to_array(arguments[at]) for name, at in graph.inputs.items()}, seed=seed)
        self._finish(finished)
        return graph.results(finished.outputs)
