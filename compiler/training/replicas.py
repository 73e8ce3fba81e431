"""Checks that the ranks that hold one parameter train it as one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from glob import escape

import numpy as np

from npulab.compiler.graph import Node, Value, Weight
from npulab.compiler.graph.weights import Fill
from npulab.compiler.ops.collectives import AllGather, AllReduce, Collective, Communication, Reduce, ReduceScatter
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.storage import Variable
from npulab.compiler.ops.views import View
from npulab.compiler.training.gradients import variables_in
from npulab.compiler.training.options import TrainingOptions
from npulab.compiler.training.trainable import Trainable
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tasks import Group
from npulab.simulator.program.work import CUBE_CLASSES, OpClass


def with_replicas(models: Sequence[Trainable], options: TrainingOptions, *, with_values: bool) -> TrainingOptions:
    """Parameters that have the same name and values in several ranks' models may be copies of one, or look-alikes.

    Ranks that exchange nothing can hold only copies, whose gradients are then summed. Other ranks must say which.
    """
    distinct = dict.fromkeys(models)
    exchanges = any(isinstance(node.op, Communication) for model in distinct for node in model.graph.nodes)
    if len(distinct) == 1 or (exchanges and not with_values):
        return options
    copies = _Copies(models)
    unsettled: dict[str, tuple[Group, ...]] = {}
    for name, holders in copies.holders.items():
        stated = options.replicas_of(name)
        for group in (stated or options.data_parallel) if with_values else ():
            copies.require_equal(name, [rank for rank in group if rank in holders])
        is_apart = not any(set(holders) <= set(group) for group in options.data_parallel)
        if not stated and is_apart and copies.are_equal(name, holders) and not copies.has_own_layer(name):
            unsettled[name] = (tuple(holders),)
    if unsettled and exchanges:
        name, [ranks] = next(iter(unsettled.items()))
        apart = [list(group) for group in options.data_parallel]
        raise InputError(
            f"ranks {list(ranks)} hold the same values of {some(map(repr, unsettled))}, so each would get only a part "
            f"of its gradient; give replicas={{{name!r}: [{list(ranks)}]}} if it is one weight, or {apart} in its "
            "place if each is a weight of its own"
        )
    return replace(options, replicas={**options.replicas, **{escape(name): each for name, each in unsettled.items()}})


def require_no_shard(model: Trainable) -> None:
    """Ranks that run one model count as replicas. That is wrong if they make one layer's result between them."""
    for node in model.graph.nodes:
        if isinstance(node.op, Collective) and len(group := node.op.groups[0]) > 1 and _joins_shards(node, model):
            raise InputError(
                f"{node.name!r} joins a layer's results over ranks {list(group)}, so the model is a tensor-parallel "
                "shard, whose gradients must not be all-reduced among them; give the whole model --tp and --shard, "
                "or in Python name the true replicas with data_parallel="
            )


def _joins_shards(collective: Node, model: Trainable) -> bool:
    """Whether it sums a product with a parameter, or gathers its features. Replicas may well gather their samples."""
    made, is_transposed = _beneath_views(collective.inputs[0])
    while made.op.op_class is OpClass.ELEMENTWISE and made.inputs:  # a bias, or an activation
        made = made.inputs[0]
    operands = (_beneath_views(value)[0].op for value in made.inputs if made.op.op_class in CUBE_CLASSES)
    if not any(isinstance(op, Variable) and op.name in model.trained for op in operands):
        return False
    if isinstance(collective.op, AllGather):
        return is_transposed or collective.op.axis != 0
    return isinstance(collective.op, AllReduce | ReduceScatter | Reduce)


def _beneath_views(value: Value) -> tuple[Value, bool]:
    """What `value` is a view of, and whether it is transposed on the way."""
    is_transposed = False
    while isinstance(value.op, View | Transpose):
        value, is_transposed = value.inputs[0], is_transposed or isinstance(value.op, Transpose)
    return value, is_transposed


class _Copies:
    def __init__(self, models: Sequence[Trainable]) -> None:
        self._models = models
        self._variables = {model: variables_in(model.graph) for model in dict.fromkeys(models)}
        self._equal = cache(_equal)
        self.holders: Mapping[str, list[int]] = defaultdict(list)
        for rank, model in enumerate(models):
            for name in model.trained:
                self.holders[name].append(rank)

    def are_equal(self, name: str, ranks: Sequence[int]) -> bool:
        return all(self._equal(self._initial(name, ranks[0]), self._initial(name, rank)) for rank in ranks)

    def require_equal(self, name: str, ranks: Sequence[int]) -> None:
        if not self.are_equal(name, ranks):
            raise InputError(f"ranks {list(ranks)} train {name!r} together, but start from different values of it")

    def has_own_layer(self, name: str) -> bool:
        """Whether it is the bias of a layer whose weights differ between the ranks. Biases often start at zero."""
        model = self._models[self.holders[name][0]]
        operands = [value for node in model.graph.readers[self._variables[model][name]] for value in node.inputs]
        near: list[Value] = [*operands, *(value for operand in operands for value in operand.inputs)]
        others = (value.op.name for value in near if isinstance(value.op, Variable))
        return any(not self.are_equal(other, self.holders.get(other, [])) for other in others)

    def _initial(self, name: str, rank: int) -> Weight:
        variable = self._variables[self._models[rank]][name].op
        assert isinstance(variable, Variable)
        return variable.initial


def _equal(one: Weight, other: Weight) -> bool:
    if one is other or one.type != other.type:
        return one is other
    if isinstance(one.source, Fill | None) and isinstance(other.source, Fill | None):
        return one.source == other.source
    return one.has_values and other.has_values and np.array_equal(one.content(), other.content())
