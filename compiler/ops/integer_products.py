"""Matrix products and convolutions of 8-bit integers, summed exactly in 32 bits on the cube."""

from dataclasses import replace
from typing import Any

import numpy as np

from npulab.compiler.graph import ShapeError
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.ops.convolution import Conv
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.quantization import Quantized, QuantizeLinear
from npulab.compiler.ops.shapes import require_broadcasts_to, require_one_number
from npulab.compiler.ops.windows import Sliding
from npulab.simulator.program.tensors import Array, Shape, TensorType, is_float
from npulab.simulator.program.work import OpClass, Work

INT32 = np.dtype(np.int32)


def _centered(x: Array, zero_point: Array | None) -> Array:
    """Return `x` less its zero point as doubles, which hold every sum of products exactly and multiply fast."""
    wide = x.astype(np.float64)
    return wide if zero_point is None else wide - zero_point.astype(np.float64)


def _wrapped(total: Array) -> Array:
    return np.asarray(total).astype(np.int64).astype(INT32)


def _requantized(total: Array, scale: Array, y_scale: Array, y_zero_point: Array) -> Any:
    steps = total.astype(np.float32) * (scale / y_scale.reshape(()))
    return QuantizeLinear().compute(np.asarray(steps), np.ones((), np.float32), y_zero_point)


def _row_shape(factor: Shape) -> Shape:
    """Return the shape in which a vector of factors for the left matrix has one for each row."""
    return () if factor == (1,) else (*factor, 1) if len(factor) == 1 else factor


def _per_row(factor: Array) -> Array:
    return factor.reshape(_row_shape(factor.shape))


def _per_column(factor: Array) -> Array:
    return factor.reshape(()) if factor.size == 1 else factor


def _centered_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Any:
    left = _centered(a, None if a_zero is None else _per_row(a_zero))
    right = _centered(b, None if b_zero is None else _per_column(b_zero))
    return MatMul().compute(left, right)


def _require_matrix_factors(a: TensorType, b: TensorType, of_a: TensorType | None, of_b: TensorType | None) -> None:
    if of_a and of_a.size != 1:
        require_broadcasts_to(of_a.with_shape(_row_shape(of_a.shape)), (*a.shape[:-1], 1), "the rows' factor")
    if of_b and of_b.size != 1:
        columns = (*b.shape[:-2], 1, b.shape[-1]) if b.rank > 1 else ()
        require_broadcasts_to(of_b, columns, "the columns' factor")


class MatMulInteger(Quantized):
    op_class = OpClass.MATMUL

    def infer(
        self, a: TensorType, b: TensorType, a_zero: TensorType | None = None, b_zero: TensorType | None = None
    ) -> TensorType:
        product = MatMul().infer(a.with_dtype(INT32), b.with_dtype(INT32))
        _require_matrix_factors(a, b, a_zero, b_zero)
        return product

    def compute(self, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
        return _wrapped(_centered_product(a, b, a_zero, b_zero))

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(MatMul().work(inputs, outputs), op_type=self.type_name)


class QLinearMatMul(Quantized):
    """A quantised product. Each of a and b is followed by its scale and zero point; the result's come last."""

    op_class = OpClass.MATMUL
    widens = False  # the last zero point's dtype is the result's, and may be an 8-bit float
    layouts = staticmethod(plain)

    def infer(self, *inputs: TensorType) -> TensorType:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
        product = MatMulInteger().infer(a, b, a_zero, b_zero)
        _require_matrix_factors(a, b, a_scale, b_scale)
        require_one_number(y_scale, "the result's scale")
        require_one_number(y_zero, "the result's zero point")
        return product.with_dtype(y_zero.dtype)

    def compute(self, *inputs: Array) -> Any:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
        total = _centered_product(a, b, a_zero, b_zero)
        total = total if is_float(a.dtype) or is_float(b.dtype) else _wrapped(total)
        a_scale, b_scale, y_scale = (scale.astype(np.float32) for scale in (a_scale, b_scale, y_scale))
        return _requantized(total, _per_row(a_scale) * _per_column(b_scale), y_scale, y_zero)

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(MatMul().work((inputs[0], inputs[3]), outputs), op_type=self.type_name)


class IntegerConvolution(Sliding, Quantized, abstract=True):
    op_class = OpClass.CONV

    group: int = 1

    @property
    def _conv(self) -> Conv:
        return Conv(self.auto_pad, self.kernel_shape, self.strides, self.dilations, self.pads, self.group)

    def _total_type(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        return self._conv.infer(x.with_dtype(INT32), w.with_dtype(INT32), bias)

    def _total(self, x: Array, w: Array, x_zero: Array | None, w_zero: Array | None, bias: Array | None) -> Array:
        """Convolve in 32 bits. Centring comes first, so that the padding stands for a real zero."""
        image = _centered(x, None if x_zero is None else x_zero.reshape(()))
        filters = _centered(w, None if w_zero is None else w_zero.reshape(-1, *[1] * (w.ndim - 1)))
        return _wrapped(self._conv.compute(image, filters, bias))


def _require_one_for_each_filter(factor: TensorType | None, w: TensorType) -> None:
    if factor and factor.size != 1 and factor.shape != w.shape[:1]:
        raise ShapeError(f"the filters {w} need one scale and zero point, or {w.shape[0]} of them, got {factor}")


class ConvInteger(IntegerConvolution):
    def infer(
        self, x: TensorType, w: TensorType, x_zero: TensorType | None = None, w_zero: TensorType | None = None
    ) -> TensorType:
        total = self._total_type(x, w)
        require_one_number(x_zero, "the image's zero point")
        _require_one_for_each_filter(w_zero, w)
        return total

    def compute(self, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None) -> Array:
        return self._total(x, w, x_zero, w_zero, None)


class QLinearConv(IntegerConvolution):
    """A quantised convolution. Its inputs are as QLinearMatMul's, and then a bias at the scale of the products."""

    def infer(self, *inputs: TensorType) -> TensorType:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
        total = self._total_type(x, w, *bias)
        for factor in (x_scale, x_zero, y_scale, y_zero):
            require_one_number(factor, "the scale or zero point of an image")
        for factor in (w_scale, w_zero):
            _require_one_for_each_filter(factor, w)
        return total.with_dtype(y_zero.dtype)

    def compute(self, *inputs: Array) -> Any:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
        total = self._total(x, w, x_zero, w_zero, bias[0] if bias else None)
        return _requantized(total, x_scale.reshape(()) * w_scale.reshape(-1, *[1] * (x.ndim - 2)), y_scale, y_zero)

    def work(self, inputs: Types, outputs: Types) -> Work:
        return super().work((inputs[0], inputs[3], *inputs[8:]), outputs)
