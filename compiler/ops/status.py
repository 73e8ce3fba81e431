"""Ops on the chip's own state: its overflow flag and its cache."""

import numpy as np

from npulab.compiler.graph import Op, ShapeError
from npulab.compiler.graph.layouts import Choice, Layouts, Types
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.simulator.engine.overflow import OverflowFlag
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass


class OverflowAccess(Op, abstract=True):
    """A use of the overflow flag. It keeps its place among all nodes, since any kernel may set the flag."""

    domain = DEVICE_DOMAIN
    op_class = OpClass.FILL
    has_effect = True


class ClearOverflow(OverflowAccess):
    """Lowers the chip's overflow flag."""

    def infer(self) -> tuple[()]:
        return ()

    def compute(self, *, flag: OverflowFlag) -> tuple[()]:
        flag.clear()
        return ()


class ReadOverflow(OverflowAccess):
    """Tells whether a kernel has stored an infinity or a NaN since the last ClearOverflow."""

    def infer(self) -> TensorType:
        return TensorType(np.dtype(bool), ())

    def compute(self, *, flag: OverflowFlag) -> bool:
        if flag.is_raised is None:
            raise ShapeError("the overflow flag has never been cleared; run a ClearOverflow first")
        return flag.is_raised


class Prefetch(Op):
    """Reads a tensor into the cache, as it lies."""

    domain = DEVICE_DOMAIN
    op_class = OpClass.COPY
    has_effect = True
    widens = False

    def infer(self, x: TensorType) -> tuple[()]:
        return ()

    def compute(self, x: Array) -> tuple[()]:
        return ()

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        return [Choice()]
