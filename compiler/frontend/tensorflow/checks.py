"""Assertions while a graph is translated. Each gives a token, which what it guards can follow."""

from collections.abc import Sequence

from npulab.compiler.frontend.tensorflow.layouts import pass_through
from npulab.compiler.frontend.tensorflow.lists import Value
from npulab.compiler.frontend.tensorflow.protos import BOOL, STRING
from npulab.compiler.frontend.tensorflow.tensors import Tensor, TranslatedBody, add_step, current_body
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.assertions import Assert

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape")
"""The ops that are there to stop a run."""


def require(condition: Tensor, message: str) -> None:
    """Add an assertion. One that is known to fail stops the translation, unless its body may never run."""
    body = current_body()
    if condition.value is not None:
        if condition.value.all():
            return
        if body.is_root:
            raise Assert(message).failure()
    add_step("Assert", [condition], [token := Tensor(BOOL, ())], DEVICE_DOMAIN, message=message)
    body.checks.append(token)


def joined(tokens: Sequence[Tensor]) -> Tensor | None:
    """Return one token that follows all of `tokens`, or None if there are none."""
    first, *others = dict.fromkeys(tokens) or [None]
    return pass_through("After", first, *others) if first and others else first


def guarded(inputs: Sequence[Value], token: Tensor) -> list[Value] | None:
    """Return `inputs` with one made to wait for `token`, or None if none can.

    Constants and sizes cannot wait, since shapes are worked out from them.
    """
    for at, x in enumerate(inputs):
        if isinstance(x, Tensor) and not x.is_constant and x.partial_value is None and x.dtype != STRING:
            return [*inputs[:at], pass_through("After", x, token), *inputs[at + 1 :]]
    return None


def only_assert(bodies: Sequence[TranslatedBody]) -> bool:
    steps = [step for body in bodies for step in body.steps]
    return any(body.checks for body in bodies) and all(step.op in ("Assert", "After") for step in steps)


def hoist(body: TranslatedBody, is_skipped: Tensor) -> None:
    """Move a branch's assertions out of it, so that a timing-only run need not know which way it goes."""
    for step in body.steps:
        if step.op == "Assert":
            step.inputs = [is_skipped | step.inputs[0]]
        current_body().steps.append(step)
    current_body().checks += body.checks
