"""In each way that an op's sharding rule offers, the ranks' parts make up what its kernel gives on whole operands."""

from itertools import product

import numpy as np
import pytest

from npulab.compiler.graph import Graph, Node, Weight
from npulab.compiler.graph.placements import PARTIAL, WHOLE, Shard, local_shape
from npulab.compiler.graph.registry import OPS, is_built_in
from npulab.compiler.graph.sharding import LocalPart
from npulab.compiler.ops.attention import Attention
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.ring_attention import MergeAttention, RingAttention, RingAttentionGrad
from npulab.compiler.ops.storage import Constant, constant
from npulab.compiler.training.autodiff import backpropagate
from tests.compiler.ops.test_gradients import CASES, graph_of, normal

WIDE, FLAT, TARGET = normal(2, 4, 12), normal(2, 4, 16), np.array([[0, 9, -100, 4], [8, 2, 0, 7]])
HEADS, KEYS, STATISTICS = normal(2, 4, 2, 3), normal(2, 2, 2, 3), 1 + abs(normal(2, 4, 2, 2))
HOP = Attention(is_causal=True), 2, 1
MORE = [
    ("Slice(a, starts=(4,), ends=(8,), axes=(-1,))", WIDE),
    ("Split(a, axis=2, split=(2,4,6))", WIDE),
    ("Concat(a, b, axis=2)", WIDE, FLAT),
    ("SoftmaxCrossEntropy(a, b, classes=10)", WIDE, TARGET),
    ("Embedding(a, b, padding=2, vocabulary=5)", normal(6, 4), np.array([[2, 0, 4, 4], [3, 2, 1, 0]])),
    ("RotaryEmbedding(a, b, c, num_heads=4)", FLAT, normal(1, 4, 2), normal(1, 4, 2, seed=1)),
    ("RotaryEmbedding(a, b, c, d, num_heads=2)", FLAT, normal(9, 4), normal(9, 4, seed=1), abs(TARGET) % 9),
    ("Attention(a, b, c, d)", normal(2, 4, 2, 3), normal(2, 1, 3, 3), normal(2, 1, 3, 2), normal(4, 1, 3)),
    ("AssignCache(a, b, c, d, e)", *[normal(2, 3, 2, 2)] * 2, *[normal(2, 1, 2, 2)] * 2, np.array([[2], [0]])),
    ("OwnShard(a, b, ranks=2, axis=2, blocks=2)", FLAT, np.array(1)),
    ("ShardAsPartial(a, b, ranks=2, axis=2, blocks=4)", FLAT, np.array(1)),
    ("WholeAsPartial(a, b)", FLAT, np.array(0)),
    ("DropoutDoMask(a, b, ratio=0.5)", FLAT, FLAT > 0),
    (RingAttention(*HOP), HEADS, KEYS, KEYS, np.array(1), normal(4, 2, 4)),
    (RingAttentionGrad(*HOP), HEADS, -HEADS, STATISTICS, HEADS, KEYS, KEYS, np.array(1)),
    (MergeAttention(Attention()), HEADS, STATISTICS, -HEADS, STATISTICS + 1),
]
WITHOUT_GRADIENT = ("AssignCache", "OwnShard", "ShardAsPartial", "WholeAsPartial", "DropoutDoMask")


def nodes_of(case):
    """The case's node and those of its gradient, and the arrays of its inputs."""
    if not isinstance(case[0], str):  # an op that holds another cannot be written as text
        return [case[0].node(*(constant(array, None) for array in case[1:]))], {}
    graph = graph_of(case[0], inputs := dict(zip("abcde", case[1:], strict=False)))
    seeds = {value: Constant(Weight.of(normal(*value.shape)))() for value in graph.outputs.values()}
    sources = {value for value in graph.inputs if value.dtype.kind == "f" and not case[0].startswith(WITHOUT_GRADIENT)}
    gradients = backpropagate(graph.nodes, seeds, sources).gradients.values()
    joint = Graph(graph.inputs, graph.outputs, tuple(grad.node for grad in gradients))
    return joint.nodes, {value: inputs[value.name] for value in graph.inputs}


