"""The translations, by op family. Defining one registers it."""

import importlib
import pkgutil

from npulab.compiler.frontend.tensorflow.registry import RULES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES"]
