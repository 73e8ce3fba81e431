"""Why a task of a compiled model has its stream, waits and addresses."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import takewhile
from typing import Any, TypeGuard

from npulab.compiler.frontend.onnx.wiring import node_name
from npulab.compiler.model import DynamicModel, Model, StaticModel
from npulab.profiling.render.text.sections import laid_out
from npulab.profiling.render.text.tasks import place_of
from npulab.profiling.render.text.variants import node_facts
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tasks import (
    DataTask,
    Jump,
    Label,
    Operand,
    Program,
    Role,
    Task,
    Wait,
    accesses,
)
from npulab.simulator.trace import ENTRY
from npulab.simulator.units import format_bytes

_HOMES = {
    Role.WEIGHTS: "it is a weight",
    Role.VARIABLE: "it is a variable, kept by name",
    Role.INPUTS: "it is the caller's input buffer",
    Role.OUTPUTS: "it is the caller's output buffer, written with no copy",
}


def explain(model: Model, name: str) -> list[dict[str, Any]]:
    """For each task that has the name, stands for a node of that name, or writes a tensor of that name."""
    dynamic = model.plan.nodes if isinstance(model, DynamicModel) else []
    found = [
        _explained(variant, number, position) | ({"in": title} if title else {})
        for title, variant in model.variants.items()
        for number, stream in enumerate(variant.program.streams)
        for position, task in enumerate(stream)
        if name in _names(task) or name in (each.tensor for each in _results(stream, task))
    ]
    found += [node_facts(step) for step in dynamic if name in (node_name(step.node), *step.node.output)]
    if not found:
        names = {known for task in model.tasks() for known in _names(task)}
        names.update(node_name(step.node) for step in dynamic)
        near = get_close_matches(name, sorted(names))
        hint = f"did you mean {some(map(repr, near))}?" if near else "`--tasks` lists those that do"
        raise InputError(f"no task runs {name!r}: a view, a constant and dead code have none; {hint}")
    return found


def _is_decision(task: Task) -> TypeGuard[Jump]:
    """The jump that chooses a branch or a trip stands for its whole node."""
    return isinstance(task, Jump) and task.index is not None


def _names(task: Task) -> tuple[str, ...]:
    return (task.name, *task.nodes) if isinstance(task, DataTask) or _is_decision(task) else ()


def _results(stream: Sequence[Task], task: Task) -> Sequence[Operand]:
    """Those of a loop are what its last label names. A branch's are written by the tasks of its bodies."""
    if _is_decision(task):
        return next((each.writes for each in stream if isinstance(each, Label) and each.name == task.name), ())
    return task.writes if isinstance(task, DataTask) else ()


def describe_explained(facts: dict[str, Any]) -> str:
    if "reason" in facts:
        return f"{facts['node']}: {facts['op']}\n  dynamic     {facts['reason']}"
    sections = {
        "in": [facts["in"]] if "in" in facts else [],
        "stands for": [some(facts["nodes"], limit=12)] if facts["nodes"] not in ([], [facts["task"]]) else [],
        "runs": facts["runs"],
        "decides": facts["decides"],
        "stream": [f"{facts['stream']}: {facts['stream_reason']}"],
        "waits": facts["waits"] or ["none"],
        "addresses": facts["addresses"],
    }
    return laid_out(f"{facts['task']}: {facts['op']}", list(sections.items()))


def _explained(model: StaticModel, number: int, position: int) -> dict[str, Any]:
    program = model.program
    task = program.streams[number][position]
    assert isinstance(task, DataTask | Jump)
    results = _results(program.streams[number], task)
    return {
        "task": task.name,
        "op": task.op if isinstance(task, DataTask) else "loop" if task.loop else "branch",
        "nodes": list(task.nodes),
        "runs": list(_conditions(model, task.name)),
        "decides": list(_choices(model, task)) if isinstance(task, Jump) else [],
        "stream": number,
        "stream_reason": model.stream_reasons[task.name],
        "waits": list(_waits(program, number, position, task)),
        "addresses": [line for operand in results for line in _address(model, task, operand)],
    }


def _conditions(model: Model, name: str) -> Iterator[str]:
    """For each body that holds the task, from the outermost inward."""
    holders = (task for task in model.tasks() if _is_decision(task) and name.startswith(f"{task.name}/"))
    for holder in sorted(holders, key=lambda jump: len(jump.name)):
        slot = name.removeprefix(f"{holder.name}/").partition("/")[0]
        if holder.loop and slot in ("cond", "body"):
            yield f"in each trip of {holder.name!r}" + (", and once more to end it" if slot == "cond" else "")
        elif f"{holder.name}/{slot}" in _targets(model, holder):
            yield f"only if {holder.name!r} takes its {slot}"


