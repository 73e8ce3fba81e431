"""Assertions while a graph is translated. Each gives a token, which what it guards can follow."""

from collections.abc import Sequence

from npulab.compiler.frontend.tensorflow.emitting import add_step, current_body, emit
from npulab.compiler.frontend.tensorflow.layouts import handed_on
from npulab.compiler.frontend.tensorflow.lists import Value
from npulab.compiler.frontend.tensorflow.protos import STRING
from npulab.compiler.frontend.tensorflow.tensors import BOOL, TranslatedBody, TranslatedTensor
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.assertions import Assert

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape")
"""The ops that are there to stop a run."""


def require(condition: TranslatedTensor, message: str) -> None:
    """One that is known to fail stops the translation, unless it lies in a body that may never run."""
    body = current_body()
    if condition.value is not None:
        if condition.value.all():
            return
        if body.is_root:
            raise Assert(message).failure()
    add_step("Assert", [condition], [token := TranslatedTensor(BOOL, ())], DEVICE_DOMAIN, message=message)
    body.checks.append(token)


def joined(tokens: Sequence[TranslatedTensor]) -> TranslatedTensor | None:
    first, *others = dict.fromkeys(tokens) or [None]
    return handed_on("After", first, *others) if first and others else first


def guarded(inputs: Sequence[Value], token: TranslatedTensor) -> list[Value] | None:
    """A node waits if one of its inputs does. Constants and sizes cannot, since shapes are worked out from them."""
    for at, x in enumerate(inputs):
        if isinstance(x, TranslatedTensor) and not x.is_constant and x.outline is None and x.dtype != STRING:
            return [*inputs[:at], handed_on("After", x, token), *inputs[at + 1 :]]
    return None


def only_assert(bodies: Sequence[TranslatedBody]) -> bool:
    steps = [step for body in bodies for step in body.steps]
    return any(body.checks for body in bodies) and all(step.op in ("Assert", "After") for step in steps)


def hoist(body: TranslatedBody, is_skipped: TranslatedTensor) -> None:
    """Moves a branch's assertions out of it, so that a timing-only run need not know which way it goes."""
    for step in body.steps:
        if step.op == "Assert":
            step.inputs = [emit("Or", is_skipped, step.inputs[0])]
        current_body().steps.append(step)
    current_body().checks += body.checks
