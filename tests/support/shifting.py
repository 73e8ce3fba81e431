"""Random ONNX models whose shapes follow their inputs and their data. ONNX Runtime is their oracle.

Every tensor has eight columns of whole numbers modulo a prime, so results are exact, and any number of rows.
"""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.onnx_models import IR_VERSION

PRIME, COLUMNS = 251, 8
KNOWN_MOVES = ("product", "add", "on_cpu", "reshape", "join", "summary", "mask", "branch", "fixed_loop")
"""With these alone, fixed inputs give fixed shapes, so that a model can have gears."""
MOVES = (*KNOWN_MOVES, "select", "nonzero", "cut", "fork", "grow", "listed")


def shifting_model(moves, seed):
    """Of `x`, which has any number of rows, and `y`, which has four."""
    maker = _Maker(np.random.default_rng(seed), set(moves) <= set(KNOWN_MOVES), count(), [])
    results = maker.follow(moves, ["x", "y"], depth=2)
    inputs = [_matrix("x", "rows"), _matrix("y", 4)]
    graph = helper.make_graph(maker.nodes, "shifting", inputs, list(map(_matrix, results)), maker.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=IR_VERSION)


def shifting_inputs(rows, seed):
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(PRIME, size=(size, COLUMNS)).astype(np.float32) for name, size in (("x", rows), ("y", 4))
    }


def _matrix(name, rows=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, COLUMNS])


def _scalar(name, type):
    return helper.make_tensor_value_info(name, type, [])


class _Maker:
    def __init__(self, rng, is_known, numbers, weights):
        self.rng, self.is_known, self.numbers, self.weights, self.nodes = rng, is_known, numbers, weights, []

    def follow(self, moves, tensors, depth):
        """Returns the tensors that nothing reads."""
        tensors, unread = list(tensors), {}
        for move in moves:
            x, y = (tensors[-1 - self.rng.integers(min(len(tensors), 5))] for _ in range(2))
            tensors.append(getattr(self, move)(x, y, depth))
            unread = {name: None for name in (*unread, tensors[-1]) if name not in (x, y)}
        return list(unread)

    def op(self, op_type, *inputs, **attributes):
        name = f"{op_type}{next(self.numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, values, dtype=np.int64):
        self.weights.append(onnx.numpy_helper.from_array(np.array(values, dtype), f"c{next(self.numbers)}"))
        return self.weights[-1].name

    def reduced(self, x, modulus=PRIME):
        return self.op("Mod", x, self.constant(modulus, np.float32), fmod=1)

    def digit(self, x, base):
        return self.op("Cast", self.reduced(self.op("ReduceSum", x, keepdims=0), base), to=TensorProto.INT64)

    def inner(self):
        return _Maker(self.rng, self.is_known, self.numbers, self.weights)

    def routine(self, x, y, depth):
        """A few more moves, folded into the shape of `x`."""
        moves = (
            self.rng.choice(KNOWN_MOVES if self.is_known else MOVES, self.rng.integers(1, 4)) if depth else ["product"]
        )
        for result in self.follow(moves, [x, y], depth - 1):
            x = self.add(x, result, depth)
        return x

    def product(self, x, y, depth):
        return self.reduced(self.op("MatMul", x, self.constant(self.rng.integers(4, size=(COLUMNS,) * 2), np.float32)))

    def add(self, x, y, depth):
        return self.reduced(self.op("Add", x, self.summary(y, x, depth)))

    def summary(self, x, y, depth):
        return self.reduced(self.op("ReduceSum", x, self.constant([0])))

    def on_cpu(self, x, y, depth):
        wide = self.op("Cast", x, to=TensorProto.DOUBLE)
        return self.reduced(self.op("Cast", self.op("Add", wide, wide), to=TensorProto.FLOAT))

    def reshape(self, x, y, depth):
        shape = self.op("Shape", x)
        flipped = self.op("Reshape", x, self.op("Gather", shape, self.constant([1, 0])), allowzero=1)
        return self.op("Transpose", flipped)

    def join(self, x, y, depth):
        return self.op("Slice", self.op("Concat", x, y, axis=0), self.constant([0]), self.constant([300]))

    def mask(self, x, y, depth):
        ones = self.op("ConstantOfShape", self.op("Shape", x), value=onnx.numpy_helper.from_array(np.float32([1])))
        return self.reduced(self.op("Add", x, self.op("Trilu", ones)))

    def _is_odd(self, x):
        return self.op(
            "Cast", self.reduced(self.op("ReduceSum", x, self.constant([1]), keepdims=0), 2), to=TensorProto.BOOL
        )

    def select(self, x, y, depth):
        return self.op("Compress", x, self._is_odd(x), axis=0)

    def nonzero(self, x, y, depth):
        return self.op("Gather", x, self.op("Squeeze", self.op("NonZero", self._is_odd(x)), self.constant([0])))

    def cut(self, x, y, depth):
        return self.op("Slice", x, self.op("Unsqueeze", self.digit(y, 3), self.constant([0])), self.constant([999]))

    def branch(self, x, y, depth, finish=lambda maker, result: result):
        bodies = {}
        for slot in ("then_branch", "else_branch"):
            inner = self.inner()
            result = inner.routine(x, y, depth)
            result = finish(inner, result) if slot == "then_branch" else result
            bodies[slot] = helper.make_graph(inner.nodes, slot, [], [_matrix(result)])
        return self.op("If", self.op("Cast", self.digit(y, 2), to=TensorProto.BOOL), **bodies)

    def fork(self, x, y, depth):
        return self.branch(x, y, depth, lambda maker, result: maker.join(result, y, depth))

    def fixed_loop(self, x, y, depth, finish=lambda maker, result: result):
        inner, (trip, going, carried) = self.inner(), (f"{name}{next(self.numbers)}" for name in ("i", "go", "v"))
        results = inner.op("Identity", going), finish(inner, inner.routine(carried, y, depth))
        takes = [_scalar(trip, TensorProto.INT64), _scalar(going, TensorProto.BOOL), _matrix(carried)]
        body = helper.make_graph(
            inner.nodes, "body", takes, [_scalar(results[0], TensorProto.BOOL), _matrix(results[1])]
        )
        return self.op("Loop", self.digit(y, 3), self.constant(True, bool), x, body=body)

    def grow(self, x, y, depth):
        return self.fixed_loop(x, y, depth, lambda maker, result: maker.join(result, y, depth))

    def listed(self, x, y, depth):
        items = self.op("SequenceInsert", self.op("SequenceConstruct", x, y), self.product(y, x, depth))
        return self.op("SequenceAt", items, self.digit(x, 3))
