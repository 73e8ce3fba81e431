"""TensorFlow import: read a frozen graph, find its branches and loops, and translate it to an ONNX model."""

from npulab.compiler.frontend.tensorflow.files import is_graph_def, refuse_unfrozen
from npulab.compiler.frontend.tensorflow.source import TensorFlowSource, read_tensorflow

__all__ = ["TensorFlowSource", "is_graph_def", "read_tensorflow", "refuse_unfrozen"]
