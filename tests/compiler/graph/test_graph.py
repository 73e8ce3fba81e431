"""What a graph holds, and in what order, however deep it is."""

import sys

import onnx
import pytest

import npulab
from npulab.compiler.frontend.onnx import OnnxSelection, OnnxSource
from npulab.compiler.graph.names import unique_names
from npulab.compiler.graph.order import a_cycle, topological_order
from npulab.compiler.passes.simplify import simplify
from tests.support.onnx_models import onnx_model

DEPTH = 3 * sys.getrecursionlimit()


def chain(start):
    """`start` plus one, `DEPTH` times over, with the nodes listed last to first."""
    model = onnx_model(f"g(int64 x) => (int64 v{DEPTH}) {{ v0 = Identity({start}) }}", one=1)
    model.graph.node.extend(onnx.helper.make_node("Add", [f"v{i - 1}", "one"], [f"v{i}"]) for i in range(DEPTH, 0, -1))
    return OnnxSelection(OnnxSource(model)).graph({})


def test_a_graph_holds_its_inputs_and_what_its_outputs_and_effects_need():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2])
        unread = Input(type=f32[2])
        dead = Exp(x)
        first = Abs(x)
        sent = Neg(x)
        Send(sent, source=0, target=1)
        y = Relu(x, after=[first])
        return y
    """)
    assert [node.name for node in graph.nodes] == ["x", "unread", "first", "sent", "Send", "y"]


def test_a_reader_is_listed_once_for_each_input_that_it_fills():
    graph = npulab.parse_graph("x = Input(type=f32[2])\ny = Mul(x, x)\nreturn y")
    readers = {value.name: [node.name for node in nodes] for value, nodes in graph.readers.items()}
    assert readers == {"x": ["y", "y"], "y": []}


def test_a_deep_graph_is_imported_rewritten_printed_and_parsed_without_recursion():
    read_back = npulab.parse_graph(str(simplify(chain("x"))))
    assert [node.op.type_name for node in read_back.nodes] == ["Constant", "Input", *["Add"] * DEPTH]


def test_a_deep_expression_of_weights_is_evaluated_without_recursion():
    (result,) = simplify(chain("one")).outputs.values()
    assert result.weight.has_values
    assert result.weight.load() == DEPTH + 1


@pytest.mark.parametrize(
    ("predecessors", "order"),
    [
        ([[], [], []], [0, 1, 2]),
        ([[2], [], [1]], [1, 2, 0]),
        ([[], [2], [1], [2]], [0]),
    ],
    ids=["by number", "by edges", "without a cycle and what follows it"],
)
def test_items_are_ordered(predecessors, order):
    assert topological_order(predecessors) == order


def test_a_cycle_is_given_without_the_items_that_only_wait_for_it():
    assert a_cycle([[1], [3], [1], [2, 4], []], ordered=[4]) == [2, 3, 1]


def test_a_repeated_name_gets_a_number_that_no_other_name_has():
    assert unique_names(["a", "a", "a_1", "a", "b"]) == ["a", "a_2", "a_1", "a_3", "b"]
