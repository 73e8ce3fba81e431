"""`--quantize w8a8`: products with constant weights run in int8, with a scale for each token and each channel."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from npulab.compiler.graph import Graph, Node, Op, Value, Weight, origin
from npulab.compiler.graph.nodes import current_origin
from npulab.compiler.ops.experts import ExpertMatMul, MoeGating
from npulab.compiler.ops.fused import FusedMatMul, engine_of
from npulab.compiler.ops.matmul import Gemm, MatMul
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.ranking import ArgExtreme, TopK
from npulab.compiler.ops.reduction import Normalizer
from npulab.compiler.ops.scaled_products import DynamicQuant, QuantExpertMatMul, QuantMatMul
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import View
from npulab.compiler.passes.precision.keeping import DtypePolicy
from npulab.compiler.passes.precision.ports import Float, only_moves
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.tensors import is_float
from npulab.simulator.program.work import Engine, OpClass

LOGITS = "logits"
_WEIGHT = 1
_WEIGHT_RANKS: dict[type[Op], int] = {MatMul: 2, Gemm: 2, ExpertMatMul: 3}


def quantize(graph: Graph, policy: DtypePolicy) -> tuple[Graph, int]:
    """The graph with int8 products, and their number. It needs fused kernels in their final dtypes."""
    chosen = _chosen_products(graph, policy)

    by_row = cache(_quantized_rows)  # once for the products that share an operand

    def in_int8(node: Node, copy: Node) -> Node:
        if node not in chosen:
            return copy
        product, (x, weight) = _product_in(node), copy.inputs[:2]
        assert isinstance(product, MatMul | ExpertMatMul)
        x, x_scale = by_row(x, isinstance(product, MatMul) and product.transA, copy.after)
        weight, weight_scale = by_row(weight, not product.transB, ())
        kernel, factors = _int8_product(product, node.inputs[0].dtype), (x, weight, x_scale, weight_scale)
        if isinstance(node.op, FusedMatMul):
            return _with_epilogue(copy, kernel, (*factors, *copy.inputs[2 : len(node.op.reads[0])]))
        return kernel.node(*factors, *copy.inputs[2:], after=copy.after)

    return (rebuild(graph, in_int8) if chosen else graph), len(chosen)


def _quantized_rows(x: Value, is_transposed: bool, after: tuple[Node, ...]) -> Sequence[Value]:
    """An operand's integers and scales. A weight's are weights, which are worked out only when they are loaded."""
    name, serving = x.name, current_origin().serving
    if is_transposed:
        *batch, rows, columns = range(x.type.rank)
        with origin(serving(name := f"{name}/T", name)):
            x = Transpose((*batch, columns, rows))(x, after=after)
    with origin(serving(f"{name}/i8", f"{name}/i8", f"{name}/scale")):
        return [_folded(value) for value in DynamicQuant().node(x, after=after).outputs]


def _folded(value: Value) -> Value:
    with origin(value.node.origin.serving(value.name, value.name)):
        return Constant(value.weight)() if value.weight else value


def _product_in(node: Node) -> Op:
    return node.op.ops[0] if isinstance(node.op, FusedMatMul) else node.op


def _int8_product(product: MatMul | ExpertMatMul, dtype: Float) -> Op:
    if isinstance(product, ExpertMatMul):
        return QuantExpertMatMul(dtype)
    return QuantMatMul(dtype, product.alpha, product.beta) if isinstance(product, Gemm) else QuantMatMul(dtype)


def _with_epilogue(fused: Node, product: Op, operands: Sequence[Value]) -> Node:
    """A fused kernel with another product. Its epilogue may still read a factor unquantised, as `x + x @ w` does."""
    op = fused.op
    assert isinstance(op, FusedMatMul)
    read = sorted({position for positions in op.reads[1:] for position in positions if position < len(fused.inputs)})
    results = range(len(fused.inputs), len(fused.inputs) + len(op.ops))
    moved = {old: new for new, old in enumerate((*read, *results), len(operands))}
    reads = tuple(range(len(operands))), *(tuple(moved[old] for old in positions) for positions in op.reads[1:])
    extra = (fused.inputs[position] for position in read)
    return FusedMatMul((product, *op.ops[1:]), reads).node(*operands, *extra, after=fused.after)


def _chosen_products(graph: Graph, policy: DtypePolicy) -> set[Node]:
    """The products to quantise. A weight that something else reads too would be stored twice, so it stays."""
    picking = _picking_values(graph)
    products = {
        node
        for node in graph.nodes
        if _is_weighted_product(node) and not (policy.keeps(node) or policy.is_exact(node) or node.output in picking)
    }
    others = (
        value
        for node in graph.nodes
        for position, value in enumerate(node.inputs)
        if not (position == _WEIGHT and node in products)
    )
    needed = _stored_matrices((*others, *graph.outputs.values()))
    return {node for node in products if needed.isdisjoint(_stored_matrices([node.inputs[_WEIGHT]]))}


def _is_weighted_product(node: Node) -> bool:
    if not (rank := _WEIGHT_RANKS.get(type(_product_in(node)))) or engine_of(node) is not Engine.CUBE:
        return False
    weight = node.inputs[_WEIGHT]
    is_matrix = weight.type.rank == rank and bool(weight.type.size)
    return isinstance(weight.op, Constant) and is_matrix and is_float(weight.dtype) and weight.dtype.itemsize > 1


def _stored_matrices(values: Iterable[Value]) -> set[Weight]:
    """The model's own matrices that `values` follow from, as a tied head follows from the embedding's transpose."""
    seen: set[Weight] = set()
    pending = [value.weight for value in values if value.weight]
    while pending:
        if (weight := pending.pop()) not in seen:
            seen.add(weight)
            pending += weight.operands
    return {weight for weight in seen if not weight.operands and weight.type.rank > 1}


def _picking_values(graph: Graph) -> Collection[Value]:
    """The values by which a token, a class or an expert is picked. A small error there changes the choice."""
    picking = {value for name, value in graph.outputs.items() if name == LOGITS}
    for node in reversed(graph.nodes):
        if isinstance(node.op, ArgExtreme | TopK | MoeGating):
            picking.update(node.inputs)
        elif not picking.isdisjoint(node.outputs):
            picking.update(_passed_on(node))
    return picking


def _passed_on(node: Node) -> Sequence[Value]:
    """The inputs whose elements reach a node's result one by one."""
    if isinstance(node.op, FusedMatMul):
        return node.inputs[len(node.op.reads[0]) :]
    is_elementwise = node.op.op_class in (OpClass.ELEMENTWISE, OpClass.CAST)
    return node.inputs if is_elementwise or isinstance(node.op, View | Normalizer) or only_moves(node) else ()
