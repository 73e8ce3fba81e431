"""Writes a small transformer language model as ONNX, with random weights.

python examples/transformer.py transformer.onnx
npulab train transformer.onnx --ranks 8 --loss cross-entropy --optimizer adamw --bucket-mb 4 --steps 3 --out run
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 256, 64, 256, 4, 4
BATCH = 8
"""Sequences on each rank."""

nodes, weights = [], []
rng = np.random.default_rng(0)


def node(op, name, *inputs, **attributes):
    nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
    return name


def constant(name, values, dtype=np.float32):
    """Unlike a weight, it is never trained."""
    return node("Constant", name, value=numpy_helper.from_array(np.asarray(values, dtype)))


def weight(name, values):
    weights.append(numpy_helper.from_array(values.astype(np.float32), name))
    return name


def random_weight(name, *shape):
    return weight(name, rng.normal(0, 0.02, shape))


def linear(name, x, inputs, outputs):
    product = node("MatMul", f"{name}.product", x, random_weight(f"{name}.weight", inputs, outputs))
    return node("Add", name, product, weight(f"{name}.bias", np.zeros(outputs)))


def norm(name, x):
    scale, bias = weight(f"{name}.weight", np.ones(WIDTH)), weight(f"{name}.bias", np.zeros(WIDTH))
    return node("LayerNormalization", name, x, scale, bias)


def attention(name, x):
    def heads(part, perm):
        split = node("Reshape", f"{name}.{part}.split", linear(f"{name}.{part}", x, WIDTH, WIDTH), "split shape")
        return node("Transpose", f"{name}.{part}.heads", split, perm=perm)

    scores = node("MatMul", f"{name}.scores", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    masked = node("Add", f"{name}.masked", node("Mul", f"{name}.scaled", scores, "scale"), "causal mask")
    mixed = node("MatMul", f"{name}.mixed", node("Softmax", f"{name}.odds", masked), heads("value", [0, 2, 1, 3]))
    by_token = node("Transpose", f"{name}.by_token", mixed, perm=[0, 2, 1, 3])
    return linear(f"{name}.out", node("Reshape", f"{name}.joined", by_token, "joined shape"), WIDTH, WIDTH)


def block(name, x):
    x = node("Add", f"{name}.attended", x, attention(f"{name}.attention", norm(f"{name}.norm1", x)))
    hidden = node("Relu", f"{name}.hidden", linear(f"{name}.up", norm(f"{name}.norm2", x), WIDTH, 4 * WIDTH))
    return node("Add", name, x, linear(f"{name}.down", hidden, 4 * WIDTH, WIDTH))


def transformer():
    constant("split shape", [BATCH, LENGTH, HEADS, -1], np.int64)
    constant("joined shape", [BATCH, LENGTH, WIDTH], np.int64)
    constant("scale", (WIDTH / HEADS) ** -0.5)
    constant("causal mask", np.triu(np.full((LENGTH, LENGTH), -np.inf), 1))
    embedded = node("Gather", "embedded", random_weight("embedding", VOCABULARY, WIDTH), "tokens")
    x = node("Add", "placed", embedded, random_weight("positions", LENGTH, WIDTH))
    for layer in range(LAYERS):
        x = block(f"layer{layer}", x)
    linear("logits", norm("norm", x), WIDTH, VOCABULARY)
    tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, [BATCH, LENGTH])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [BATCH, LENGTH, VOCABULARY])
    graph = helper.make_graph(nodes, "transformer", [tokens], [logits], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: python {sys.argv[0]} MODEL.onnx")
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(transformer(), path)
