"""Ops whose results have a size that only running them reveals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import Engine, OpClass

INDEX = np.dtype(np.int64)


class Sized(Op, abstract=True):
    """Gives each result at the start of a flat buffer that could hold its largest, and then the count that it found."""

    domain = None
    op_class = OpClass.INDEX
    widens = False

    def most(self, *inputs: Any, **_: Any) -> int:
        """Return the largest count that inputs of these types allow."""
        raise NotImplementedError

    def results(self, count: int, *inputs: Any, **_: Any) -> tuple[TensorType, ...]:
        raise NotImplementedError

    def find(self, *inputs: Any, **_: Any) -> tuple[int, Sequence[Array]]:
        """Return the count, and the results."""
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        largest = self.results(self.most(*inputs), *inputs)
        return *(type.with_shape([type.size]) for type in largest), TensorType(INDEX, ())

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        count, results = self.find(*inputs)
        buffers = [np.zeros(type.shape, type.dtype) for type in self.infer(*map(TensorType.of, inputs))]
        for buffer, result in zip(buffers, [*results, np.array(count)], strict=True):
            buffer.reshape(-1)[: result.size] = result.ravel()
        return tuple(buffers)

    def fold(self, node: Node, types: Sequence[TensorType]) -> None:
        return None


class NonZero(Sized):
    def most(self, x: TensorType) -> int:
        return x.size

    def results(self, count: int, x: TensorType) -> tuple[TensorType]:
        return (TensorType(INDEX, (x.rank, count)),)

    def find(self, x: Array) -> tuple[int, Sequence[Array]]:
        found = np.argwhere(x != 0)
        return len(found), [found.T]


class Compress(Sized):
    axis: int | None = None

    def most(self, x: TensorType, condition: TensorType) -> int:
        if condition.rank != 1:
            raise ShapeError(f"the condition must be a vector, got {condition}")
        return min(condition.size, x.size if self.axis is None else x.shape[axis_of(self.axis, x.rank)])

    def results(self, count: int, x: TensorType, condition: TensorType) -> tuple[TensorType]:
        return (_along(self.axis, x, count),)

    def find(self, x: Array, condition: Array) -> tuple[int, Sequence[Array]]:
        chosen = condition[: self.most(TensorType.of(x), TensorType.of(condition))]
        return int(chosen.sum()), [np.compress(chosen, x, self.axis)]


class OnCpu(Sized, abstract=True):
    op_class = OpClass.OTHER

    def engine(self, operands: Sequence[TensorType]) -> Engine:
        return Engine.CPU


class Unique(OnCpu):
    axis: int | None = None
    sorted: bool = True

    def most(self, x: TensorType) -> int:
        return x.size if self.axis is None else x.shape[axis_of(self.axis, x.rank)]

    def results(self, count: int, x: TensorType) -> tuple[TensorType, ...]:
        for_each = TensorType(INDEX, (count,))
        return _along(self.axis, x, count), for_each, TensorType(INDEX, (self.most(x),)), for_each

    def find(self, x: Array) -> tuple[int, Sequence[Array]]:
        _, first, inverse, counts = np.unique(x, True, True, True, self.axis)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        first = first[order]
        return len(order), [np.take(x, first, self.axis), first, np.argsort(order)[inverse], counts[order]]


class NonMaxSuppression(OnCpu):
    center_point_box: bool = False
    max_output_boxes_per_class: int = 0
    iou_threshold: float = 0.0
    score_threshold: float | None = None

    def most(self, boxes: TensorType, scores: TensorType) -> int:
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ShapeError(f"needs boxes [batch, n, 4] and scores [batch, classes, n], got {boxes} and {scores}")
        batch, classes, candidates = scores.shape
        return batch * classes * min(candidates, max(self.max_output_boxes_per_class, 0))

    def results(self, count: int, boxes: TensorType, scores: TensorType) -> tuple[TensorType]:
        return (TensorType(INDEX, (count, 3)),)

    def find(self, boxes: Array, scores: Array) -> tuple[int, Sequence[Array]]:
        first, second = boxes[..., :2], boxes[..., 2:]
        corners = (first - second / 2, first + second / 2) if self.center_point_box else (first, second)
        low, high = np.minimum(*corners), np.maximum(*corners)
        kept = [
            (image, kind, box)
            for image, kind in np.ndindex(scores.shape[:2])
            for box in self._survivors(low[image], high[image], scores[image, kind])
        ]
        return len(kept), [np.array(kept, INDEX)]

    def _survivors(self, low: Array, high: Array, scores: Array) -> list[int]:
        areas, waiting = (high - low).prod(axis=1), np.argsort(-scores, kind="stable")
        if self.score_threshold is not None:
            waiting = waiting[scores[waiting] > self.score_threshold]
        kept: list[int] = []
        while waiting.size and len(kept) < self.max_output_boxes_per_class:
            kept.append(best := waiting[0])
            waiting = waiting[1:]
            sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
            shared = sides.clip(min=0).prod(axis=1)
            waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > self.iou_threshold)]
        return kept


def _along(axis: int | None, x: TensorType, count: int) -> TensorType:
    return x.with_shape((count,) if axis is None else replaced(x.shape, axis_of(axis, x.rank), count))


SIZED = {kind.__name__: kind for kind in (NonZero, Compress, Unique, NonMaxSuppression)}
