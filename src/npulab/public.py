"""The names that `import npulab` gives, which it loads from here on first use."""

from npulab.api.accuracy import accuracy
from npulab.api.checking import check
from npulab.api.comparing import diff
from npulab.api.compiling import compile
from npulab.api.estimating import estimate
from npulab.api.running import run
from npulab.api.runs import Run
from npulab.api.training import train
from npulab.compiler.frontend.text import parse_graph
from npulab.compiler.graph import Graph
from npulab.compiler.model import Model
from npulab.runtime.runtime import Runtime
from npulab.simulator.errors import InputError, ScheduleError
from npulab.sweeps import sweep

__all__ = [
    "Graph",
    "InputError",
    "Model",
    "Run",
    "Runtime",
    "ScheduleError",
    "accuracy",
    "check",
    "compile",
    "diff",
    "estimate",
    "parse_graph",
    "run",
    "sweep",
    "train",
]
