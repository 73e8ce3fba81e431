"""Changes of dtype and layout that the builder inserts. They are no part of the user's model, so they may cancel."""

from dataclasses import replace

from npulab.compiler.graph import Op
from npulab.compiler.ops.views import View
from npulab.simulator.program.layouts import stored_as
from npulab.simulator.program.tasks import Routine
from npulab.simulator.program.tensors import Array, Layout, TensorType
from npulab.simulator.program.work import OpClass


class Conversion(Op, abstract=True):
    domain = None
    why: str
    """The user's node that asks for the conversion, and what for."""

    def recipe(self, absent: tuple[int, ...]) -> Routine:
        return replace(self, why="").routine(absent)


class TransData(Conversion):
    """Converts between ND and a blocked layout. The unpacking and packing around every kernel do its work."""

    op_class = OpClass.TRANSDATA
    widens = False

    to: Layout
    perm: tuple[int, ...] | None = None
    """The order of a Transpose of the model's, which it does on the way."""

    def infer(self, x: TensorType) -> TensorType:
        values = x.plain.with_shape([x.plain.shape[axis] for axis in self.perm]) if self.perm else x.plain
        return stored_as(values, self.to)

    def compute(self, x: Array) -> Array:
        return x.transpose(self.perm) if self.perm else x


class Relabel(View):
    """Stands in for a TransData that would leave every byte where it is."""

    domain = None

    to: Layout

    def infer(self, x: TensorType) -> TensorType:
        return stored_as(x, self.to)
