"""Finds each tensor-parallel collective that has products beside it, which can work on a part of its rows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.graph.layouts import Choice
from npulab.compiler.graph.registry import is_built_in
from npulab.compiler.ops.collectives import AllGather, AllReduce, Collective, ReduceScatter, is_bucket
from npulab.compiler.ops.fused import FusedMatMul
from npulab.compiler.ops.matmul import Gemm, MatMul
from npulab.compiler.ops.views import View
from npulab.compiler.passes.precision.ports import ops_in, viewed_tensors
from npulab.compiler.passes.rewrite import Uses, is_pure
from npulab.simulator.program.tensors import Layout
from npulab.simulator.program.work import OpClass

TENSOR_PARALLEL = "tp"


@dataclass(frozen=True, eq=False)
class FusedPair:
    """An all-gather with the products that read it, or a sum over ranks with the product that makes its terms."""

    collective: Node
    products: Sequence[Node]
    beside: Sequence[Node]
    """Other products that can run during the collective as it is, such as a weight's gradient."""
    joined: Sequence[Value]
    """The results whose tiles a copy would have to join, since some reader cannot take them as they lie."""

    @property
    def op(self) -> Collective:
        assert isinstance(self.collective.op, Collective)
        return self.collective.op

    @property
    def gathers(self) -> bool:
        return isinstance(self.op, AllGather)

    @property
    def shard_blocks(self) -> int:
        """In how many blocks the rows of the collective's smaller tensor are tiled."""
        return max(self.op.flat_blocks(self.collective))

    @property
    def blocks(self) -> int:
        """The same for the products' rows, so that a tile has equally many from each rank."""
        return 1 if isinstance(self.op, AllReduce) else self.shard_blocks * len(self.op.groups[0])

    @property
    def rows(self) -> int:
        return math.prod(self.products[0].output.shape[:-1])


def row_inputs(product: Node) -> tuple[int, ...]:
    """The positions of the inputs that have a row for each of the product's: its first factor, and any residual."""
    rows = product.output.shape[:-1]
    return tuple(at for at, value in enumerate(product.inputs) if at != 1 and value.shape[:-1] == rows)


def find_pairs(graph: Graph) -> Iterator[FusedPair]:
    """No product is in two of them."""
    tensors, taken = _Tensors(graph), set[Node]()
    for node in filter(tensors.is_free, filter(_is_tensor_parallel, graph.nodes)):
        products = tensors.reading(node) if isinstance(node.op, AllGather) else tensors.feeding(node)
        if products and taken.isdisjoint(products):
            taken.update(products)
            gathers = isinstance(node.op, AllGather)
            results = [node.output, *(product.output for product in products if gathers)]
            joined = [value for value in results if not tensors.may_stay_tiled(value)]
            yield FusedPair(node, products, () if gathers else tensors.beside(products[0]), joined)


def _is_tensor_parallel(node: Node) -> bool:
    op = node.op
    return (
        isinstance(op, AllGather | AllReduce | ReduceScatter) and op.mesh_axis == TENSOR_PARALLEL and not is_bucket(op)
    )


class _Tensors:
    """Who reads each tensor, through whichever views."""

    def __init__(self, graph: Graph) -> None:
        self._uses, self._of = Uses(graph), viewed_tensors(graph)
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs if not (isinstance(node.op, View) and self.is_free(node)) else ():
                self._readers[self._of[value]].append(node)

    def is_free(self, node: Node) -> bool:
        return len(node.outputs) == 1 and not node.after and not self._uses.is_wanted(node)

    def reading(self, gather: Node) -> list[Node]:
        readers = self._readers[gather.output]
        products = [node for node in readers if self._is_by_row(node, gather) and readers.count(node) == 1]
        products = [node for node in products if self._of[node.inputs[0]] is gather.output]
        return [node for node in products if node.inputs[0].shape[-1] == products[0].inputs[0].shape[-1]]

    def feeding(self, total: Node) -> list[Node]:
        terms = self._of[total.inputs[0]]
        return [terms.node] if self._readers[terms] == [total] and self._is_by_row(terms.node, total) else []

    def beside(self, product: Node) -> list[Node]:
        """The products that share a factor with this one, or with one whose result it adds."""
        added = (self._of[value].node for value in product.inputs[2:])
        own = [node for node in (product, *added) if node.op.op_class is OpClass.MATMUL]
        readers = dict.fromkeys(reader for node in own for reader in self._readers[self._of[node.inputs[0]]])
        others = (node for node in readers if node.op.op_class is OpClass.MATMUL and node not in own)
        return [node for node in others if node.stretch == product.stretch]

    def may_stay_tiled(self, value: Value) -> bool:
        return all(map(_can_read_tiles, self._readers[value]))

    def _is_by_row(self, node: Node, collective: Node) -> bool:
        """Whether it is a product of the same turn, each of whose rows follows from those rows of its inputs."""
        main = ops_in(node)[0]
        if (
            type(node.op) not in (MatMul, Gemm, FusedMatMul)
            or node.absent
            or not isinstance(main, MatMul)
            or main.transA
        ):
            return False
        a, b, cut = *node.inputs[:2], row_inputs(node)
        by_column = (math.prod(value.shape[:-1]) == 1 for at, value in enumerate(node.inputs) if at not in (1, *cut))
        is_plain = a.type.rank >= b.type.rank == 2 and a is not b and all(by_column)
        return is_plain and self.is_free(node) and node.stretch == collective.stretch


def _can_read_tiles(node: Node) -> bool:
    if not is_pure(node) or isinstance(node.op, View) or not is_built_in(type(node.op)):
        return False
    layouts = node.op.layouts(*([value.type for value in side] for side in (node.inputs, node.outputs)))
    return not isinstance(node.op, Collective) and all(
        isinstance(each, Choice) or each == Layout.ND for each in layouts
    )
