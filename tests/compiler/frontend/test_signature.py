"""Open dimensions, and the shapes that close them."""

import re

import pytest

import npulab
from npulab.compiler.frontend.onnx import OnnxSelection, OnnxSource
from npulab.compiler.frontend.shapes import ANY, SizeRange, parse_shapes
from tests.support.onnx_models import onnx_model


def bound_shapes(inputs, **shapes):
    model = onnx_model(f"g({inputs}) => (float[] y) {{ y = Add(a, b) }}")
    return {value.name: value.shape for value in OnnxSelection(OnnxSource(model)).graph(shapes).inputs}


@pytest.mark.parametrize(
    ("inputs", "given", "expected"),
    [
        ("float[n,4] a, float[n,1] b", {"a": (3, 4)}, {"a": (3, 4), "b": (3, 1)}),
        ("float[n] a, float[n] b", {"a": (3,), "b": (1,)}, {"a": (3,), "b": (1,)}),
        ("float[n] a, float[n] b", {"b": (0,)}, {"a": (0,), "b": (0,)}),
        ("float[] a, float b", {"a": (2, 2)}, {"a": (2, 2), "b": ()}),
        ("float[2] a, float[2] b, float[n] unread", {}, {"a": (2,), "b": (2,)}),
    ],
    ids=["a name is shared", "a given shape wins", "zero", "any rank", "an unread input may stay open"],
)
def test_given_shapes_close_open_dimensions(inputs, given, expected):
    assert bound_shapes(inputs, **given) == expected


@pytest.mark.parametrize(
    ("inputs", "given", "reason"),
    [
        ("float[n,4] a, float[m] b", {}, '--input-shape "a:1,4;b:1"'),
        ("float[?] a, float[?] b", {"a": (2,)}, "open dimensions:\n  'b' is f32[?]"),
        ("float[-1] a, float[1] b", {}, "'a' is f32[?]"),
        ("float[n,4] a, float b", {"a": (2, 5)}, "'a' is f32[n,4], which the shape [2, 5] does not fit"),
        ("float[n,4] a, float b", {"a": (4,)}, "the shape [4] does not fit"),
        ("float a, float b", {"c": ()}, "no input 'c'; its inputs are 'a', 'b'"),
    ],
)
def test_shapes_that_are_missing_or_do_not_fit_are_refused(inputs, given, reason):
    with pytest.raises(npulab.InputError, match=re.escape(reason)):
        bound_shapes(inputs, **given)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ids:1,128;mask:1,128", {"ids": (1, 128), "mask": (1, 128)}),
        (" image : 1x3x8x8 ; ", {"image": (1, 3, 8, 8)}),
        ("x:[1, 2]", {"x": (1, 2)}),
        ("input:0:1,2", {"input:0": (1, 2)}),
        ("rate:", {"rate": ()}),
        ("", {}),
        ("x:-1,1 ~ 8,4~-1,3~3", {"x": (ANY, SizeRange(1, 8), SizeRange(4), 3)}),
        ("x:-2", {"x": None}),
    ],
)
def test_shapes_are_read_as_people_write_them(text, shapes):
    assert parse_shapes(text) == shapes


@pytest.mark.parametrize(
    "text", ["1,128", "x", ":1", "x:-2,3", "x:8~1", "x:1~", "x:1,,2", "x:1.5", "x:batch,3", "x:" + "9" * 30]
)
def test_a_shape_needs_a_name_and_whole_sizes_or_rising_ranges(text):
    with pytest.raises(npulab.InputError, match="cannot read the shape"):
        parse_shapes(text)


def test_an_input_takes_only_one_shape():
    with pytest.raises(npulab.InputError, match="'x' is given twice"):
        parse_shapes("x:1;x:2")
