"""Random convolutional networks with awkward shapes, and ways to look at a compiled model's layouts."""

import numpy as np
from hypothesis import strategies as st

from npulab.simulator.program.tasks import Kernel
from tests.support.onnx_models import floats, onnx_model

CHANNELS = (1, 3, 16, 20, 32)


def network(body, inputs, outputs="y", **weights):
    """A float32 ONNX model. `inputs` gives shapes by name, and a weight that is a tuple is made up in that shape."""
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    arrays = {
        name: made_up(weight, seed) if isinstance(weight, tuple) else weight
        for seed, (name, weight) in enumerate(weights.items())
    }
    model = onnx_model(f"net ({declared}) => ({outputs}) {{ {body.replace(';', ' ')} }}", **arrays)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def made_up(shape, seed):
    return floats(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def inputs_of(model):
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    return {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def kernels(model):
    return [task for task in model.tasks() if isinstance(task, Kernel)]


def layouts_of(task):
    return " ".join([*(read.type.layout for read in task.reads), "->", *(write.type.layout for write in task.writes)])


class _Builder:
    """Every image is [2, C, 4, 4], so that any two can be joined."""

    def __init__(self, draw):
        self.draw, self.lines, self.weights = draw, [], {}
        self.channels = {"x": self.pick(*CHANNELS)}

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def conv(self, a, c):
        groups = self.pick(*(groups for groups in (1, 2, 4, c) if c % groups == 0))
        filters = self.pick(*CHANNELS) if groups == 1 else groups * self.pick(1, 2)
        side = self.pick(1, 3)
        w, bias = self.weight((filters, c // groups, side, side)), self.weight((filters,))
        return f"@ = Conv<group={groups}, pads={[side // 2] * 4}>({a}, {w}, {bias})", filters

    def deconv(self, a, c):
        groups = self.pick(1, c)
        each = self.pick(1, 2)
        return f"@ = ConvTranspose<group={groups}, pads=[1,1,1,1]>({a}, {self.weight((c, each, 3, 3))})", each * groups

    def unary(self, a, c):
        """Sigmoid and Cos would make padding non-zero, and Softmax would then read it."""
        return f"@ = {self.pick('Relu', 'Sigmoid', 'Cos', 'Softmax<axis=1>', 'LRN<size=3>')}({a})", c

    def pool(self, a, c):
        return f"@ = {self.pick('MaxPool', 'AveragePool')}<kernel_shape=[3,3], pads=[1,1,1,1]>({a})", c

    def join(self, a, c):
        b = self.pick(*(name for name, channels in self.channels.items() if channels in (1, c)))
        return f"@ = {self.pick('Add', 'Mul', 'Sub')}({a}, {b})", c

    def broadcast(self, a, c):
        shape = self.pick((1,), (4,), (c, 1, 1), (1, c, 1, 1), (2, 1, 4, 4), (c, 4, 4), (2, c, 1, 4))
        return f"@ = {self.pick('Add', 'Mul')}({self.weight(shape)}, {a})", c

    def gate(self, a, c):
        axes = self.weight(np.int64(self.pick([1], [2, 3], [0, 2], [-3, -1])))
        return f"@_r = {self.pick('ReduceMean', 'ReduceMax')}({a}, {axes}) @ = Mul({a}, @_r)", c

    def concat(self, a, c):
        b = self.pick(*self.channels)
        return f"@ = Concat<axis=1>({a}, {b})", c + self.channels[b]

    def slice(self, a, c):
        start = self.pick(*(start for start in (0, 1, 16) if start < c))
        end = self.pick(start + 1, c)
        return f"@ = Slice({a}, {', '.join(self.weight(np.int64([n])) for n in (start, end, 1))})", end - start

    def channels_last(self, a, c):
        return f"@_t = Transpose<perm=[0,2,3,1]>({a}) @_u = Tanh(@_t) @ = Transpose<perm=[0,3,1,2]>(@_u)", c

    def matmul(self, a, c):
        return f"@ = MatMul({a}, {self.weight((4, 4))})", c


_STEPS = "conv conv conv deconv unary unary pool join join broadcast gate concat slice channels_last matmul"


@st.composite
def cnns(draw, most=10, first=None):
    """With a `first` step, everything else follows from that."""
    builder = _Builder(draw)
    for index in range(draw(st.integers(2, most))):
        a = builder.pick(*(name for name in reversed(builder.channels) if not (first and index and name == "x")))
        step = first if first and not index else builder.pick(*_STEPS.split())
        line, channels = getattr(builder, step)(a, builder.channels[a])
        builder.lines.append(line.replace("@", f"v{index}"))
        builder.channels[f"v{index}"] = channels
    x, *made = builder.channels
    outputs = ", ".join(dict.fromkeys([made[-1], builder.pick(*made), builder.pick(*made)]))
    return network("\n".join(builder.lines), {x: (2, builder.channels[x], 4, 4)}, outputs, **builder.weights)
