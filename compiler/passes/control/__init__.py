"""Turns If, Case, While, Switch and Merge into the one op that the device runs."""

from npulab.compiler.passes.control.lowering import lower_control
from npulab.compiler.passes.control.optimising import optimise_bodies

__all__ = ["lower_control", "optimise_bodies"]
