"""Sums each gradient over the ranks that hold its parameter. Those that are ready together share one collective."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npulab.compiler.graph import Graph, Node, Origin, Value, origin
from npulab.compiler.ops.collectives import DATA_PARALLEL, AllReduce
from npulab.compiler.ops.precision import Unscale
from npulab.compiler.passes.rewrite import rebuild
from npulab.compiler.training.options import TrainingOptions
from npulab.simulator.program.scope import Phase, Scope
from npulab.simulator.program.tasks import Group
from npulab.simulator.units import MIB

_SCOPE = Scope(phase=Phase.BACKWARD)


class _Kind(NamedTuple):
    """What the gradients in one bucket have in common."""

    groups: tuple[Group, ...]
    dtype: str


@dataclass
class _Bucket:
    kind: _Kind
    parameters: list[str] = field(default_factory=list)
    nbytes: int = 0
    last: Node | None = None
    """The node after which it is reduced, or None if that is after the whole backward pass."""


def reduce_gradients(
    step: Graph, gradients: Mapping[str, Value], options: TrainingOptions
) -> tuple[Graph, dict[str, Value]]:
    """`step` again, with the sum of each of its `gradients`, which come by parameter in the order they become ready.

    With a `loss_scale`, which every narrow precision has, a bucket is unscaled first. So ranks always add up float32.
    """
    buckets = list(_buckets(gradients, options))
    if not buckets:
        return step, dict(gradients)
    closing: defaultdict[Node | None, list[tuple[int, _Bucket]]] = defaultdict(list)
    for number, bucket in enumerate(buckets):
        closing[bucket.last].append((number, bucket))
    copies: dict[Node, Node] = {}
    reduced: dict[str, Value] = {}

    def copied(parameter: str) -> Value:
        return copies[gradients[parameter].node].outputs[gradients[parameter].index]

    def close(last: Node | None) -> None:
        for number, bucket in closing.get(last, ()):
            grads = {parameter: copied(parameter) for parameter in bucket.parameters}
            reduced.update(_reduced(f"bucket {number}", grads, bucket.kind.groups, options))

    def copy_and_close(node: Node, copy: Node) -> Node:
        copies[node] = copy
        close(node)
        return copy

    whole = rebuild(replace(step, effects=(*step.effects, *(grad.node for grad in gradients.values()))), copy_and_close)
    close(None)
    alone = {parameter: copied(parameter) for parameter in gradients if parameter not in reduced}
    return replace(whole, effects=whole.effects[: len(step.effects)]), alone | reduced


def _buckets(gradients: Mapping[str, Value], options: TrainingOptions) -> Iterator[_Bucket]:
    # Replicas may be in different graphs, as tied embeddings are in a pipeline, where one's gradient is ready only
    # after the other's rank has gone on. So they come last, in an order that every rank can work out alone.
    replicated = {name: grad for name, grad in sorted(gradients.items()) if options.replicas_of(name)}
    yield from _filled({name: grad for name, grad in gradients.items() if name not in replicated}, options)
    yield from (replace(bucket, last=None) for bucket in _filled(replicated, options))


def _filled(gradients: Mapping[str, Value], options: TrainingOptions) -> Iterator[_Bucket]:
    """A bucket closes with the gradient that brings it to its size, and is reduced while the rest are made."""
    filling: dict[_Kind, _Bucket] = {}
    latest: Node | None = None
    for parameter, grad in gradients.items():
        latest = max(latest or grad.node, grad.node, key=lambda node: node.serial)
        kind = _Kind(options.replicas_of(parameter) or options.data_parallel, grad.dtype.name)
        if len(kind.groups[0]) > 1 or options.loss_scale:
            bucket = filling.setdefault(kind, _Bucket(kind))
            bucket.parameters.append(parameter)
            bucket.nbytes += grad.type.nbytes
            if bucket.nbytes >= options.bucket_mb * MIB:
                yield replace(filling.pop(kind), last=latest)
    yield from (filling[kind] for kind in sorted(filling))


def _reduced(
    name: str, grads: Mapping[str, Value], groups: tuple[Group, ...], options: TrainingOptions
) -> dict[str, Value]:
    def named(name: str, suffix: str) -> Origin:
        return Origin(name, tuple(f"{parameter}/{suffix}" for parameter in grads), scope=_SCOPE)

    values = tuple(grads.values())
    if options.loss_scale:
        with origin(named(f"{name}/unscale", "unscaled")):
            values = Unscale(options.loss_scale).node(*values).outputs
    if len(groups[0]) > 1:
        axis = DATA_PARALLEL if groups == options.data_parallel else ""
        with origin(named(name, "reduced")):
            values = AllReduce(groups, bucket=True, mesh_axis=axis).node(*values).outputs
    return dict(zip(grads, values, strict=True))
