"""GraphDef files, and the other files of TensorFlow's that users may take for one."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from npulab.compiler.frontend.onnx.files import LFS_POINTER
from npulab.simulator.errors import InputError
from npulab.simulator.reading import read_text

_FREEZE = "freeze it with convert_variables_to_constants_v2, and write the graph with tf.io.write_graph"
_KINDS = {
    r"saved_model\.pb(txt)?": "a SavedModel",
    r"checkpoint|.*\.(index|meta|data-\d+-of-\d+)": "part of a TensorFlow checkpoint",
    r".*\.(h5|hdf5|keras)": "a Keras model",
    r".*\.tflite": "a TensorFlow Lite model",
}
# How each file starts: a field's tag, and for a SavedModel also its version and the next tag.
_NODE, _ONNX_VERSION, _SAVED_MODEL = b"\x0a", b"\x08", b"\x08\x01\x12"


def refuse_unfrozen(path: Path) -> None:
    """Raise if `path` is a SavedModel, a Keras or Lite model, or a checkpoint, which goes by its files' stem."""
    named = [path] if path.exists() else [each for each in [Path(f"{path}.index")] if each.exists()]
    for file in sorted(path.iterdir(), reverse=True) if path.is_dir() else named:
        for pattern, kind in _KINDS.items():
            if re.fullmatch(pattern, file.name) and not (file.suffix == ".pb" and _start(file).startswith(_NODE)):
                raise InputError(f"{path} {'holds' if path.is_dir() else 'is'} {kind}, not a frozen graph; {_FREEZE}")


def is_graph_def(path: Path) -> bool:
    """Whether a file is TensorFlow's, by its suffix and first bytes: ONNX models are sometimes called `.pb` too."""
    start, suffix = _start(path), path.suffix.lower()
    if suffix == ".pb":
        return start.startswith(_SAVED_MODEL) or not start.startswith((_ONNX_VERSION, LFS_POINTER))
    return suffix == ".pbtxt" or (suffix != ".onnx" and start.startswith(_NODE))


def read_graph_def(path: Path) -> Any:
    graph, data = empty_graph_def(), path.read_bytes()
    if data.startswith(_SAVED_MODEL):
        raise InputError(f"{path} is a SavedModel, not a frozen graph; {_FREEZE}")
    try:
        graph.ParseFromString(data)
    except DecodeError:
        graph.Clear()
    # tf.io.write_graph writes text unless told otherwise, whatever the file is called.
    if not graph.node and (path.suffix.lower() == ".pbtxt" or re.search(rb"\bnode\s*:?\s*\{", data[:4096])):
        try:
            text_format.Parse(read_text(path), graph, allow_unknown_field=True)
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a GraphDef in text: {str(error)[:200]}") from None
    if not graph.node:
        raise InputError(f"{path} is not a TensorFlow GraphDef, or is truncated or empty; export or download it again")
    return graph


def empty_graph_def() -> Any:
    try:
        from tensorboard.compat.proto.graph_pb2 import GraphDef
    except ImportError:
        raise InputError(
            'reading a TensorFlow graph needs an extra; in npulab\'s source folder, run: pip install ".[tensorflow]"'
        ) from None
    return GraphDef()


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER))
