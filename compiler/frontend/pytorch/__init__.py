"""PyTorch modules, by way of PyTorch's own ONNX exporter. Importing this package does not import PyTorch."""

import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.shapes import OpenShape
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Shape

if TYPE_CHECKING:
    from npulab.compiler.frontend.pytorch.modules import ModuleTrainee

_NO_EXAMPLE = "a PyTorch module needs example inputs to be traced with; give example_inputs"


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_tensor(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def read_module(module: Any, example: Any, shapes: Mapping[str, OpenShape]) -> OnnxSource:
    """Export a module with the dimensions open that `shapes` leaves so, and the others as in `example`."""
    require_exporter()
    if example is None:
        raise InputError(_NO_EXAMPLE)
    from npulab.compiler.frontend.pytorch.exporting import export_module

    return export_module(module, example, shapes)


def module_to_train(
    module: Any, example: Any, batch: Mapping[str, Any], shapes: Mapping[str, Shape], outputs: Sequence[str]
) -> "ModuleTrainee":
    """Open a module for training. With no `example`, the global `batch` shows what it takes."""
    require_exporter()
    if example is None and not batch:
        raise InputError(_NO_EXAMPLE)
    from npulab.compiler.frontend.pytorch.modules import ModuleTrainee

    if example is None:
        return ModuleTrainee(module, batch, outputs, shapes)
    return ModuleTrainee(module, example, outputs, None)


def require_exporter() -> None:
    if missing := [package for package in ("torch", "onnxscript") if not find_spec(package)]:
        remedy = 'in npulab\'s source folder, run: pip install ".[torch]"'
        raise InputError(f"PyTorch modules need {' and '.join(missing)}; {remedy}")
