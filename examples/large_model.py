"""Times a training step of a 7B-parameter transformer that has no weights, split by tensor and by data.

python examples/large_model.py 1024 run

Each server's ranks share one copy of the model. Its attention heads and hidden units are dealt out among them, and an
AllReduce adds up their terms. Change the constants to try another model, and `train`'s options to try another schedule.
"""

import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import npulab

VOCABULARY, WIDTH, HIDDEN, HEADS, LAYERS = 32_000, 4096, 11_008, 32, 32
LENGTH, BATCH = 2048, 1
"""Tokens in a sequence, and sequences for each copy of the model."""
SPLIT = 8
"""The ranks that share one copy."""


class Network:
    def __init__(self, copies):
        self.nodes, self.copies = [], copies

    def node(self, op, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def sizes(self, name, *sizes):
        return self.node("Constant", name, value=numpy_helper.from_array(np.int64(sizes)))

    def weight(self, name, *shape):
        """A fill stands for a parameter, and takes no memory of this computer's."""
        return self.node("ConstantOfShape", name, self.sizes(f"{name}.shape", *shape))

    def linear(self, name, x, inputs, outputs):
        return self.node("MatMul", name, x, self.weight(f"{name}.weight", inputs, outputs))

    def norm(self, name, x):
        return self.node("RMSNormalization", name, x, self.weight(f"{name}.scale", WIDTH))

    def summed(self, name, x, term):
        total = self.node(
            "AllReduce", f"{name}.sum", term, domain="npulab", groups=numpy_helper.from_array(self.copies)
        )
        return self.node("Add", name, x, total)

    def attention(self, name, x):
        own, heads, normed = WIDTH // SPLIT, HEADS // SPLIT, self.norm(f"{name}.norm", x)
        parts = [self.linear(f"{name}.{part}", normed, WIDTH, own) for part in ("query", "key", "value")]
        mixed = self.node("Attention", f"{name}.mixed", *parts, is_causal=1, q_num_heads=heads, kv_num_heads=heads)
        return self.summed(name, x, self.linear(f"{name}.out", mixed, own, WIDTH))

    def feed_forward(self, name, x):
        own, normed = HIDDEN // SPLIT, self.norm(f"{name}.norm", x)
        gate, up = (self.linear(f"{name}.{part}", normed, WIDTH, own) for part in ("gate", "up"))
        hidden = self.node("Mul", f"{name}.hidden", self.node("Swish", f"{name}.opened", gate), up)
        return self.summed(name, x, self.linear(f"{name}.down", hidden, own, WIDTH))

    def model(self):
        x = self.node("Gather", "embedded", self.weight("embedding.table", VOCABULARY, WIDTH), "tokens")
        for layer in range(LAYERS):
            x = self.feed_forward(f"layer{layer}.mlp", self.attention(f"layer{layer}.attention", x))
        self.linear("logits", self.norm("norm", x), WIDTH, VOCABULARY)
        tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, [BATCH, LENGTH])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [BATCH, LENGTH, VOCABULARY])
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("npulab", 1)]
        return helper.make_model(helper.make_graph(self.nodes, "7B", [tokens], [logits]), opset_imports=opsets)


def train(ranks, **options):
    copies = np.arange(ranks).reshape(-1, SPLIT)
    everyone = [list(range(ranks))]
    return npulab.train(
        Network(copies).model(),
        ranks=ranks,
        data_parallel=copies.T.tolist(),
        # Every rank holds these whole, and gets a part of their gradients.
        replicas=dict.fromkeys(["*.scale", "embedding.table", "logits.weight"], everyone),
        **{"loss": "cross-entropy", "optimizer": "adamw", "precision": "bf16", "timing_only": True} | options,
    )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not sys.argv[1].isdecimal() or int(sys.argv[1]) % SPLIT:
        sys.exit(f"usage: python {sys.argv[0]} RANKS [FOLDER], with a multiple of {SPLIT} ranks")
    run = train(int(sys.argv[1]))
    print(f"a step takes {run.summary['step_ns'][0] / 1e6:.1f} ms")
    if sys.argv[2:]:
        run.save(sys.argv[2])
