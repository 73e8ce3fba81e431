"""The operator set: ONNX's, at its newest opset, and the device's own. Defining an op registers it."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
