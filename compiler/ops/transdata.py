"""Changes of layout. They move bytes and never round."""

from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.ops.views import View
from npulab.simulator.program.layouts import stored_as
from npulab.simulator.program.tensors import Array, Layout, Shape, TensorType
from npulab.simulator.program.work import OpClass


class TransData(Conversion):
    """Between ND and a blocked layout. The unpacking and packing that go around every kernel do its work."""

    op_class = OpClass.TRANSDATA
    widens = False

    to: Layout
    perm: tuple[int, ...] | None = None
    """That of a Transpose of the model's, which it does on the way."""

    def infer(self, x: TensorType) -> TensorType:
        values = x.plain
        return stored_as(
            values.with_shape([values.shape[axis] for axis in self.perm]) if self.perm else values, self.to
        )

    def compute(self, x: Array) -> Array:
        return x.transpose(self.perm) if self.perm else x


class Relabel(View):
    """Stands in for a TransData that would leave every byte where it is."""

    domain = None

    to: Layout

    def infer(self, x: TensorType) -> TensorType:
        return stored_as(x, self.to)

    def new_shape(self, shape: Shape) -> Shape:
        return shape
