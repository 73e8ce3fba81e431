"""Takes a graph from end to end: built, saved, reloaded, and run on different inputs at different addresses."""

from collections import Counter
from dataclasses import dataclass

import npulab
from npulab.simulator.program.tasks import Pool
from tests.support.builds import unoptimised
from tests.support.onnx_models import assert_close, floats, runtime_outputs

OPTIMISED = {"disable_passes": ()}


@dataclass(frozen=True)
class Proof:
    models: list
    runs: list
    """One for each set of inputs."""
    buffers: dict
    """What the caller's buffers hold on rank 0 after the last run."""
    runtime: npulab.Runtime

    @property
    def model(self):
        return self.models[0]


def prove(source, reference=None, *, folder, inputs=None, buffers=None, runtime=None, tolerance=1e-5, **options):
    """Asserts that each run gives what `reference` does, breaks no rule and leaks nothing.

    `reference` takes the inputs, and what the buffers hold, by name. Without one, ONNX Runtime runs `source`.
    `inputs` has a set for each run, by default two of random floats. `buffers` has the first values of the inputs that
    the caller owns. `options` are for compiling, with no optional pass unless they hold `OPTIMISED`.

    For several ranks, `source` is a list with a graph for each. A set of inputs is then a list too, and `reference`
    takes a dict for each rank and returns a list.
    """
    has_ranks = isinstance(source, list)
    options = _with_caller_owned(options, buffers) if buffers else options
    sources = enumerate(source if has_ranks else [source])
    models = [_reloaded(each, folder / f"rank{rank}.npum", options) for rank, each in sources]
    if inputs is None:
        inputs = [[_random_inputs(model, 100 * run + 10 * rank) for rank, model in enumerate(models)] for run in (0, 1)]
    elif not has_ranks:
        inputs = [[given] for given in inputs]

    def expected(sets):
        if has_ranks:
            return reference(*sets)
        return [reference(**sets[0]) if reference else runtime_outputs(source, sets[0])]

    runtime, runs = runtime or npulab.Runtime(models[0].device, len(models)), []
    held = _held(runtime)
    lent = {name: runtime.buffer(values) for name, values in (buffers or {}).items()}
    with runtime.load(models, lent) as loaded:
        for jitter, sets in enumerate(inputs):
            wanted = expected([own | _contents(lent, rank) for rank, own in enumerate(sets)])
            runs.append(run := npulab.run(loaded, sets, jitter=jitter))
            assert run.summary["violations"] == []
            for found, own in zip(run.rank_outputs, wanted, strict=True):
                assert_close(found, own, tolerance)
            runtime.move(loaded)
    contents = _contents(lent, 0)
    for buffer in lent.values():
        buffer.free()
    assert _held(runtime) == held
    return Proof(models, runs, contents, runtime)


def _reloaded(source, path, options):
    unoptimised(source, **options).save(path)
    return npulab.compile(path)


def _with_caller_owned(options, buffers):
    directives = options.get("directives", {})
    memory = {"caller_owned": list(buffers)} | directives.get("memory", {})
    return options | {"directives": directives | {"memory": memory}}


def _random_inputs(model, seed):
    return {each.name: floats(*each.shape, seed=own) for own, each in enumerate(model.parameters, seed)}


def _contents(buffers, rank):
    return {name: buffer.read(rank) for name, buffer in buffers.items()}


def _held(runtime):
    """Each chip's bytes, streams and signals, but for its variables, which outlive a model."""
    held = []
    for chip in runtime.chips:
        used = Counter(chip.pools.used) + chip.reserved
        used[Pool.HBM] -= sum(allocation.size for allocation in chip.variables.values())
        held.append({key: amount for key, amount in used.items() if amount})
    return held
