"""Random branches and loops, nested, as graphs and as plain Python. Each takes two matrices to two of their shape."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph
from npulab.compiler.ops.arithmetic import Add, Mod, Sub
from npulab.compiler.ops.control import Case, If, Merge, Switch, While
from npulab.compiler.ops.indexing import Gather
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.storage import Input, constant
from npulab.compiler.ops.views import Reshape

PRIME = 4093


class Routine(NamedTuple):
    build: Callable
    evaluate: Callable


def routine(rng, depth):
    """At depth 0 it is plain arithmetic. Otherwise it branches or loops over routines that are less deep."""
    makers = (_if, _case, _loop, _switch) if depth else (_swap, _keep, _mix, _mix, _constant)
    return makers[rng.integers(len(makers))](rng, depth)


def _inner(rng, depth):
    first, second = (routine(rng, rng.integers(depth)) for _ in range(2))
    return Routine(
        lambda *pair: second.build(*first.build(*pair)), lambda *pair: second.evaluate(*first.evaluate(*pair))
    )


def _swap(rng, depth):
    return Routine(lambda x, y: (y, x), lambda x, y: (y, x))


def _keep(rng, depth):
    return Routine(lambda x, y: (x, _reduced(Add()(x, y))), lambda x, y: (x, (x + y) % PRIME))


def _constant(rng, depth):
    return Routine(
        lambda x, y: (_reduced(Add()(x, y)), constant(np.full(y.shape, 7), np.float32)),
        lambda x, y: ((x + y) % PRIME, np.full(y.shape, 7)),
    )


def _mix(rng, depth):
    """Two chains that may run side by side, one on the cube and one through the CPU."""
    seed = rng.integers(1000)

    def weight(x):
        return np.random.default_rng(seed).integers(1, 4, (x.shape[1],) * 2)

    def build(x, y):
        product = _reduced(MatMul()(x, constant(weight(x), np.float32)))
        wide = Cast(np.dtype(np.float64))(y)
        return product, _reduced(Add()(Cast(np.dtype(np.float32))(Add()(wide, wide)), x))

    return Routine(build, lambda x, y: (x @ weight(x) % PRIME, (2 * y + x) % PRIME))


def _if(rng, depth):
    no, yes = _inner(rng, depth), _inner(rng, depth)
    return Routine(
        lambda x, y: If(_graph(yes.build, x, y), _graph(no.build, x, y)).node(_digit(x, 2), x, y).outputs,
        lambda x, y: (yes if x.flat[0] % 2 else no).evaluate(x, y),
    )


def _case(rng, depth):
    branches = [_inner(rng, depth) for _ in range(3)]

    def build(x, y):
        index = Cast(np.dtype(np.int32))(_digit(y, 4))
        return Case(tuple(_graph(branch.build, x, y) for branch in branches)).node(index, x, y).outputs

    return Routine(build, lambda x, y: branches[min(y.flat[0] % 4, 2)].evaluate(x, y))


def _loop(rng, depth):
    body = _inner(rng, depth)

    def build(x, y):
        left = _digit(x, 4)
        cond = _graph(lambda count, *_: [count], left, x, y)
        trip = _graph(lambda count, *pair: [Sub()(count, constant(1, np.float32)), *body.build(*pair)], left, x, y)
        return While(cond, trip).node(left, x, y).outputs[1:]

    def evaluate(x, y):
        for _ in range(x.flat[0] % 4):
            x, y = body.evaluate(x, y)
        return x, y

    return Routine(build, evaluate)


def _switch(rng, depth):
    sides = _inner(rng, depth), _inner(rng, depth)

    def build(x, y):
        predicate = _digit(y, 2)
        gated = zip(Switch().node(x, predicate).outputs, Switch().node(y, predicate).outputs, strict=True)
        # A constant result lies on no side until something on one reads it.
        results = [
            [Add()(value, Sub()(pair[0], pair[0])) for value in side.build(*pair)]
            for side, pair in zip(sides, gated, strict=True)
        ]
        return [Merge()(*pair) for pair in zip(*results, strict=True)]

    return Routine(build, lambda x, y: sides[y.flat[0] % 2].evaluate(x, y))


def _graph(build, *like):
    inputs = [Input(value.type)() for value in like]
    return Graph(tuple(inputs), {str(position): value for position, value in enumerate(build(*inputs))})


def _reduced(x, modulus=PRIME):
    return Mod()(x, constant(modulus, np.float32))


def _digit(x, base):
    return _reduced(Gather()(Reshape((-1,))(x), constant(0, np.int64)), base)
