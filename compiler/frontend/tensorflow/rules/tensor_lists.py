"""TensorList and TensorArray ops. A TensorArray's flow stands for its contents, and its handle for nothing."""

from dataclasses import replace

from npulab.compiler.frontend.tensorflow.lists import TensorList, Value, reserved, unstacked
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import INT32, INT64, Dims
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, constant, emit, filled, shape_of, vector


def _item_dims(shape: Tensor) -> Dims | None:
    """Return the dimensions that an element shape holds. A scalar, -1, leaves the rank open."""
    return shape.sizes if shape.dims else None


def _shaped(items: TensorList, shape: Tensor) -> TensorList:
    """Return `items` with the item shape that a reader gives, if none has been written yet."""
    dims = _item_dims(shape)
    return items if items.held or dims is None or None in dims else replace(items, item_dims=dims)


@translates("TensorListReserve")
def reserve(node: NodeDef, shape: Tensor, length: Tensor) -> TensorList:
    return reserved(node.dtype("element_dtype"), _item_dims(shape), length)


@translates("EmptyTensorList")
def empty(node: NodeDef, shape: Tensor, most: Tensor) -> TensorList:
    return reserved(node.dtype("element_dtype"), _item_dims(shape), None)


@translates("TensorListFromTensor")
def from_tensor(node: NodeDef, x: Tensor, shape: Tensor) -> TensorList:
    return unstacked(x)


@translates("TensorListGetItem")
def get_item(node: NodeDef, items: TensorList, index: Tensor, shape: Tensor) -> Tensor:
    return _shaped(items, shape).item(index)


@translates("TensorListSetItem")
def set_item(node: NodeDef, items: TensorList, index: Tensor, item: Tensor) -> TensorList:
    return replace(items, grows=items.grows or node.flag("resize_if_index_out_of_bounds")).with_item(index, item)


@translates("TensorListPushBack")
def push_back(node: NodeDef, items: TensorList, item: Tensor) -> TensorList:
    return items.appended(item)


@translates("TensorListPopBack")
def pop_back(node: NodeDef, items: TensorList, shape: Tensor) -> list[Value]:
    return [replace(items, held=emit("SequenceErase", items.sequence())), items.item(constant(-1))]


@translates("TensorListResize")
def resize(node: NodeDef, items: TensorList, length: Tensor) -> TensorList:
    """Pad or cut a list to `length`, as `TensorArray.write` with `dynamic_size` does."""
    if not items.held:
        return replace(items, reserved=length.cast(INT64))
    whole = items.stacked()
    resized = emit("Pad", whole, vector(0, length.cast(INT64) - items.length()), None, [0])
    resized.dims = None if items.item_dims is None else (None, *items.item_dims)
    return unstacked(resized)


@translates("TensorListLength")
def length(node: NodeDef, items: TensorList) -> Tensor:
    return items.length().cast(INT32)


@translates("TensorListStack")
def stack(node: NodeDef, items: TensorList, shape: Tensor) -> Tensor:
    return _shaped(items, shape).stacked()


@translates("TensorListGather")
def gather(node: NodeDef, items: TensorList, indices: Tensor, shape: Tensor) -> Tensor:
    return _shaped(items, shape).stacked().take(indices)


@translates("TensorListConcat", "TensorListConcatV2")
def concat(node: NodeDef, items: TensorList, *shapes: Tensor) -> Tensor:
    if items.is_sequence:
        whole = emit("ConcatFromSequence", items.held, axis=0)
        whole.dims = items.item_dims and (None, *items.item_dims[1:])
        return whole
    return (whole := items.stacked()).reshape(vector(-1, shape_of(whole)[2:]))


@translates("TensorListScatterIntoExistingList")
def scatter_into(node: NodeDef, items: TensorList, rows: Tensor, indices: Tensor) -> TensorList:
    length = emit("Max", items.length(), rows.size(0)) if items.grows else items.length()
    whole = items.stacked() if items.held else filled(vector(length, shape_of(rows)[1:]), 0, rows.dtype)
    if not items.held and indices.value is not None and indices.integers() == list(range(whole.shape[0] or 0)):
        return replace(unstacked(rows), grows=items.grows)
    return replace(unstacked(emit("ScatterND", whole, indices.cast(INT64).unsqueeze(1), rows)), grows=items.grows)


@translates("TensorListScatter", "TensorListScatterV2")
def scatter(node: NodeDef, rows: Tensor, indices: Tensor, shape: Tensor, least: Tensor | None = None) -> TensorList:
    length = emit("ReduceMax", indices, keepdims=0) + 1
    items = reserved(rows.dtype, None, emit("Max", length, least) if least else length)
    return scatter_into(node, items, rows, indices)


@translates("TensorArrayV3")
def array(node: NodeDef, length: Tensor) -> list[Value]:
    items = reserved(node.dtype("dtype"), node.dims("element_shape"), length, grows=node.flag("dynamic_size"))
    return [constant(0), items]


@translates("TensorArrayWriteV3")
def write(node: NodeDef, handle: Tensor, index: Tensor, item: Tensor, items: TensorList) -> TensorList:
    return items.with_item(index, item)


@translates("TensorArrayReadV3")
def read(node: NodeDef, handle: Tensor, index: Tensor, items: TensorList) -> Tensor:
    return items.item(index)


@translates("TensorArrayScatterV3")
def array_scatter(node: NodeDef, handle: Tensor, indices: Tensor, rows: Tensor, items: TensorList) -> TensorList:
    return scatter_into(node, items, rows, indices)


@translates("TensorArrayGatherV3")
def array_gather(node: NodeDef, handle: Tensor, indices: Tensor, items: TensorList) -> Tensor:
    whole = items.stacked()
    is_all = whole.dims and indices.value is not None and indices.integers() == list(range(whole.dims[0] or 0))
    return whole if is_all else whole.take(indices)


@translates("TensorArraySizeV3")
def array_size(node: NodeDef, handle: Tensor, items: TensorList) -> Tensor:
    return length(node, items)


@translates("TensorArrayConcatV3")
def array_concat(node: NodeDef, handle: Tensor, items: TensorList) -> Tensor:
    return concat(node, items)
