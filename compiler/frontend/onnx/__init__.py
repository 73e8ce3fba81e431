"""ONNX import: read the file, order its nodes, upgrade each to the newest opset, and translate it to one of our ops."""

from npulab.compiler.frontend.onnx.files import OnnxSource, read_onnx
from npulab.compiler.frontend.onnx.importer import declared_inputs, import_onnx

__all__ = ["OnnxSource", "declared_inputs", "import_onnx", "read_onnx"]
