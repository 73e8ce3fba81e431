"""A check that stops the run, and the order that keeps what it guards behind it."""

import numpy as np

from npulab.compiler.graph import Op, ShapeError
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.views import Identity
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass


class Assert(Op):
    """Stops the run with `message` unless all of `condition` holds. It gives true, for others to follow."""

    domain = DEVICE_DOMAIN
    op_class = OpClass.REDUCE
    has_effect = True

    message: str = ""

    def infer(self, condition: TensorType) -> TensorType:
        if condition.dtype != bool:
            raise ShapeError(f"its condition must be of bool, got {condition}")
        return condition.with_shape(())

    def compute(self, condition: Array) -> bool:
        if not np.all(condition):
            raise self.failure()
        return True

    def failure(self) -> ShapeError:
        return ShapeError(": ".join(filter(None, ("the assertion failed", self.message))))


class After(Identity):
    """A control edge for ONNX, which has none: it gives its first input once the others have been computed."""

    domain = DEVICE_DOMAIN
