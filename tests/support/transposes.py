"""What a TensorFlow graph's layout costs, before any pass can hide a Transpose in another kernel."""

from npulab.api.options import Request
from npulab.api.sources import open_model, static_graph
from npulab.compiler.ops.movement import Transpose


def transposed_activations(path, inputs):
    """The names of the tensors whose elements are reordered."""
    graph = static_graph(open_model(path), Request(shapes={name: x.shape for name, x in inputs.items()}), "the test")

    def moves(node):
        long_axes = [axis for axis in node.op.perm if node.inputs[0].shape[axis] > 1]
        return not node.output.weight and long_axes != sorted(long_axes)

    return {node.inputs[0].name for node in graph.nodes if isinstance(node.op, Transpose) and moves(node)}
