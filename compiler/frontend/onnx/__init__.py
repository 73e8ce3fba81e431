"""ONNX import: read the file, order its nodes, upgrade each to the newest opset, and translate it to one of our ops."""

from npulab.compiler.frontend.onnx.files import OnnxSource, read_onnx
from npulab.compiler.frontend.onnx.interface import declared_inputs
from npulab.compiler.frontend.onnx.selection import OnnxSelection

__all__ = ["OnnxSelection", "OnnxSource", "declared_inputs", "read_onnx"]
