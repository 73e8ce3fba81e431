"""Single ONNX nodes with their inputs, as rows of a table."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper

import npulab
from npulab.simulator.program.tensors import TensorType
from tests.support.onnx_models import IR_VERSION, assert_close, runtime_outputs

OLDEST_OPSET = 9
NEWEST_OPSET = 28
"""The newest that ONNX Runtime loads."""
SAME_AS_BEFORE = {("RoiAlign", 22): 16, ("QuantizeLinear", 28): 25, ("DequantizeLinear", 28): 25}
"""ONNX Runtime has no kernel for these versions, which only add dtypes, so it is asked at the opset before."""
HALF_PRECISION = 2**-10

_SINCE_VERSIONS = defaultdict(set)
for _schema in onnx.defs.get_all_schemas_with_history():
    if not _schema.domain:
        _SINCE_VERSIONS[_schema.name].add(max(_schema.since_version, OLDEST_OPSET))


def opsets_of(op_type):
    """An opset for each version of the op."""
    return sorted(opset for opset in _SINCE_VERSIONS[op_type] if opset <= NEWEST_OPSET)


@dataclass(frozen=True)
class Fixed:
    """An input that is an initializer."""

    values: np.ndarray


class Case:
    """A node that is valid from opset `since` until just `before` another.

    An array is fed at run time, and None is an input left open. A number or a list is an int64 or float32 initializer.
    """

    def __init__(self, op_type, *inputs, since=OLDEST_OPSET, before=NEWEST_OPSET + 1, outputs=1, **attributes):
        self.op_type, self.attributes = op_type, attributes
        self.inputs = {f"x{position}": _as_input(value) for position, value in enumerate(inputs)}
        self.outputs = [f"y{position}" for position in range(outputs)]
        self.opsets = [opset for opset in opsets_of(op_type) if since <= opset < before]
        self.feeds = {name: value for name, value in self.inputs.items() if isinstance(value, np.ndarray)}

    def model(self, opset=None):
        names = ["" if value is None else name for name, value in self.inputs.items()]
        node = helper.make_node(self.op_type, names, self.outputs, "it", **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        weights = [
            onnx.numpy_helper.from_array(value.values, name)
            for name, value in self.inputs.items()
            if isinstance(value, Fixed)
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        return helper.make_model(
            helper.make_graph([node], "case", inputs, outputs, weights),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", opset or self.opsets[-1])],
        )

    def run(self, opset=None, **options):
        return npulab.run(self.model(opset), self.feeds, **options)

    def assert_matches_onnx_runtime(self, opset, **options):
        expected = runtime_outputs(self.model(SAME_AS_BEFORE.get((self.op_type, opset), opset)), self.feeds)
        tolerance = HALF_PRECISION if expected["y0"].dtype == np.float16 else 1e-5
        assert_close(self.run(opset, **options).outputs, expected, tolerance)

    def __str__(self):
        inputs = [
            str(value.values.tolist() if isinstance(value, Fixed) else value if value is None else TensorType.of(value))
            for value in self.inputs.values()
        ]
        attributes = [f"{key}={value}" for key, value in self.attributes.items()]
        return f"{self.op_type}({';'.join([*inputs, *attributes])})".replace(" ", "")


def _as_input(value):
    if not isinstance(value, list | int | float):
        return value
    array = np.array(value)
    return Fixed(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype) if array.size else np.int64([]))


def at_each_version(cases):
    """Parametrizes a test over `case` and `opset`."""
    assert all(case.opsets for case in cases)
    rows = [pytest.param(case, opset, id=f"{case}@{opset}") for case in cases for opset in case.opsets]
    return pytest.mark.parametrize(("case", "opset"), rows)


def integers(*shape, low=-9, high=10, dtype=np.int64, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def booleans(*shape, seed=0):
    return integers(*shape, low=0, high=2, dtype=bool, seed=seed)
