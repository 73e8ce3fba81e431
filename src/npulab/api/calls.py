"""What surrounds each call of a public function that simulates."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from npulab.api.runs import Run
from npulab.compiler.tensorflow_parts import allowing_tensorflow
from npulab.simulator.errors import InputError
from npulab.simulator.reading import noting_reads

P = ParamSpec("P")
T = TypeVar("T")
_KINDS: Mapping[type, tuple[Any, str]] = {
    bool: (Integral | np.bool_, "True or False"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
}


def simulating(function: Callable[P, T]) -> Callable[P, T]:
    """TensorFlow may run only within a call that allows it, whatever the model was compiled with.

    A run remembers the files that were read for it.
    """

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        require_kinds(options, function.__annotations__)
        with allowing_tensorflow(bool(options.get("allow_tensorflow"))), noting_reads() as use:
            result = function(*arguments, **options)
        return replace(result, files_read=frozenset(use.read)) if isinstance(result, Run) else result

    return call


def require_kinds(given: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    """Numbers and switches often come as text from a user's own settings, and "false" would be true."""
    for name, value in given.items():
        for kind, (accepted, wanted) in _KINDS.items():
            allowed = accepted | None if hints.get(name) == kind | None else accepted
            if hints.get(name) in (kind, kind | None) and not isinstance(value, allowed):
                raise InputError(f"{name} must be {wanted}, got {value!r}")
