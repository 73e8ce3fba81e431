"""Passes that make fewer kernels of the same arithmetic."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from npulab.compiler.graph import Graph
from npulab.compiler.passes.fusion.attention import fuse_attention
from npulab.compiler.passes.fusion.batch_norm import fold_batch_norm
from npulab.compiler.passes.fusion.cross_entropy import fuse_cross_entropy
from npulab.compiler.passes.fusion.elementwise import fuse_chains, fuse_conv_epilogues, fuse_matmul_epilogues
from npulab.compiler.passes.fusion.gated import fuse_gated_unit
from npulab.compiler.passes.fusion.gelu import fuse_gelu
from npulab.compiler.passes.fusion.normalization import fuse_layer_norm, fuse_rms_norm
from npulab.compiler.passes.fusion.odd_attention import fuse_odd_attention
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
Pattern: TypeAlias = Callable[[Graph], tuple[Graph, int]]
"""A fusion that needs no policy: a kernel is kept wide if any of its parts is."""


def _applying(*rules: Rule) -> Pattern:
    return lambda graph: fuse(Uses(graph), *rules)


def _in_turn(*patterns: Pattern) -> Fusion:
    def fuse_each(graph: Graph, _: DtypePolicy) -> tuple[Graph, int]:
        total = 0
        for pattern in patterns:
            graph, count = pattern(graph)
            total += count
        return graph, total

    return fuse_each


DIFFERENTIABLE: Mapping[str, Pattern] = {
    "layer-norm": _applying(fuse_layer_norm),
    "rms-norm": _applying(fuse_rms_norm),
    "gelu": _applying(fuse_gelu),
    "gated-unit": _applying(fuse_gated_unit),
    "rotary": fuse_rotary,
    "attention": fuse_attention,
    "cross-entropy": _applying(partial(fuse_cross_entropy, widens=True), fuse_cross_entropy),
}
"""The fusions whose kernels have a gradient. Training runs them before it derives the backward pass."""
FUSIONS: Mapping[str, Fusion] = {
    "subexpressions": merge_subexpressions,
    "views": _in_turn(_applying(merge_views, unfold_rows)),
    **{name: _in_turn(pattern) for name, pattern in DIFFERENTIABLE.items()},
    "attention": _in_turn(fuse_attention, fuse_odd_attention),
    "matmul-transposes": _in_turn(_applying(absorb_result_transpose, absorb_operand_transposes)),
    "conv-batch-norm": _in_turn(_applying(fold_batch_norm)),
    "conv-epilogue": fuse_conv_epilogues,
    "matmul-epilogue": fuse_matmul_epilogues,
    "elementwise": fuse_chains,
}
"""By name, in the order in which they run: whole patterns come before the passes that would take a part of them."""
