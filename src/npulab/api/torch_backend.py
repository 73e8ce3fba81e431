"""`torch.compile(module, backend="npulab")`, for inference."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from npulab.api.compiling import compile, require_pass_of_run
from npulab.api.options import read_options
from npulab.api.running import run
from npulab.compiler.frontend.pytorch import require_exporter
from npulab.compiler.frontend.pytorch.tensors import to_array, to_tensor
from npulab.compiler.model import Model


def backend(traced: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` are those of `npulab.compile`, with `out`, a run folder to write, and `on_run`, which gets each run."""
    require_exporter()
    from npulab.compiler.frontend.pytorch.traced import read_traced, weight_positions

    chosen: Any = dict(options or {})
    out, on_run = chosen.pop("out", None), chosen.pop("on_run", None)
    read_options(chosen)
    weights = weight_positions(traced)
    compiled: dict[Hashable, tuple[Model, list[Any]]] = {}
    held: list[Any] = []

    def call(*arguments: Any) -> list[Any]:
        versions = [(arguments[at].data_ptr(), arguments[at]._version) for at in sorted(weights)]
        if versions != held:  # the weights have been changed or replaced
            compiled.clear()
            held[:] = versions
        passed = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor) and at not in weights]
        key = tuple((each.dtype, each.shape) if isinstance(each, torch.Tensor) else each for each in arguments)
        if key not in compiled:
            source, returned = read_traced(traced, arguments, passed)
            compiled[key] = compile(source, **chosen), returned
        model, returned = compiled[key]
        inputs = {each.name: to_array(arguments[at]) for each, at in zip(model.parameters, passed, strict=True)}
        finished = run(model, inputs)
        if out:
            finished.save(out)
        if on_run:
            on_run(finished)
        require_pass_of_run(finished)
        return [to_tensor(finished.outputs[each]) if isinstance(each, str) else each for each in returned]

    return call
