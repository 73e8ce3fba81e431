"""BERT and vision transformers."""

from onnx import TensorProto

from benchmarks.networks.convolutional import CLASSES

HEAD_DEPTH = 64
LAYERS = 12


def attention(net, x, mask=None):
    def heads(perm):
        return net.op("Transpose", net.reshape(net.linear(x, x.width), 0, 0, -1, HEAD_DEPTH), perm=perm)

    scores = net.op("Mul", net.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), net.scalar(HEAD_DEPTH**-0.5))
    odds = net.op("Softmax", net.op("Add", scores, mask) if mask else scores)
    mixed = net.op("Transpose", net.op("MatMul", odds, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net.linear(net.reshape(mixed, 0, 0, x.width), x.width)


def feed_forward(net, x):
    return net.linear(net.op("Gelu", net.linear(x, 4 * x.width)), x.width)


def bert_base(net, shape):
    """With the head that scores the start and the end of an answer."""
    ids, segments, mask = (net.input(name, shape, TensorProto.INT64) for name in ("ids", "segments", "mask"))
    words, kinds = net.op("Gather", net.weight(30522, 768), ids), net.op("Gather", net.weight(2, 768), segments)
    x = net.layer_norm(net.op("Add", net.op("Add", words, kinds), net.weight(shape[1], 768)))
    mask = net.op("Cast", net.reshape(mask, 0, 1, 1, -1), to=TensorProto.FLOAT)
    mask = net.op("Mul", net.op("Sub", net.scalar(1), mask, width=1), net.scalar(-10000))
    for _ in range(LAYERS):
        x = net.layer_norm(net.op("Add", attention(net, x, mask), x))
        x = net.layer_norm(net.op("Add", feed_forward(net, x), x))
    return net.linear(x, 2)


def vit(net, shape, width, patch):
    patches = net.conv(net.input("image", shape), width, patch, patch, pad=0, relu=False)
    tokens = net.op("Transpose", net.reshape(patches, 0, width, -1), perm=[0, 2, 1])
    first = net.op("Expand", net.weight(1, 1, width), net.constant([shape[0], 1, width]))
    x = net.op("Add", net.op("Concat", first, tokens, axis=1), net.weight((shape[2] // patch) ** 2 + 1, width))
    for _ in range(LAYERS):
        x = net.op("Add", x, attention(net, net.layer_norm(x)))
        x = net.op("Add", x, feed_forward(net, net.layer_norm(x)))
    return net.dense(net.op("Flatten", net.slice(net.layer_norm(x), 1, 0, 1)), CLASSES)
