"""Recurrent layers. Each is one kernel for the whole sequence, in one direction or both."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from npulab.compiler.graph import Op, ShapeError
from npulab.compiler.graph.layouts import Types
from npulab.compiler.ops.activations import (
    Elu,
    HardSigmoid,
    LeakyRelu,
    Relu,
    Sigmoid,
    Softplus,
    Softsign,
    Tanh,
    ThresholdedRelu,
    Unary,
)
from npulab.compiler.ops.patterns import reversed_in_time
from npulab.compiler.ops.shapes import common_dtype, floating
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass, Work

Activation: TypeAlias = Callable[[Array], Any]


class Affine(Unary, abstract=True):
    """An activation that, like ScaledTanh, is no op by itself, and so is not registered as one."""

    alpha: float = 1.0
    beta: float = 0.0

    def compute(self, x: Array) -> Any:
        return self.alpha * x + self.beta


class ScaledTanh(Unary, abstract=True):
    alpha: float = 1.0
    beta: float = 1.0

    def compute(self, x: Array) -> Any:
        return self.alpha * np.tanh(self.beta * x)


_OPTIONAL_ACTIVATIONS = Affine, LeakyRelu, ThresholdedRelu, ScaledTanh, HardSigmoid, Elu, Softsign, Softplus
_ACTIVATIONS: dict[str, type[Unary]] = {
    kind.__name__.lower(): kind for kind in (Relu, Tanh, Sigmoid, *_OPTIONAL_ACTIVATIONS)
}


class RecurrentCell(NamedTuple):
    """The weights and activations that one direction needs at every step."""

    recurrence: Array
    """The recurrence weights, as [hidden, gates × hidden]."""
    bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]


class Recurrent(Op, abstract=True):
    """A recurrent layer of x, the input and recurrence weights, biases, lengths, first states and peepholes.

    The outputs are the hidden state at every step, which is zero after a sample's end, and then the last states.
    """

    op_class = OpClass.RECURRENT
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    usual_activations: ClassVar[tuple[str, ...]]

    hidden_size: int | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Literal[0, 1] = 0
    """1 if the batch comes before time."""
    clip: float | None = None
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()

    def step(self, cell: RecurrentCell, projected: Array, *states: Array) -> tuple[Array, ...]:
        """Return the next states, given the input's share of each gate."""
        raise NotImplementedError

    def infer(
        self, x: TensorType, w: TensorType, r: TensorType, *optional: TensorType | None
    ) -> tuple[TensorType, ...]:
        if x.rank != 3 or r.rank != 3:
            raise ShapeError(f"the input and the recurrence weights need three dimensions, got {x} and {r}")
        steps, batch = x.shape[1::-1] if self.layout else x.shape[:2]
        ways, hidden = len(self._backward), self.hidden_size or r.shape[2]
        width, state = self.gates * hidden, (batch, ways, hidden) if self.layout else (ways, batch, hidden)
        wanted: list[tuple[str, Shape]] = [
            ("input weights", (ways, width, x.shape[2])),
            ("recurrence weights", (ways, width, hidden)),
            ("biases", (ways, 2 * width)),
            ("lengths", (batch,)),
            *[("first states", state)] * self.states,
            ("peepholes", (ways, 3 * hidden)),
        ]
        for given, (role, shape) in zip((w, r, *optional), wanted, strict=False):
            if given and given.shape != shape:
                raise ShapeError(f"the {role} must be {list(shape)}, got {given}")
        list(self._activations())
        history = (batch, steps, ways, hidden) if self.layout else (steps, ways, batch, hidden)
        dtype = common_dtype(floating(x), w, r)
        return TensorType(dtype, history), *[TensorType(dtype, state)] * self.states

    def compute(self, x: Array, w: Array, r: Array, *optional: Array | None) -> tuple[Array, ...]:
        padded: list[Array | None] = [*optional, *[None] * (self.states + 3 - len(optional))]
        biases, lengths, *firsts, peepholes = padded
        x = x.swapaxes(0, self.layout)
        lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
        biases = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if biases is None else biases
        blank = np.zeros((len(w), x.shape[1], r.shape[2]), x.dtype)
        starts = [blank if first is None else first.swapaxes(0, self.layout) for first in firsts]
        functions, count = list(self._activations()), len(self.usual_activations)
        backwards = reversed_in_time(x, lengths)  # which also checks the lengths
        histories, lasts = [], []
        for way, backward in enumerate(self._backward):
            input_bias, bias = np.split(biases[way], 2)
            peephole = None if peepholes is None else peepholes[way]
            cell = RecurrentCell(r[way].T, bias, peephole, functions[way * count :][:count])
            projected = (backwards if backward else x) @ w[way].T + input_bias
            history, last = self._scan(cell, projected, [start[way] for start in starts], lengths)
            histories.append(reversed_in_time(history, lengths) if backward else history)
            lasts.append(last)
        y = np.stack(histories, 1)
        last_states = (np.stack(state, self.layout) for state in zip(*lasts, strict=True))
        return y.transpose(2, 0, 1, 3) if self.layout else y, *last_states

    def work(self, inputs: Types, outputs: Types) -> Work:
        """Count a product for each step and direction, of the input and state side by side with both weights."""
        x, w, r = inputs[:3]
        steps, batch = x.shape[1::-1] if self.layout else x.shape[:2]
        ways, width, depth = len(self._backward), w.shape[1], w.shape[2] + r.shape[2]
        matrices = x.with_shape((steps, ways, batch, depth)), w.with_shape((ways, depth, width))
        return super().work(matrices, (outputs[0].with_shape((steps, ways, batch, width)),))

    def _scan(
        self, cell: RecurrentCell, projected: Array, states: Sequence[Array], lengths: Array
    ) -> tuple[Array, Sequence[Array]]:
        history = np.zeros((len(projected), *states[0].shape), projected.dtype)
        for time, share in enumerate(projected):
            running, following = (time < lengths)[:, None], self.step(cell, share, *states)
            states = [np.where(running, new, old) for new, old in zip(following, states, strict=True)]
            np.copyto(history[time], states[0], where=running)
        return history, [np.where(lengths[:, None] > 0, state, 0) for state in states]

    @property
    def _backward(self) -> tuple[bool, ...]:
        return (False, True) if self.direction == "bidirectional" else (self.direction == "reverse",)

    def _clipped(self, gate: Array) -> Array:
        return gate if self.clip is None else np.clip(gate, -self.clip, self.clip)

    def _activations(self) -> Iterator[Activation]:
        """Yield the activations. Each that has an alpha or a beta takes the next from its list."""
        usual = self.usual_activations * len(self._backward)
        if 0 < len(self.activations) < len(usual):
            raise ShapeError(f"needs {len(usual)} activations, got {list(self.activations)}")
        supplies = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        for name in self.activations or usual:
            if (kind := _ACTIVATIONS.get(name.lower())) is None:
                raise ShapeError(f"its activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
            taken = {key: next(supply, None) for key, supply in supplies.items() if kind.has_attribute(key)}
            yield kind.from_attributes({key: value for key, value in taken.items() if value is not None}).compute


class RNN(Recurrent):
    gates = 1
    usual_activations = ("Tanh",)

    def step(self, cell: RecurrentCell, projected: Array, *states: Array) -> tuple[Array, ...]:
        (hidden,), (activate,) = states, cell.activations
        return (activate(self._clipped(projected + hidden @ cell.recurrence + cell.bias)),)


class GRU(Recurrent):
    gates = 3
    usual_activations = ("Sigmoid", "Tanh")

    linear_before_reset: bool = False

    def step(self, cell: RecurrentCell, projected: Array, *states: Array) -> tuple[Array, ...]:
        (hidden,), (gate, activate) = states, cell.activations
        gating, proposing = slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)

        def recur(state: Array, part: slice) -> Any:
            return state @ cell.recurrence[:, part] + cell.bias[part]

        update, reset = np.split(gate(self._clipped(projected[:, gating] + recur(hidden, gating))), 2, 1)
        recalled = reset * recur(hidden, proposing) if self.linear_before_reset else recur(reset * hidden, proposing)
        proposal = activate(self._clipped(projected[:, proposing] + recalled))
        return ((1 - update) * proposal + update * hidden,)


class LSTM(Recurrent):
    gates = 4
    states = 2
    usual_activations = ("Sigmoid", "Tanh", "Tanh")

    input_forget: bool = False

    def step(self, cell: RecurrentCell, projected: Array, *states: Array) -> tuple[Array, ...]:
        (hidden, memory), (gate, activate, squash) = states, cell.activations
        admit, emit, forget, proposal = np.split(projected + hidden @ cell.recurrence + cell.bias, 4, 1)
        peep_admit, peep_emit, peep_forget = (0, 0, 0) if cell.peepholes is None else np.split(cell.peepholes, 3)
        admitted = gate(self._clipped(admit + peep_admit * memory))
        kept = 1 - admitted if self.input_forget else gate(self._clipped(forget + peep_forget * memory))
        memory = kept * memory + admitted * activate(self._clipped(proposal))
        return gate(self._clipped(emit + peep_emit * memory)) * squash(memory), memory
