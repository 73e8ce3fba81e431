"""TensorLists and TensorArrays. One whose items have a known shape is a tensor, which keeps its loop on the device."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx import helper

from npulab.compiler.frontend.tensorflow.protos import INT64, Dims, NumpyType, common_dims
from npulab.compiler.frontend.tensorflow.tensors import (
    Tensor,
    TranslatedBody,
    add_step,
    constant,
    emit,
    filled,
    vector,
    writing,
)


@dataclass(frozen=True, eq=False)
class TensorList:
    dtype: NumpyType
    item_dims: Dims | None
    held: Tensor | None = None
    """The items stacked, or as a sequence. None until the first is written, since that may settle their shape."""
    reserved: Tensor | None = None
    """The length, until then."""
    grows: bool = False
    """Whether an item may be written just past the end."""

    @property
    def is_sequence(self) -> bool:
        return bool(self.held and self.held.is_sequence)

    def length(self) -> Tensor:
        if not self.held:
            assert self.reserved
            return self.reserved
        return emit("SequenceLength", self.held) if self.is_sequence else self.held.size(0)

    def stacked(self) -> Tensor:
        if not self.held:
            return filled(vector(self.length(), *(size or 0 for size in self.item_dims or ())), 0, self.dtype)
        if not self.is_sequence:
            return self.held
        whole = emit("ConcatFromSequence", self.held, axis=0, new_axis=1)
        whole.dims = None if self.item_dims is None else (None, *self.item_dims)
        return whole

    def sequence(self) -> Tensor:
        if self.held and self.is_sequence:
            return self.held
        if not self.held and self.length().value == 0:
            return emit("SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(self.dtype))
        return emit("SplitToSequence", self.stacked(), axis=0, keepdims=0)

    def item(self, index: Tensor) -> Tensor:
        if not self.is_sequence:
            return self.stacked().take(index)
        item = emit("SequenceAt", self.held, index)
        item.dims = self.item_dims
        return item

    def with_item(self, index: Tensor, item: Tensor) -> "TensorList":
        is_alike = self.item_dims == item.dims if self.held else item.is_static
        if is_alike and not (self.is_sequence or self.grows):
            whole = replace(self, item_dims=item.dims).stacked()
            written = emit("ScatterND", whole, index.cast(INT64).reshape([1, 1]), item.unsqueeze(0))
            return replace(self, item_dims=item.dims, held=written)
        items = self.sequence()
        others = _without_if_there(items, index) if self.grows else emit("SequenceErase", items, index)
        return self._holding(emit("SequenceInsert", others, item, index), item)

    def appended(self, item: Tensor) -> "TensorList":
        return self._holding(emit("SequenceInsert", self.sequence(), item), item)

    def _holding(self, sequence: Tensor, item: Tensor) -> "TensorList":
        return replace(
            self, item_dims=common_dims(self.item_dims, item.dims) if self.held else item.dims, held=sequence
        )


Value: TypeAlias = Tensor | TensorList


def unstacked(whole: Tensor) -> TensorList:
    return TensorList(whole.dtype, None if whole.dims is None else whole.dims[1:], whole)


def reserved(dtype: NumpyType, item_dims: Dims | None, length: Tensor | None, *, grows: bool = False) -> TensorList:
    return TensorList(dtype, item_dims, None, length.cast(INT64) if length else constant(0), grows)


def _without_if_there(items: Tensor, index: Tensor) -> Tensor:
    is_there = index.cast(INT64) < emit("SequenceLength", items)
    with writing(TranslatedBody()) as erasing:
        erasing.outputs = [emit("SequenceErase", items, index)]
    result = Tensor(items.dtype, None, is_sequence=True)
    add_step("If", [is_there], [result], then_branch=erasing, else_branch=TranslatedBody(outputs=[items]))
    return result
