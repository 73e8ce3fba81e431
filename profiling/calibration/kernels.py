"""From the cells of a table's row to the work that the cost model takes."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from npulab.simulator.cost.names import steps_of
from npulab.simulator.tensors import TensorType, dtype_named
from npulab.simulator.work import CUBE_CLASSES, Engine, OpClass, Work

MOST_ELEMENTS = 1 << 62
MOST_HELPERS = 100
_DTYPES = {"float": "f32", "double": "f64", "half": "f16", "int4": "i8", "uint1": "u8", "hifloat8": "i8", "fp8": "i8"}
_LAYOUTS = {"FRACTALNZ": "FRACTAL_NZ", "NZ": "FRACTAL_NZ", "FRACTAL_Z_3D": "FRACTAL_Z", "C1HWNCOC0": "C1HWNCoC0"}
_RANKS = {"NC1HWC0": 5, "FRACTAL_Z": 4, "FRACTAL_NZ": 4, "C1HWNCoC0": 6}
# The first pattern that a canonical name matches gives its class.
_CLASS_PATTERNS = {
    OpClass.ATTENTION: "attention",
    OpClass.CONV_GRAD: "conv.*(grad|backprop)|deconv|dbndw",
    OpClass.CONV: "conv(?!ert)",
    OpClass.MATMUL: "matmul|fullyconnect|^(linear|dense|addmm|baddbmm|bmm|mm)$",
    OpClass.OPTIMIZER: "apply|adam",
    OpClass.SOFTMAX: "softmax",
    OpClass.REDUCE: "^reduce|^arg|squaresum|biasaddgrad|^cum",
    OpClass.NORM: "(layer|batch|group|rms|instance)norm|normalization|^bn|^lrn|updatestatistics",
    OpClass.POOL: "pool|resize|upsample",
    OpClass.TRANSDATA: "transdata",
    OpClass.TRANSPOSE: "transpose|depthtospace|spacetodepth",
    OpClass.CAST: "^cast|quant",
    OpClass.INDEX: "gather|scatter|index|embedding|onehot|topk|sort|nonzero|segment",
    OpClass.FILL: "^fill|like$|memset|clean|random|genmask|^range|bernoulli",
    OpClass.COPY: "slice|concat|split|tile|^expand$|^pad|pack$|tensormove|^assign$|asstrided|copy|identity",
}


def works_of(cells: Mapping[str, str]) -> tuple[Work, ...]:
    """The kernels that a row's time covers, with the row's own first. Raises ValueError with the cause."""
    op_type, attributes = cells["op_type"], _attributes(cells["attributes"])
    inputs, outputs = _tensors(cells, "input"), _tensors(cells, "output")
    if not inputs and not outputs:
        raise ValueError(f"{op_type or 'the kernel'} has no shapes")
    op_class = _class_of(op_type, cells["op_class"])
    if op_class is OpClass.ATTENTION:
        inputs, outputs = (tuple(_by_head(each, attributes) for each in side) for side in (inputs, outputs))
    engine = Engine.CUBE if op_class in CUBE_CLASSES else Engine.VECTOR
    if cells["core_type"].upper().replace("_", "") == "AICPU":
        engine = Engine.CPU
    axes = _integers(attributes, "perm") or _integers(attributes, "dim") or _integers(attributes, "axis")
    work = Work(
        op_type,
        op_class,
        engine,
        inputs,
        outputs,
        window=math.prod(_integers(attributes, "kernel_shape")),
        causal=attributes.get("causal") == "1",
        axis=axes[-1] if axes else None,
        hf32=attributes.get("hf32") == "1" or cells["hf32"].lower() in ("yes", "true", "1"),
    )
    return (work, *_helpers(work, attributes))


def _class_of(op_type: str, stated: str) -> OpClass:
    if stated.lower() in list(OpClass):
        return OpClass(stated.lower())
    name = steps_of(op_type)[0]
    matching = (op_class for op_class, pattern in _CLASS_PATTERNS.items() if re.search(pattern, name))
    return next(matching, OpClass.ELEMENTWISE)


def _attributes(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(";"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _integers(attributes: Mapping[str, str], key: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"-?\d+", attributes.get(key, ""))]


def _tensors(cells: Mapping[str, str], side: str) -> tuple[TensorType, ...]:
    shapes, dtypes, layouts = (
        [part.strip(' "') for part in cells[f"{side}_{column}"].split(";")]
        for column in ("shapes", "dtypes", "formats")
    )
    if not cells[f"{side}_shapes"] and not cells[f"{side}_dtypes"]:
        return ()
    if len(dtypes) == 1:
        dtypes *= len(shapes)
    tensors = []
    for shape, dtype, layout in zip_longest(shapes, dtypes, layouts[: len(shapes)], fillvalue=""):
        if "undefined" in dtype.lower() or not (shape or dtype):  # an optional operand that was not given
            continue
        if not dtype:
            raise ValueError(f"the {side} of shape {shape} has no dtype")
        sides = _shape(shape)
        tensors.append(TensorType(_dtype(dtype), sides, _layout(layout, len(sides))))
    return tuple(tensors)


def _shape(text: str) -> tuple[int, ...]:
    sides = [side.strip() for side in re.split(r"[xX×,]", text.strip("[]()"))] if text.strip("[]()") else []
    if not all(side.isdecimal() for side in sides):
        raise ValueError(f"{text!r} is no shape; write one as 8x128 or 8,128")
    if math.prod(max(1, int(side)) for side in sides) > MOST_ELEMENTS:
        raise ValueError(f"{text!r} has more elements than any memory holds")
    return tuple(map(int, sides))


def _dtype(text: str) -> np.dtype[Any]:
    name = text.lower().removeprefix("dt_").removeprefix("torch.")
    try:
        return dtype_named(_DTYPES.get(name) or re.sub(r"^fp(?=\d)", "f", name))
    except ValueError:
        raise ValueError(f"{text!r} is no dtype; write one as fp16, bf16, fp32 or int8") from None


def _layout(text: str, rank: int) -> str:
    name = text.upper().removeprefix("FORMAT_").partition(":")[0] or "ND"
    name = _LAYOUTS.get(name, name)
    return name if rank >= _RANKS.get(name, 0) else "ND"


def _by_head(tensor: TensorType, attributes: Mapping[str, str]) -> TensorType:
    """As [batch, heads, sequence, depth], from packed tokens or from [batch, sequence, heads, depth].

    Without the `batch` attribute, which marks those two orders, a tensor is taken to be by head already.
    """
    if not (batch := max(_integers(attributes, "batch"), default=0)):
        return tensor
    match tensor.shape:
        case (tokens, heads, depth) if tokens >= batch:
            return tensor.with_shape((batch, heads, tokens // batch, depth))
        case (own_batch, sequence, heads, depth):
            return tensor.with_shape((own_batch, heads, sequence, depth))
    return tensor


def _helpers(work: Work, attributes: Mapping[str, str]) -> list[Work]:
    """The kernels that `includes=` and `kernels=` name beside the row's own, each taken to pass over one operand."""
    listed = re.findall(r"(\w+)(?:\*(\d+))?", f"{attributes.get('includes', '')}+{attributes.get('kernels', '')}")
    operands, helpers = [*work.inputs[:2], *work.outputs[:1]], []
    for name, count in listed:
        op_class = _class_of(name, "")
        is_own = steps_of(name)[0] == steps_of(work.op_type)[0] or op_class is work.op_class
        if is_own or work.op_class is OpClass.CONV:  # a plain convolution's cost has its conversions in it
            continue
        for index in range(min(int(count or 1), MOST_HELPERS)):
            result = operands[-1] if name == "Cast" else operands[index % len(operands)]
            # Quantising finds a scale for each row of 16-bit activations, so it walks them as a norm does.
            source, kind = (result.with_dtype("float16"), OpClass.NORM) if "Quant" in name else (result, op_class)
            helper = Work(name, kind, Engine.VECTOR, (source,), (result,))
            helpers.append(replace(helper, axis=0) if kind is OpClass.TRANSPOSE else helper)
    return helpers
