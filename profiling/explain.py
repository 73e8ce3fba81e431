"""A compiled model's tasks as text: all of them, or one with the reasons for its stream, waits and addresses."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import takewhile
from typing import Any

from npulab.compiler.model import Model
from npulab.simulator.errors import InputError, some
from npulab.simulator.tasks import DataTask, Mark, Operand, Program, Record, Role, Task, Wait
from npulab.simulator.units import format_bytes

_LISTED_WRITES = 2
_HOMES = {
    Role.WEIGHTS: "it is a weight",
    Role.VARIABLE: "it is a variable, kept by name",
    Role.INPUTS: "it is the caller's input buffer",
    Role.OUTPUTS: "it is the caller's output buffer, written with no copy",
}


def task_listing(model: Model) -> dict[str, list[str]]:
    program = model.program
    streams = {f"stream {number}": tasks for number, tasks in enumerate(program.streams)}
    host = (*program.feed, *program.collect)
    return {name: [_line(program, task) for task in tasks] for name, tasks in ({"host": host} | streams).items()}


def _line(program: Program, task: Task) -> str:
    match task:
        case DataTask():
            writes = "".join(f" -> {_place(program, operand)}" for operand in task.writes[:_LISTED_WRITES])
            return f"{task.op} {task.name!r}{writes}" + " ..." * (len(task.writes) > _LISTED_WRITES)
        case Record() | Wait():
            return f"{task.kind} {task.signal} {task.id} ({task.name})"
        case Mark():
            return f"mark {task.log_id} ({task.name})"
    return task.kind


def _place(program: Program, operand: Operand) -> str:
    region = program.regions[operand.region]
    return f"{operand.tensor} {operand.type} at {region.pool}:{region.role}+{operand.offset}"


def explain(model: Model, name: str) -> list[dict[str, Any]]:
    """For each task that has the name, stands for a node of that name, or writes a tensor of that name."""
    found = [
        _explained(model, number, position)
        for number, stream in enumerate(model.program.streams)
        for position, task in enumerate(stream)
        if isinstance(task, DataTask) and name in (task.name, *task.nodes, *(each.tensor for each in task.writes))
    ]
    if not found:
        names = {known for task in model.tasks() if isinstance(task, DataTask) for known in (task.name, *task.nodes)}
        near = get_close_matches(name, sorted(names))
        hint = f"did you mean {some(map(repr, near))}?" if near else "`--tasks` lists those that do"
        raise InputError(f"no task runs {name!r}: a view, a constant and dead code have none; {hint}")
    return found


def describe_explained(facts: dict[str, Any]) -> str:
    sections = {
        "stands for": [some(facts["nodes"], limit=12)] if facts["nodes"] not in ([], [facts["task"]]) else [],
        "stream": [f"{facts['stream']}: {facts['stream_reason']}"],
        "waits": facts["waits"] or ["none"],
        "addresses": facts["addresses"],
    }
    lines = (
        f"  {'' if n else heading:<11} {line}" for heading, body in sections.items() for n, line in enumerate(body)
    )
    return "\n".join([f"{facts['task']}: {facts['op']}", *lines])


def _explained(model: Model, number: int, position: int) -> dict[str, Any]:
    program = model.program
    task = program.streams[number][position]
    assert isinstance(task, DataTask)
    return {
        "task": task.name,
        "op": task.op,
        "nodes": list(task.nodes),
        "stream": number,
        "stream_reason": model.stream_reasons[task.name],
        "waits": list(_waits(program, number, position, task)),
        "addresses": [line for operand in task.writes for line in _address(model, task, operand)],
    }


def _waits(program: Program, number: int, position: int, task: DataTask) -> Iterator[str]:
    """Each task that it must follow, and what makes it."""
    earlier = reversed(program.streams[number][:position])
    waits = [each for each in takewhile(lambda each: not isinstance(each, DataTask), earlier) if isinstance(each, Wait)]
    homes = {
        each.name: (home, each)
        for home, stream in enumerate(program.streams)
        for each in stream
        if isinstance(each, DataTask)
    }
    needs = [before for before, after in program.edges if after == task.name]
    for need in needs:
        home, source = homes[need]
        wait = next((wait for wait in waits if wait.name == f"{need} -> {task.name}"), None)
        if wait:
            waits.remove(wait)
        how = f"{wait.signal} {wait.id} from stream {home}" if wait else "stream order"
        how = how if wait or home == number else f"other events, which already cover stream {home}"
        yield f"for {need!r}, {_edge_reason(source, task)}: by {how}"
    for wait in reversed(waits):
        awaited, _, _ = wait.name.partition(" -> ")
        reason = ", to reuse bytes within the memory limit" * (awaited in homes)
        yield f"for {awaited!r}{reason}: by {wait.signal} {wait.id}"


def _edge_reason(source: DataTask, task: DataTask) -> str:
    read = {part.tensor for operand in task.reads for part in operand.parts or (operand,)}
    shared = [repr(operand.tensor) for operand in source.writes if operand.tensor in read]
    return f"which writes {some(shared, limit=2)}" if shared else "which must come first"


def _address(model: Model, task: DataTask, operand: Operand) -> Iterator[str]:
    program = model.program
    yield f"{_place(program, operand)}, {format_bytes(operand.type.nbytes)}"
    beneath = [repr(read.tensor) for read in task.reads if _overlap(read, operand)]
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
