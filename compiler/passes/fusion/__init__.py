"""Passes that make fewer kernels of the same arithmetic."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from npulab.compiler.graph import Graph
from npulab.compiler.passes.fusion.attention import fuse_attention
from npulab.compiler.passes.fusion.batch_norm import fold_batch_norm
from npulab.compiler.passes.fusion.elementwise import fuse_chains, fuse_conv_epilogues, fuse_matmul_epilogues
from npulab.compiler.passes.fusion.gelu import fuse_gelu
from npulab.compiler.passes.fusion.normalization import fuse_layer_norm, fuse_rms_norm
from npulab.compiler.passes.fusion.rotary import fuse_rotary
from npulab.compiler.passes.fusion.subexpressions import merge_subexpressions
from npulab.compiler.passes.fusion.views import (
    absorb_operand_transposes,
    absorb_result_transpose,
    merge_views,
    unfold_rows,
)
from npulab.compiler.passes.precision.keeping import DtypePolicy
from npulab.compiler.passes.rewrite import Rule, Uses, fuse

Fusion: TypeAlias = Callable[[Graph, DtypePolicy], tuple[Graph, int]]
"""Gives the new graph, and how many places it changed."""


def _applying(*rules: Rule) -> Fusion:
    return lambda graph, _: fuse(Uses(graph), *rules)


FUSIONS: Mapping[str, Fusion] = {
    "subexpressions": merge_subexpressions,
    "views": _applying(merge_views, unfold_rows),
    "layer-norm": _applying(fuse_layer_norm),
    "rms-norm": _applying(fuse_rms_norm),
    "gelu": _applying(fuse_gelu),
    "rotary": _applying(fuse_rotary),
    "attention": fuse_attention,
    "matmul-transposes": _applying(absorb_result_transpose, absorb_operand_transposes),
    "conv-batch-norm": _applying(fold_batch_norm),
    "conv-epilogue": fuse_conv_epilogues,
    "matmul-epilogue": fuse_matmul_epilogues,
    "elementwise": fuse_chains,
}
"""By name, in the order in which they run: whole patterns come before the passes that would take a part of them."""
