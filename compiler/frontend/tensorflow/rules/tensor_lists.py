"""TensorList and TensorArray ops. A TensorArray's flow stands for its contents, and its handle for nothing."""

from dataclasses import replace

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    emit,
    filled,
    part,
    reshape,
    shape_of,
    size_of,
    sub,
    unsqueeze,
    vector,
)
from npulab.compiler.frontend.tensorflow.lists import TensorList, Value, reserved, unstacked
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.protos import Dims
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import INT32, INT64, TranslatedTensor, constant


def _item_dims(shape: TranslatedTensor) -> Dims | None:
    """A scalar, -1, leaves the rank open."""
    return shape.sizes if shape.dims else None


def _shaped(items: TensorList, shape: TranslatedTensor) -> TensorList:
    """A reader may know the shape of items that were never written."""
    dims = _item_dims(shape)
    return items if items.held or dims is None or None in dims else replace(items, item_dims=dims)


@translates("TensorListReserve")
def reserve(node: TensorFlowNode, shape: TranslatedTensor, length: TranslatedTensor) -> TensorList:
    return reserved(node.dtype("element_dtype"), _item_dims(shape), length)


@translates("EmptyTensorList")
def empty(node: TensorFlowNode, shape: TranslatedTensor, most: TranslatedTensor) -> TensorList:
    return reserved(node.dtype("element_dtype"), _item_dims(shape), None)


@translates("TensorListFromTensor")
def from_tensor(node: TensorFlowNode, x: TranslatedTensor, shape: TranslatedTensor) -> TensorList:
    return unstacked(x)


@translates("TensorListGetItem")
def get_item(
    node: TensorFlowNode, items: TensorList, index: TranslatedTensor, shape: TranslatedTensor
) -> TranslatedTensor:
    return _shaped(items, shape).item(index)


@translates("TensorListSetItem")
def set_item(node: TensorFlowNode, items: TensorList, index: TranslatedTensor, item: TranslatedTensor) -> TensorList:
    return replace(items, grows=items.grows or node.flag("resize_if_index_out_of_bounds")).with_item(index, item)


@translates("TensorListPushBack")
def push_back(node: TensorFlowNode, items: TensorList, item: TranslatedTensor) -> TensorList:
    return items.appended(item)


@translates("TensorListPopBack")
def pop_back(node: TensorFlowNode, items: TensorList, shape: TranslatedTensor) -> list[Value]:
    return [replace(items, held=emit("SequenceErase", items.sequence())), items.item(constant(-1))]


@translates("TensorListResize")
def resize(node: TensorFlowNode, items: TensorList, length: TranslatedTensor) -> TensorList:
    """`TensorArray.write` with `dynamic_size` grows its list so."""
    if not items.held:
        return replace(items, reserved=cast(length, INT64))
    whole = items.stacked()
    resized = emit("Pad", whole, vector(0, sub(cast(length, INT64), items.length())), None, [0])
    resized.dims = None if items.item_dims is None else (None, *items.item_dims)
    return unstacked(resized)


@translates("TensorListLength")
def length(node: TensorFlowNode, items: TensorList) -> TranslatedTensor:
    return cast(items.length(), INT32)


@translates("TensorListStack")
def stack(node: TensorFlowNode, items: TensorList, shape: TranslatedTensor) -> TranslatedTensor:
    return _shaped(items, shape).stacked()


@translates("TensorListGather")
def gather(
    node: TensorFlowNode, items: TensorList, indices: TranslatedTensor, shape: TranslatedTensor
) -> TranslatedTensor:
    return emit("Gather", _shaped(items, shape).stacked(), indices, axis=0)


def _concatenated(items: TensorList) -> TranslatedTensor:
    if items.is_sequence:
        whole = emit("ConcatFromSequence", items.held, axis=0)
        whole.dims = items.item_dims and (None, *items.item_dims[1:])
        return whole
    return reshape(whole := items.stacked(), vector(-1, part(shape_of(whole), 2)))


@translates("TensorListConcat", "TensorListConcatV2")
def concat(node: TensorFlowNode, items: TensorList, *shapes: TranslatedTensor) -> TranslatedTensor:
    return _concatenated(items)


def _scattered(items: TensorList, indices: TranslatedTensor, rows: TranslatedTensor) -> TensorList:
    length = emit("Max", items.length(), size_of(rows, 0)) if items.grows else items.length()
    whole = items.stacked() if items.held else filled(vector(length, part(shape_of(rows), 1)), 0, rows.dtype)
    if not items.held and indices.value is not None and indices.integers() == list(range(whole.shape[0] or 0)):
        return replace(unstacked(rows), grows=items.grows)
    return replace(unstacked(emit("ScatterND", whole, unsqueeze(cast(indices, INT64), 1), rows)), grows=items.grows)


@translates("TensorListScatterIntoExistingList")
def scatter_into(
    node: TensorFlowNode, items: TensorList, rows: TranslatedTensor, indices: TranslatedTensor
) -> TensorList:
    return _scattered(items, indices, rows)


@translates("TensorListScatter", "TensorListScatterV2")
def scatter(
    node: TensorFlowNode,
    rows: TranslatedTensor,
    indices: TranslatedTensor,
    shape: TranslatedTensor,
    least: TranslatedTensor | None = None,
) -> TensorList:
    length = add(emit("ReduceMax", indices, keepdims=0), 1)
    return _scattered(reserved(rows.dtype, None, emit("Max", length, least) if least else length), indices, rows)


@translates("TensorArrayV3")
def array(node: TensorFlowNode, length: TranslatedTensor) -> list[Value]:
    return [
        constant(0),
        reserved(node.dtype("dtype"), node.dims("element_shape"), length, grows=node.flag("dynamic_size")),
    ]


@translates("TensorArrayWriteV3")
def write(
    node: TensorFlowNode, handle: TranslatedTensor, index: TranslatedTensor, item: TranslatedTensor, items: TensorList
) -> TensorList:
    return items.with_item(index, item)


@translates("TensorArrayReadV3")
def read(
    node: TensorFlowNode, handle: TranslatedTensor, index: TranslatedTensor, items: TensorList
) -> TranslatedTensor:
    return items.item(index)


@translates("TensorArrayScatterV3")
def array_scatter(
    node: TensorFlowNode, handle: TranslatedTensor, indices: TranslatedTensor, rows: TranslatedTensor, items: TensorList
) -> TensorList:
    return _scattered(items, indices, rows)


@translates("TensorArrayGatherV3")
def array_gather(
    node: TensorFlowNode, handle: TranslatedTensor, indices: TranslatedTensor, items: TensorList
) -> TranslatedTensor:
    whole = items.stacked()
    is_all = whole.dims and indices.value is not None and indices.integers() == list(range(whole.dims[0] or 0))
    return whole if is_all else emit("Gather", whole, indices, axis=0)


@translates("TensorArraySizeV3")
def array_size(node: TensorFlowNode, handle: TranslatedTensor, items: TensorList) -> TranslatedTensor:
    return length(node, items)


@translates("TensorArrayConcatV3")
def array_concat(node: TensorFlowNode, handle: TranslatedTensor, items: TensorList) -> TranslatedTensor:
    return _concatenated(items)
