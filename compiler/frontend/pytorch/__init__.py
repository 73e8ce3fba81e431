"""PyTorch modules, by way of PyTorch's own ONNX exporter. Importing this package does not import PyTorch."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.shapes import OpenShape
from npulab.simulator.errors import InputError


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_tensor(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def read_module(module: Any, example: Any, shapes: Mapping[str, OpenShape]) -> OnnxSource:
    """The dimensions that `shapes` leaves open are exported so. All others are those of the `example` inputs."""
    require_exporter()
    if example is None:
        raise InputError("a PyTorch module needs example inputs to be traced with; give example_inputs")
    from npulab.compiler.frontend.pytorch.exporting import export_module

    return export_module(module, example, shapes)


def require_exporter() -> None:
    if missing := [package for package in ("torch", "onnxscript") if not find_spec(package)]:
        raise InputError(f'PyTorch modules need {" and ".join(missing)}; run: pip install "npulab[torch]"')
