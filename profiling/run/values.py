"""What a run's values rest on and what spoils them: stand-ins for real data, overflows, and NaN or infinite results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from npulab.compiler.graph.weights import Fill, Weight
from npulab.compiler.model import DynamicModel, Model
from npulab.runtime.outputs import flattened
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.errors import some
from npulab.simulator.program.tasks import DataTask, Role
from npulab.simulator.program.tensors import is_float
from npulab.simulator.units import counted

OVERFLOWS_SHOWN = 3


class MadeUp(TypedDict):
    inputs: list[str]
    seed: int
    weights: list[str]
    """The weights that the model declares without their values, if they are most of it."""


def made_up_in(models: Sequence[Model], inputs: Iterable[str], seed: int) -> MadeUp | None:
    names = list(dict.fromkeys(inputs))
    weights = list(dict.fromkeys(name for model in dict.fromkeys(models) for name in _placeholders(model)))
    return MadeUp(inputs=names, seed=seed, weights=weights) if names or weights else None


def describe_made_up(made_up: MadeUp) -> list[str]:
    inputs, weights = (some(map(repr, names), limit=4) for names in (made_up["inputs"], made_up["weights"]))
    return [
        *[f"random values from seed {made_up['seed']} stand in for {inputs}; --inputs gives real ones"] * bool(inputs),
        *[f"the model has no values for {weights}, so one number fills each"] * bool(weights),
    ]


def describe_overflows(overflows: Sequence[Overflow]) -> list[str]:
    """Warnings of overflows, which later ops may hide so that the outputs look sound and are not."""
    lines = []
    for each in overflows[:OVERFLOWS_SHOWN]:
        what = f"{'the constant ' * each['constant']}{each['tensor']!r}"
        how = "overflows" if each["magnitude"] > 1 else "underflows"
        where = f" at node {some(map(repr, each['nodes']), limit=3)}" if each["nodes"] else ""
        size = f"{counted(each['count'], 'value')} of up to {each['magnitude']:.6g}"
        lines.append(f"{what} {how} {each['dtype']}{where}: {size}")
    if more := overflows[OVERFLOWS_SHOWN:]:
        lines.append(f"and {counted(len(more), 'more tensor')}, which --json lists")
    return lines


def _placeholders(model: Model) -> list[str]:
    """The weights that fills stand for, if they are most of the model. Real ones have a few, such as a zero state."""
    pending = [*model.weights, *(model.plan.weights if isinstance(model, DynamicModel) else ())]
    leaves: dict[Weight, None] = {}
    seen: set[Weight] = set()
    while pending:
        if (weight := pending.pop()) not in seen:
            seen.add(weight)
            pending += weight.operands
            if not weight.operands and is_float(weight.type.dtype) and weight.type.size > 1:
                leaves[weight] = None
    filled = {each.source.stands_for: each.type.size for each in leaves if isinstance(each.source, Fill)}
    filled.pop("", None)
    stored = sum(each.type.size for each in leaves if not isinstance(each.source, Fill))
    return list(reversed(filled)) if sum(filled.values()) > stored else []


def updated_variables(model: Model) -> list[str]:
    written = {operand.region for task in model.tasks() if isinstance(task, DataTask) for operand in task.writes}
    return [each.name for at, each in enumerate(model.program.regions) if each.role is Role.VARIABLE and at in written]


def not_finite(tensors: Iterable[tuple[int, str, Any]]) -> tuple[dict[str, list[int]], list[int]]:
    """The tensors with NaN or infinite values, and the ranks they are on. Each is given with its rank and name.

    Each has the number of such values and its size, on the rank with the most.
    """
    counts: dict[str, list[int]] = {}
    ranks: set[int] = set()
    for rank, given, value in tensors:
        arrays: Mapping[str, Any] = flattened({given: value})
        for name, array in arrays.items():
            if (is_float(array.dtype) or array.dtype.kind == "c") and (count := int(np.sum(~np.isfinite(array)))):
                counts[name] = max(counts.get(name, []), [count, array.size])
                ranks.add(rank)
    return counts, sorted(ranks)
