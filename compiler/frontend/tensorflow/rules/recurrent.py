"""The fused recurrent cells of TensorFlow 1."""

from collections.abc import Sequence

from npulab.compiler.frontend.tensorflow.control import loop
from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    emit,
    emit_several,
    filled,
    mul,
    shape_of,
    size_of,
    sub,
    vector,
)
from npulab.compiler.frontend.tensorflow.lists import TensorList, Value, unstacked
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import INT64, TranslatedTensor, constant


def _dense(x: TranslatedTensor, h: TranslatedTensor, w: TranslatedTensor, bias: TranslatedTensor) -> TranslatedTensor:
    return add(emit("MatMul", emit("Concat", x, h, axis=1), w), bias)


@translates("LSTMBlockCell")
def lstm_cell(
    node: TensorFlowNode, x: TranslatedTensor, cell: TranslatedTensor, h: TranslatedTensor, *weights: TranslatedTensor
) -> list[TranslatedTensor]:
    w, *peepholes, bias = weights
    is_second = node.op.endswith("V2")
    entry, candidate, forget, exit = emit_several("Split", 4, _dense(x, h, w, bias), axis=1, num_outputs=4)
    if is_second:
        candidate, forget = forget, candidate

    def gate(total: TranslatedTensor, state: TranslatedTensor, peephole: int) -> TranslatedTensor:
        return emit("Sigmoid", add(total, mul(state, peepholes[peephole])) if node.flag("use_peephole") else total)

    entry, forget = gate(entry, cell, 0), gate(add(forget, node.real("forget_bias", float(not is_second))), cell, 1)
    candidate = emit("Tanh", candidate)
    cell = add(mul(candidate, entry), mul(cell, forget))
    if (limit := node.real("cell_clip", 0.0 if is_second else 3.0)) > 0:
        cell = emit("Clip", cell, -limit, limit)
    exit, squashed = gate(exit, cell, 2), emit("Tanh", cell)
    return [entry, cell, forget, exit, candidate, squashed, mul(squashed, exit)]


@translates("BlockLSTM", "BlockLSTMV2")
def lstm(
    node: TensorFlowNode,
    length: TranslatedTensor,
    x: TranslatedTensor,
    cell: TranslatedTensor,
    h: TranslatedTensor,
    *weights: TranslatedTensor,
) -> list[TranslatedTensor]:
    def trip(
        time: TranslatedTensor, cell: TranslatedTensor, h: TranslatedTensor, *records: TensorList
    ) -> Sequence[Value]:
        results = lstm_cell(node, emit("Gather", x, time, axis=0), cell, h, *weights)
        written = (record.with_item(time, result) for record, result in zip(records, results, strict=True))
        return [add(time, 1), results[1], results[-1], *written]

    blank = unstacked(filled(vector(size_of(x, 0), shape_of(h)), 0, h.dtype))
    starts: list[Value] = [constant(0), cell, h, *[blank] * 7]
    results = loop(starts, (), lambda time, *_: [emit("Less", time, cast(length, INT64))], trip)
    return [record.stacked() for record in results if isinstance(record, TensorList)]


@translates("GRUBlockCell")
def gru_cell(
    node: TensorFlowNode,
    x: TranslatedTensor,
    h: TranslatedTensor,
    w_gates: TranslatedTensor,
    w: TranslatedTensor,
    b_gates: TranslatedTensor,
    b: TranslatedTensor,
) -> list[TranslatedTensor]:
    reset, update = emit_several("Split", 2, emit("Sigmoid", _dense(x, h, w_gates, b_gates)), axis=1, num_outputs=2)
    candidate = emit("Tanh", _dense(x, mul(h, reset), w, b))
    return [reset, update, candidate, add(mul(update, sub(h, candidate)), candidate)]
