"""Random graphs, each with the values that plain NumPy gives for it.

Tensors hold whole numbers modulo a prime, in float32. So every result is exact, and nothing saturates or fades with
depth: garbage in any one op reaches an output or a variable.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph, Origin, Value, Weight, origin
from npulab.compiler.ops.activations import Relu
from npulab.compiler.ops.arithmetic import Mod, Mul, Sub, Sum
from npulab.compiler.ops.collectives import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter
from npulab.compiler.ops.convolution import Conv
from npulab.compiler.ops.indexing import Gather, GatherGrad
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.movement import Concat, Split, Transpose
from npulab.compiler.ops.storage import Clear, Constant, Copy, GetNext, Input, Variable
from npulab.compiler.ops.training import ApplySGD, Assign
from npulab.compiler.ops.views import Identity, Reshape
from npulab.simulator.program.tensors import TensorType
from tests.support.steering import PRIME, routine

EXACT = 1 << 24
SIDES = (4, 8, 32, 128)
MOVES = {}


class Move(NamedTuple):
    """One addition to a graph. Its operands are counted back from the newest tensor."""

    kind: str
    first: int = 0
    second: int = 0
    variant: int = 0
    after: int | None = None
    """A tensor whose node must end first, though nothing of it is read."""


@dataclass(frozen=True)
class Recipe:
    moves: tuple[Move, ...]
    inputs: int = 1
    ranks: int = 1
    queued: bool = False
    one_output: bool = False


@dataclass(frozen=True)
class Worked:
    """A graph and its values after some steps. Each array has a leading axis for the rank."""

    graph: Graph
    inputs: dict
    outputs: dict
    variables: dict


def work_out(recipe, steps):
    variables = {}
    for _ in range(steps):
        worked = _Step(recipe, variables).finish()
    return worked


@dataclass(frozen=True, eq=False)
class _Tensor:
    value: Value
    data: np.ndarray
    limit: int = PRIME
    """No element reaches it, in any step."""
    variable: str | None = None
    """The variable whose bytes these are."""

    @property
    def shape(self):
        return self.value.shape


def _move(method):
    MOVES[method.__name__] = method
    return method


class _Step:
    """Follows a recipe once, building each node beside its values."""

    def __init__(self, recipe, variables):
        self.recipe, self.variables, self.rng = recipe, variables, np.random.default_rng(0)
        self.tensors, self.unread, self.outputs, self.effects, self.after = [], {}, {}, [], ()
        self.inputs = {f"x{number}": self.new_input(f"x{number}", SIDES[number]) for number in range(recipe.inputs)}
        fed = list(self.inputs.values())
        if recipe.queued:
            fed = self.each(self.effect(GetNext(), *fed), [tensor.data for tensor in fed])
        self.keep(fed)
        for number, move in enumerate(recipe.moves):
            x, y = self.back(move.first), self.back(move.second)
            self.after = () if move.after is None else (self.back(move.after).value.node,)
            with origin(Origin(f"{move.kind}{number}", nodes=(f"{move.kind}{number}",))):
                self.keep(MOVES[move.kind](self, x, y, move.variant))

    def finish(self):
        self.after, leaves = (), list(self.unread)
        if self.recipe.one_output and leaves:
            leaves = [self.total([self.fitted(leaf, (4, 4)) for leaf in leaves])]
        outputs = self.outputs | {f"leaf{number}": leaf for number, leaf in enumerate(leaves)}
        values = {name: tensor.value for name, tensor in outputs.items()}
        graph = Graph(tuple(tensor.value for tensor in self.inputs.values()), values, tuple(self.effects))
        inputs, outputs = ({name: each.data for name, each in side.items()} for side in (self.inputs, outputs))
        return Worked(graph, inputs, outputs, self.variables)

    def back(self, distance):
        return self.tensors[-1 - distance % len(self.tensors)]

    def keep(self, tensors):
        self.tensors += tensors
        self.unread |= dict.fromkeys(tensors)

    def node(self, op, *operands):
        for operand in operands:
            self.unread.pop(operand, None)
        return op.node(*(operand.value for operand in operands), after=self.after)

    def effect(self, op, *operands):
        self.effects.append(self.node(op, *operands))
        return self.effects[-1]

    def each(self, node, results, limit=PRIME):
        return [_Tensor(value, data, limit) for value, data in zip(node.outputs, results, strict=True)]

    def new_input(self, name, columns):
        with origin(Origin(name, (name,))):
            value = Input(TensorType(np.dtype(np.float32), (8, columns)))()
        return _Tensor(value, self.rng.integers(PRIME, size=(self.recipe.ranks, 8, columns)))

    def constant(self, values, dtype=np.float32):
        values = np.asarray(values)
        return _Tensor(Constant(Weight.of(values, dtype))(), np.stack([values] * self.recipe.ranks))

    def below(self, x, limit):
        """`x`, reduced modulo the prime if it may reach `limit`."""
        return x if x.limit <= limit else _Tensor(self.node(Mod(), x, self.constant(PRIME)).output, x.data % PRIME)

    def product(self, x, size, on_left=False):
        depth = x.shape[not on_left]
        x = self.below(x, EXACT // (3 * depth))
        weight = self.constant(self.rng.integers(1, 4, (size, depth) if on_left else (depth, size)))
        a, b = (weight, x) if on_left else (x, weight)
        return _Tensor(self.node(MatMul(), a, b).output, a.data @ b.data, x.limit * 3 * depth)

    def fitted(self, x, shape):
        x = x if x.shape[0] == shape[0] else self.product(x, shape[0], on_left=True)
        return x if x.shape[1] == shape[1] else self.product(x, shape[1])

    def usual(self, x):
        """`x` with sides that every group of ranks can share, and that do not grow without end."""
        return self.fitted(x, [side if side in SIDES else SIDES[side % len(SIDES)] for side in x.shape])

    def total(self, terms):
        terms = [self.below(term, EXACT // len(terms)) for term in terms]
        data, limit = sum(term.data for term in terms), sum(term.limit for term in terms)
        return _Tensor(self.node(Sum(), *terms).output, data, limit)

    @_move
    def scale(self, x, y, variant):
        x, factor = self.below(x, EXACT // 8), 2 + variant % 6
        return self.each(self.node(Mul(), x, self.constant(factor)), [x.data * factor], x.limit * factor)

    @_move
    def add(self, x, y, variant):
        return [self.total([x, self.fitted(y, x.shape)])]

    @_move
    def matmul(self, x, y, variant):
        return [self.product(x, SIDES[variant % len(SIDES)], on_left=variant % 3 == 2)]

    @_move
    def dense(self, x, y, variant):
        """A product, perhaps of a transpose, with a bias and perhaps a residual. Later moves may read any stage."""
        stages = self.transpose(x, y, variant) if variant % 2 else [x]
        stages.append(self.product(self.below(stages[-1], PRIME), SIDES[variant % len(SIDES)]))
        stages.append(self.total([stages[-1], self.constant(self.rng.integers(PRIME, size=(1, stages[-1].shape[1])))]))
        if variant % 3:
            stages += self.add(stages[-1], y, variant)
        return self.offered(stages[1:])

    @_move
    def convolve(self, x, y, variant):
        """Rows are channels, mixed by filters of one tap, and then each is scaled and shifted."""
        x, channels = self.below(self.usual(x), PRIME), SIDES[variant % 3]
        filters = self.rng.integers(1, 4, (channels, x.shape[0]))
        scale, shift = self.rng.integers(1, 3, (2, channels, 1))
        (image,) = self.each(self.node(Reshape((1, x.shape[0], 2, -1)), x), [x.data])
        for op, operand in (Conv(), filters[..., None]), (Mul(), scale), (Sum(), shift), (Sub(), shift - 1):
            (image,) = self.each(self.node(op, image, self.constant(operand[..., None])), [None])
        data, limit = filters @ x.data * scale + 1, 6 * PRIME * x.shape[0] + 1
        return self.each(self.node(Reshape((channels, -1)), image), [data], limit)

    @_move
    def fork(self, x, y, variant):
        """The same op twice, and a sum of both."""
        twins = [self.each(self.node(Relu(), x), [x.data], x.limit)[0] for _ in range(2)]
        return self.offered([*twins, self.total(twins)])

    def offered(self, stages):
        """Only the last must reach an output, so the others may end up inside a fused kernel, or be read later."""
        self.tensors += stages[:-1]
        return stages[-1:]

    @_move
    def transpose(self, x, y, variant):
        return self.each(self.node(Transpose(), x), [x.data.mT], x.limit)

    @_move
    def view(self, x, y, variant):
        shape = x.shape[::-1] if variant % 4 else x.shape
        value = self.node(Reshape(shape) if variant % 4 else Identity(), x).output
        return [_Tensor(value, x.data.reshape(-1, *shape), x.limit, x.variable)]

    @_move
    def concat(self, x, y, variant):
        x = self.usual(x)
        parts = x, self.fitted(y, (SIDES[variant % len(SIDES)], x.shape[1]))
        joined = np.concatenate([part.data for part in parts], 1)
        return self.each(self.node(Concat(0), *parts), [joined], max(part.limit for part in parts))

    @_move
    def split(self, x, y, variant):
        x, axis = self.usual(x), variant % 2
        return self.each(self.node(Split(axis, num_outputs=2), x), np.split(x.data, 2, 1 + axis), x.limit)

    @_move
    def copy(self, x, y, variant):
        return self.each(self.node(Copy(), x, y), [x.data, y.data], max(x.limit, y.limit))

    @_move
    def cpu(self, x, y, variant):
        """Only the CPU engine has doubles."""
        (wide,) = self.each(self.node(Cast(np.dtype(np.float64)), x), [x.data])
        return self.each(self.node(Cast(np.dtype(np.float32)), wide), [x.data], x.limit)

    @_move
    def accumulate(self, x, y, variant):
        """Adds rows in place: into cleared memory, or into a tensor that others may still want."""
        x = self.below(self.usual(x), EXACT // 256)
        shape = (4, x.shape[1])
        if variant % 2:
            cleared = self.node(Clear(x.value.type.with_shape(shape))).output
            start = _Tensor(cleared, np.zeros((self.recipe.ranks, *shape), int))
        else:
            start = self.below(self.fitted(y, shape), EXACT * 3 // 4)
        rows, data = self.rng.integers(4, size=x.shape[0]), start.data.copy()
        np.add.at(data, (slice(None), rows), x.data)
        node = self.node(GatherGrad(Gather()), start, self.constant(rows, np.int64), x)
        return self.each(node, [data], start.limit + x.limit * len(rows))

    @_move
    def weight(self, x, y, variant):
        return [self.constant(np.arange(np.prod(x.shape)).reshape(x.shape) % (2 + variant % 3))]

    @_move
    def variable(self, x, y, variant):
        name, initial = f"v{len(self.effects)}", self.rng.integers(PRIME, size=x.shape)
        node = self.effect(Variable(Weight.of(initial, np.float32), name))
        data = self.variables.setdefault(name, np.stack([initial] * self.recipe.ranks))
        return [_Tensor(node.output, data, EXACT // 2, name)]

    @_move
    def update(self, x, y, variant):
        """Once a variable is written, its old value and the views of it are gone."""
        held = [tensor for tensor in self.tensors if tensor.variable and not isinstance(tensor.value.op, Reshape)]
        (old,) = held[variant % len(held) :][:1] if held else self.variable(x, y, variant)
        change = self.below(self.fitted(x, old.shape), PRIME)
        if variant % 2:
            node, data = self.effect(ApplySGD(lr=-1), old, change), old.data + change.data
        else:
            new = self.below(self.total([old, change]), PRIME)
            node, data = self.effect(Assign(), old, new), new.data
        for gone in [tensor for tensor in self.tensors if tensor.variable == old.variable]:
            self.tensors.remove(gone)
            self.unread.pop(gone, None)
        self.variables[old.variable] = data
        return [_Tensor(node.output, data, old.limit + 8 * PRIME, old.variable)]

    @_move
    def output(self, x, y, variant):
        self.outputs[f"y{len(self.outputs)}"] = x
        return []

    @_move
    def steer(self, x, y, variant):
        """A branch or a loop, with others in it. Each rank goes its own way."""
        x = self.usual(x)
        pair = self.below(x, PRIME), self.below(self.fitted(y, x.shape), PRIME)
        chosen, copies = routine(np.random.default_rng([variant, *x.shape]), 1 + variant % 3), self.node(Copy(), *pair)
        results = zip(*map(chosen.evaluate, pair[0].data, pair[1].data), strict=True)
        return [_Tensor(*each) for each in zip(chosen.build(*copies.outputs), map(np.stack, results), strict=True)]

    def exchange(self, kind, operands, variant, deliver, **attributes):
        """`deliver` takes one group's data to what each member gets."""
        groups = np.arange(self.recipe.ranks).reshape(2 if self.recipe.ranks == 4 and variant % 3 else 1, -1)
        groups = groups.T if variant % 3 == 2 and len(groups) == 2 else groups
        operands = [self.below(operand, EXACT // 4) for operand in operands]
        node = self.effect(kind(tuple(map(tuple, groups.tolist())), **attributes), *operands)
        results = [np.zeros((self.recipe.ranks, *value.shape), int) for value in node.outputs]
        for result, operand in zip(results, operands, strict=True):
            for group in groups:
                result[group] = deliver(operand.data[group])
        return self.each(node, results, 4 * max(operand.limit for operand in operands))

    @_move
    def all_reduce(self, x, y, variant):
        return self.exchange(AllReduce, [x], variant, lambda sent: sent.sum(0))

    @_move
    def bucket(self, x, y, variant):
        return self.exchange(AllReduce, [x, y], variant, lambda sent: sent.sum(0), bucket=True)

    @_move
    def all_gather(self, x, y, variant):
        return self.exchange(AllGather, [self.usual(x)], variant, np.concatenate)

    @_move
    def reduce_scatter(self, x, y, variant):
        return self.exchange(ReduceScatter, [self.usual(x)], variant, lambda sent: np.split(sent.sum(0), len(sent)))

    @_move
    def all_to_all(self, x, y, variant):
        def swap(sent):
            return [np.concatenate(parts) for parts in np.split(sent, len(sent), 1)]

        return self.exchange(AllToAll, [self.usual(x)], variant, swap)

    @_move
    def broadcast(self, x, y, variant):
        return self.exchange(Broadcast, [x], variant, lambda sent: sent[0])


COLLECTIVES = ("all_reduce", "bucket", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
LOCAL_MOVES = tuple(kind for kind in MOVES if kind not in (*COLLECTIVES, "steer"))