def array_of(value, known):
    if value not in known:
        node, types = value.node, [each.type for each in value.node.outputs]
        context = {"rng": np.random.default_rng(0)} if isinstance(node.op, Random) else {}
        operands = [array_of(each, known) for each in node.inputs]
        results = [value.weight.load()] if isinstance(node.op, Constant) else None
        results = results or node.op.evaluate("", node.absent, types, operands, **context)
        known.update(zip(node.outputs, results, strict=True))
    return known[value]


def dealt(whole, placement, ranks):
    if placement is WHOLE:
        return [whole] * ranks
    if placement is PARTIAL:
        noise = [normal(*whole.shape, seed=rank).astype(whole.dtype) for rank in range(1, ranks)]
        return [whole - sum(noise), *noise]
    runs = np.split(whole, placement.blocks * ranks, placement.dim)
    return [np.concatenate(runs[rank::ranks], placement.dim) for rank in range(ranks)]


def ways_of(node):
    rule, operands = node.op.sharding(node), (*node.inputs, *node.outputs)
    found = {(way, 2) for way in rule.on_partial_sums(node)}
    for (at, value), blocks, ranks in product(enumerate(operands), (1, 2, 3), (2, 3)):
        shards = (Shard(dim, blocks) for dim in range(value.type.rank))
        found |= {(rule.cut(node, at, shard, ranks), ranks) for shard in shards if shard.fits(value.shape, ranks)}
    return [(way, ranks) for way, ranks in found if way]


def results_on_ranks(node, way, ranks, known):
    inputs = [dealt(array_of(value, known), how, ranks) for value, how in zip(node.inputs, way.inputs, strict=True)]
    shapes = [local_shape(value.shape, how, ranks) for value, how in zip(node.outputs, way.outputs, strict=True)]
    types, sent = [value.type.with_shape(shape) for value, shape in zip(node.outputs, shapes, strict=True)], {}

    def on(rank):
        def gathered(own):
            sent[rank] = array_of(own, {})
            return constant(np.concatenate([sent.get(peer, sent[rank]) for peer in range(ranks)]), own.dtype)

        own = tuple(constant(each[rank], None) for each in inputs)
        part = LocalPart(node, way.label, ranks, own, shapes[0], lambda: constant(rank, np.int64), gathered)
        made = node.op.local(part) if way.label else node.op
        made = made if isinstance(made, Node) else Node(made, own, types, node.absent)
        return [array_of(value, {}) for value in made.outputs]

    results = list(map(on, range(ranks)))
    return list(map(on, range(ranks))) if sent else results  # again, once every rank has sent


def is_drawn(node):
    return isinstance(node.op, Random) or getattr(getattr(node.op, "forward", node.op), "dropout", 0)


@pytest.mark.parametrize("case", CASES + MORE, ids=lambda case: getattr(case[0], "type_name", case[0]).replace(" ", ""))
def test_the_parts_of_a_node_and_of_its_gradient_make_up_the_whole(case):
    nodes, known = nodes_of(case)
    ways = [(each, *way) for each in nodes if not is_drawn(each) for way in ways_of(each)]
    for node, way, ranks in ways:
        by_output = zip(*results_on_ranks(node, way, ranks, known), strict=True)
        for value, placement, parts in zip(node.outputs, way.outputs, by_output, strict=False):
            whole = array_of(value, known)
            expected = [whole] if placement is PARTIAL else dealt(whole, placement, ranks)
            found = [sum(parts)] if placement is PARTIAL else parts
            np.testing.assert_allclose(found, expected, atol=1e-9, err_msg=f"{node} {way}")


def test_every_rule_has_a_case():
    def owner(kind):
        return next(base for base in kind.__mro__ if "sharding" in vars(base))

    tested = {owner(type(node.op)) for case in CASES + MORE for node in nodes_of(case)[0] if ways_of(node)}
    kinds = (kind for kind in OPS.values() if is_built_in(kind) and not issubclass(kind, Communication | Random))
    assert {owner(kind).__name__ for kind in kinds if owner(kind) not in tested} == {"Assignment"}
