"""A causal mask becomes attributes of its attention, however a model makes it. ONNX Runtime judges the values."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Weight
from tests.support.builds import data_tasks
from tests.support.fusing import model_of
from tests.support.onnx_models import assert_close, floats, runtime_outputs

LOWEST = float(np.finfo(np.float32).min)
POSITIONS = """
    rows = Range(first, keys, step); kept = Slice(rows, past, end); query = Unsqueeze(kept, last)
    key = Range(first, keys, step); ones = ConstantOfShape<value=float[1] {1}>(size);
"""
CAUSAL = {
    "a comparison": "seen = LessOrEqual(key, query);",
    "a difference": "ahead = Sub(key, query); later = Greater(ahead, first); seen = Not(later);",
    "a triangle": "lower = Trilu<upper=0>(ones, offset); seen = Cast<to=9>(lower);",
    "a cut triangle": """
        all = ConstantOfShape<value=float[1] {1}>(square); lower = Trilu<upper=0>(all)
        cut = Slice(lower, past, end); seen = Equal(cut, one);
    """,
}
WINDOW = "early = LessOrEqual(key, query); start = Sub(query, window); late = Greater(key, start);"
PADDED = "early = LessOrEqual(key, query); seen = And(early, padding);"
APPLIED = {
    "added": "mask = Where(seen, zero, low); masked = Add(s, mask);",
    "selected": "masked = Where(seen, s, low);",
    "filled": "hidden = Not(seen); masked = Where(hidden, low, s);",
}
SOFTMAX = "p = Softmax(masked);"
GUARDED = "raw = Softmax(masked); bad = IsNaN(raw); p = Where(bad, zero, raw);"


def attention(masking, queries=5, keys=5, low=LOWEST, softmax=SOFTMAX, **more):
    inputs = f"float[2,2,{queries},4] q, float[2,2,{keys},4] k, float[2,2,{keys},4] v, bool[2,1,1,{keys}] padding"
    lines = f"{POSITIONS} kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt); {masking} {softmax} y = MatMul(p, v)"
    counts = {"first": 0, "step": 1, "keys": keys, "window": 3, "offset": keys - queries}
    shapes = {"past": [keys - queries], "end": [keys], "last": [1], "size": [queries, keys], "square": [keys, keys]}
    return model_of(inputs, lines, zero=0.0, one=1.0, low=low, **counts, **shapes, **more)


def work_of(model):
    (task,) = (task for task in data_tasks(model).values() if task.op == "Attention")
    return task.work.causal, task.work.reach, [str(each) for each in task.work.inputs[3:]]


def checked(source):
    """The first sample is padded on the left, so that its first queries see no key."""
    model = npulab.compile(source)
    inputs = {port.name: floats(*port.operand.type.shape, seed=ord(port.name[0])) for port in model.inputs}
    inputs["padding"] = np.arange(inputs["k"].shape[2]) >= np.reshape([2, 0], (2, 1, 1, 1))
    assert_close(npulab.run(model, inputs).outputs, runtime_outputs(source, inputs))
    return work_of(model)


@pytest.mark.parametrize("queries", [5, 3], ids=["a prompt", "after a cache"])
@pytest.mark.parametrize("made", CAUSAL)
def test_a_constant_causal_mask_is_dropped(made, queries):
    assert checked(attention(CAUSAL[made] + APPLIED["added"], queries)) == (True, None, [])


@pytest.mark.parametrize("applied", APPLIED)
def test_a_sliding_window_gives_the_reach(applied):
    assert checked(attention(f"{WINDOW} seen = And(early, late); {APPLIED[applied]}")) == (True, 3, [])


@pytest.mark.parametrize("softmax", [SOFTMAX, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize("low", [LOWEST, -1e4, -np.inf])
@pytest.mark.parametrize("applied", APPLIED)
def test_only_the_padding_is_read_and_a_query_that_sees_no_key_gets_what_it_got(applied, low, softmax):
    source = attention(PADDED + APPLIED[applied], low=low, softmax=softmax)
    if (applied, low) == ("added", -1e4):  # the sum keeps few of a score's digits, so the order of rounding shows
        assert work_of(npulab.compile(source)) == (True, None, ["bool[2,1,1,5]"])
    else:
        assert checked(source) == (True, None, ["bool[2,1,1,5]"])


@pytest.mark.parametrize(
    "masking",
    [
        "causal = Where(seen, s, low); masked = Add(causal, offsets);",
        "causal = Where(seen, zero, low); both = Add(offsets, causal); masked = Add(s, both);",
    ],
    ids=["after selecting", "in a sum of masks"],
)
def test_padding_that_is_added_stays_a_row(masking):
    lines = f"{CAUSAL['a comparison']} offsets = Where(padding, zero, low); {masking}"
    assert checked(attention(lines)) == (True, None, ["f32[2,1,1,5]"])


@pytest.mark.parametrize(
    ("masking", "changes"),
    [
        ("seen = GreaterOrEqual(key, query);", {}),
        ("seen = Less(key, query);", {}),
        ("start = Add(query, step); seen = LessOrEqual(key, start);", {}),
        ("twice = Add(key, key); seen = LessOrEqual(twice, query);", {}),
        ("early = LessOrEqual(key, query); seen = Or(early, padding);", {}),
        ("seen = Identity(stored);", {"stored": np.tri(5, dtype=bool) ^ np.eye(5, k=-2, dtype=bool)}),
        ("seen = Identity(stored);", {"stored": np.stack([np.tri(5), np.tri(5, k=1)])[:, None] > 0}),
        (CAUSAL["a comparison"], {"low": -2.0}),
    ],
    ids=["backward", "strict", "one ahead", "steeper", "either", "a gap", "by sample", "a mere penalty"],
)
def test_what_only_resembles_a_causal_mask_is_still_read(masking, changes):
    causal, _, masks = checked(attention(masking + APPLIED["added"], **changes))
    assert not causal
    assert masks


@pytest.mark.parametrize(
    ("masking", "expected"),
    [
        *((made, (True, None, [])) for made in CAUSAL.values()),
        (f"{WINDOW} seen = And(early, late);", (True, 3, [])),
        (PADDED, (True, None, ["bool[2,1,1,3000]"])),
        ("twice = Add(key, key); seen = LessOrEqual(twice, query);", (False, None, ["f32[2000,3000]"])),
    ],
    ids=[*CAUSAL, "a window", "padded", "steeper"],
)
def test_a_large_mask_is_known_by_how_it_is_made(masking, expected, monkeypatch):
    read = Weight._read

    def read_only_vectors(weight, operands, rank):
        assert weight.type.size <= 3000
        return read(weight, operands, rank)

    monkeypatch.setattr(Weight, "_read", read_only_vectors)
    assert work_of(npulab.compile(attention(masking + APPLIED["added"], 2000, 3000))) == expected
