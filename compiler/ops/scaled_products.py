"""Products of int8 rows that each have a scale: the kernels of `--quantize w8a8`."""

from dataclasses import replace
from typing import Any

import numpy as np

from npulab.compiler.graph import ShapeError
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.ops.experts import groups_of
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.quantization import Quantized
from npulab.compiler.ops.shapes import floating, require_broadcasts_to
from npulab.simulator.program.tensors import Array, DType, TensorType
from npulab.simulator.program.work import OpClass, Work

LARGEST_STEP = 127
BLOCK_ELEMENTS = 1 << 18
"""The host widens only so many elements at a time, which then stay in its cache."""


def _blocks(matrix: Array) -> list[slice]:
    rows = max(1, BLOCK_ELEMENTS // max(1, matrix.shape[1]))
    return [slice(first, first + rows) for first in range(0, len(matrix), rows)]


class DynamicQuant(Quantized):
    """Each row as int8, and the float32 scale that takes 127 to its largest magnitude. Halves round to even."""

    domain = None
    op_class = OpClass.NORM
    vector_instructions = 3
    widens = False

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        if not floating(x).rank or not x.size:
            raise ShapeError(f"needs rows to quantise, got {x}")
        return x.with_dtype(np.int8), TensorType(np.dtype(np.float32), x.shape[:-1])

    def compute(self, x: Array) -> tuple[Array, Array]:
        rows = x.reshape(-1, x.shape[-1])
        steps, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
        for block in _blocks(rows):
            wide = rows[block].astype(np.float32)
            scales[block] = scale = np.abs(wide).max(1) / LARGEST_STEP
            wide /= np.where(scale > 0, scale, 1)[:, None]
            steps[block] = np.rint(wide, out=wide).clip(-LARGEST_STEP, LARGEST_STEP, out=wide)
        return steps.reshape(x.shape), scales.reshape(x.shape[:-1])


def _scaled_product(x: Array, weight: Array, x_scale: Array, weight_scale: Array) -> Array:
    """Multiply in float32, whose sums are exact up to 2**24 and then round as the scaled result has to."""
    rows = x.reshape(-1, x.shape[-1]).astype(np.float32)
    product = np.empty((len(rows), len(weight)), np.float32)
    for block in _blocks(weight):
        np.matmul(rows, weight[block].astype(np.float32).T, out=product[:, block])
    product *= weight_scale
    product *= x_scale.reshape(-1, 1)
    return product.reshape(*x.shape[:-1], len(weight))


class ScaledProduct(Quantized, abstract=True):
    """A product of `x` [..., k] with int8 weights [n, k]. It applies both sides' scales as a tile leaves the cube."""

    domain = None
    op_class = OpClass.MATMUL
    layouts = staticmethod(plain)

    dtype: DType

    def _product(self, x: TensorType, weight: TensorType, x_scale: TensorType, weight_scale: TensorType) -> TensorType:
        if x.shape[-1:] != weight.shape[-1:]:
            raise ShapeError(f"needs rows of one depth, got {x} and {weight}")
        if (x_scale.shape, weight_scale.shape) != (x.shape[:-1], weight.shape[:-1]):
            raise ShapeError(f"needs a scale for each row of {x} and {weight}, got {x_scale} and {weight_scale}")
        return TensorType(self.dtype, (*x.shape[:-1], weight.shape[-2]))


class QuantMatMul(ScaledProduct):
    """`alpha * x @ weight.T + beta * bias`."""

    type_name = "QuantBatchMatmul"

    alpha: float = 1.0
    beta: float = 1.0

    def infer(
        self,
        x: TensorType,
        weight: TensorType,
        x_scale: TensorType,
        weight_scale: TensorType,
        bias: TensorType | None = None,
    ) -> TensorType:
        product = self._product(x, weight, x_scale, weight_scale)
        if bias:
            require_broadcasts_to(bias, product.shape, "the bias")
        return product

    def compute(self, x: Array, weight: Array, x_scale: Array, weight_scale: Array, bias: Array | None = None) -> Any:
        product = _scaled_product(x, weight, x_scale, self.alpha * weight_scale)
        return product if bias is None or not self.beta else product + self.beta * bias

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(MatMul(transB=True).work(inputs, outputs), op_type=self.type_name)


class QuantExpertMatMul(ScaledProduct):
    """`ExpertMatMul` with int8 matrices [experts, n, k]."""

    type_name = "QuantGroupedMatmul"

    def infer(
        self, x: TensorType, matrices: TensorType, x_scale: TensorType, matrix_scales: TensorType, counts: TensorType
    ) -> TensorType:
        return self._product(x, matrices, x_scale, matrix_scales)

    def compute(self, x: Array, matrices: Array, x_scale: Array, matrix_scales: Array, counts: Array) -> Array:
        product = np.zeros((len(x), matrices.shape[1]), np.float32)
        for expert, rows in groups_of(counts):
            product[rows] = _scaled_product(x[rows], matrices[expert], x_scale[rows], matrix_scales[expert])
        return product

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(super().work(inputs, outputs), sized_by=4)
