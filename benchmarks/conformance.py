"""How many of ONNX's own node cases npulab passes, by the tolerances of ONNX's backend test.

Usage: python -m benchmarks.conformance [--list]
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import onnx
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import npulab.backend
from npulab.compiler.graph.registry import OPS
from npulab.compiler.ops.random import Random


class Outcome(StrEnum):
    OWN = "pass with fallback forbidden"
    FALLBACK = "pass only with fallback"
    REFUSED = "refused"
    DRAWN = "other random draws, of the right type"
    DIFFERS = "outside the tolerance"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""
    error: float = 0.0
    """The largest difference, as a share of the largest expected value."""


def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):  # some cases overflow on purpose
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def judge(case):
    """Any exception but a refusal is a defect, and ends the count."""
    try:
        return _compare(case, Outcome.OWN)
    except npulab.InputError:
        pass
    try:
        return _compare(case, Outcome.FALLBACK)
    except npulab.InputError as refusal:
        return Verdict(Outcome.REFUSED, str(refusal).splitlines()[0])


def _compare(case, success):
    prepared = npulab.backend.prepare(case.model, fallback=success is Outcome.FALLBACK)
    for inputs, outputs in case.data_sets:
        found, expected = _tensors(prepared.run(_arrays(inputs))), _tensors(_arrays(outputs))
        try:
            BackendTest.assert_similar_outputs(expected, found, case.rtol, case.atol)
        except AssertionError:
            return _mismatch(case, found, expected)
    return Verdict(success)


def _mismatch(case, found, expected):
    if [(array.dtype, array.shape) for array in found] != [(array.dtype, array.shape) for array in expected]:
        return Verdict(Outcome.DIFFERS, "other types", np.inf)
    if any(issubclass(OPS.get(node.op_type, object), Random) for node in case.model.graph.node):
        return Verdict(Outcome.DRAWN)
    error = max(map(_relative_error, found, expected))
    return Verdict(Outcome.DIFFERS, f"by {error:.1e} of the largest {expected[0].dtype} value", error)


def _relative_error(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(found[finite] - expected[finite]).max(initial=0)
    return difference and difference / np.abs(expected[finite]).max()


def _tensors(values):
    """A sequence's length, and then its items. ONNX's runner cannot compare a scalar inside one."""
    nested = ([np.int64([len(value)]), *value] if isinstance(value, list) else [value] for value in values)
    return [tensor for tensors in nested for tensor in tensors]


def _arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def main(*flags):
    verdicts = {case.name: judge(case) for case in node_cases()}
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    print(f"| node cases of onnx {onnx.__version__} | {len(verdicts)} |\n|---|---|")
    print(f"| pass | {counts[Outcome.OWN] + counts[Outcome.FALLBACK]} |")
    print("".join(f"| {outcome} | {counts[outcome]} |\n" for outcome in Outcome))
    listed = set(Outcome) - {Outcome.OWN} if "--list" in flags else {Outcome.DRAWN, Outcome.DIFFERS}
    for name, verdict in verdicts.items():
        if verdict.outcome in listed:
            print(f"{name}: {verdict.outcome} {verdict.detail}".rstrip())


if __name__ == "__main__":
    main(*sys.argv[1:])