def _targets(model: Model, jump: Jump) -> list[str]:
    names = {task.label: task.name for task in model.tasks() if isinstance(task, Label)}
    return [names[label] for label in jump.labels]


def _choices(model: Model, jump: Jump) -> Iterator[str]:
    assert jump.index
    if jump.loop:
        yield f"on the device: another trip as long as {jump.index.tensor!r} is not 0"
    else:
        *slots, last = (target.removeprefix(f"{jump.name}/") for target in _targets(model, jump))
        cases = "".join(f"{slot} if {jump.index.tensor!r} is {index}, " for index, slot in enumerate(slots))
        yield f"on the device: {cases}else {last}"


def _waits(program: Program, number: int, position: int, task: DataTask | Jump) -> Iterator[str]:
    """Each task that it must follow, and what makes it."""
    stream, entry = program.streams[number], task.name + (ENTRY if isinstance(task, Jump) else "")
    if isinstance(task, Jump):
        position = next(at for at, each in enumerate(stream) if isinstance(each, Label) and each.name == entry)
    earlier = takewhile(lambda each: not isinstance(each, DataTask | Label), reversed(stream[:position]))
    waits = [each for each in earlier if isinstance(each, Wait)]
    homes = {
        each.name: (home, each)
        for home, tasks in enumerate(program.streams)
        for each in tasks
        if isinstance(each, DataTask) or _is_decision(each)
    }
    if number in program.dormant and not any(map(_names, stream[:position])):
        yield f"for stream {number} to be activated"
    for need in (before for before, after in program.edges if after == entry):
        home, source = homes[need]
        wait = next((wait for wait in waits if _is_for(wait, need, task.name)), None)
        if wait:
            waits.remove(wait)
        how = f"{wait.signal} {wait.id} from stream {home}" if wait else "stream order"
        how = how if wait or home == number else f"other events, which already cover stream {home}"
        yield f"for {need!r}, {_edge_reason(program, source, task)}: by {how}"
    for wait in reversed(waits):
        awaited, _, _ = wait.name.partition(" -> ")
        reason = ", to reuse bytes within the memory limit" if awaited in homes else ""
        yield f"for {awaited!r}{reason}: by {wait.signal} {wait.id}"


def _is_for(wait: Wait, need: str, task: str) -> bool:
    """In a body, only the first of the two names has the body's before it."""
    awaited, _, waiter = wait.name.partition(" -> ")
    return awaited == need and f"/{task}".endswith(f"/{waiter}")


def _edge_reason(program: Program, source: DataTask | Jump, task: DataTask | Jump) -> str:
    (_, written), (reads, _) = _operands(program, source), _operands(program, task)
    read = {part.tensor for operand in reads for part in operand.parts or (operand,)}
    shared = dict.fromkeys(repr(operand.tensor) for operand in written if operand.tensor in read)
    return f"which writes {some(shared, limit=2)}" if shared else "which must come first"


def _operands(program: Program, task: DataTask | Jump) -> tuple[Sequence[Operand], Sequence[Operand]]:
    """What it reads and writes. For a branch or loop, what any of its tasks does."""
    if isinstance(task, DataTask):
        return task.reads, task.writes
    tasks = (each for stream in program.streams for each in stream if isinstance(each, DataTask | Label | Jump))
    own = [accesses(each) for each in tasks if f"{each.name}/".startswith(f"{task.name}/")]
    return [read for reads, _ in own for read in reads], [write for _, writes in own for write in writes]


def _address(model: Model, task: DataTask | Jump, operand: Operand) -> Iterator[str]:
    program = model.program
    yield f"{place_of(program, operand)}, {format_bytes(operand.type.nbytes)}"
    reads = task.reads if isinstance(task, DataTask) else ()
    beneath = [repr(read.tensor) for read in reads if _overlap(read, operand)]
    sharers = _sharers(list(model.tasks()), operand)
    if beneath:
        yield f"  in place, over its input {some(beneath)}"
    if reason := _HOMES.get(program.regions[operand.region].role):
        yield f"  {reason}"
    elif sharers:
        listed = some(map(repr, sharers), limit=4)
        yield f"  --memory {model.options.memory} gives these bytes at other times to {listed}"
    else:
        yield "  no other tensor uses these bytes"


def _sharers(tasks: Sequence[Task], operand: Operand) -> list[str]:
    writes = (write for task in tasks if isinstance(task, DataTask) for write in task.writes)
    return list(
        dict.fromkeys(each.tensor for each in writes if each.tensor != operand.tensor and _overlap(each, operand))
    )


def _overlap(one: Operand, other: Operand) -> bool:
    apart = one.offset + one.type.nbytes <= other.offset or other.offset + other.type.nbytes <= one.offset
    return one.region == other.region and not apart
