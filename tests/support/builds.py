"""Models for the builder's and the runtime's tests, and ways to look at what they compile to."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

import npulab
from npulab.simulator.program.tasks import DataTask, Record, Signal, Wait
from tests.support.onnx_models import floats, onnx_model

STREAM_POLICIES = ("auto", "engine", "single")
MEMORY_POLICIES = ("packed", "blocks", "unshared")


def unoptimised(source, **options):
    """Compiled with a task for each node and no trade of time for memory, to test streams and memory alone."""
    return npulab.compile(source, **{"disable_passes": "all", "memory_limit": "none"} | options)


def branching_model(rows=4):
    """Two independent towers on one input, with weights large enough to be stored, mapped and left unread."""
    return onnx_model(
        f"""towers (float[{rows},64] x) => (float[{rows},64] y) {{
            a = MatMul(x, w)
            b = Relu(a)
            c = MatMul(b, v)
            d = Tanh(x)
            e = Mul(d, scale)
            f = Softmax(e)
            g = Add(c, f)
            y = Add(g, a)
        }}""",
        w=floats(64, 64),
        v=floats(64, 64, seed=1),
        scale=floats(64),
    )


# Every op keeps a square's shape and its values small. A cast to double sends its readers to the CPU engine.
_STEPS = (
    "{out} = Tanh({a})",
    "{out} = Sub({a}, {b})",
    "{out} = Max({a}, {b})",
    "{out} = Transpose({a})",
    "{out}_p = MatMul({a}, {b})\n{out} = Softmax({out}_p)",
    "{out}_c = Concat<axis=0>({a}, {b})\n{out}_r = ReduceMax({out}_c, first)\n{out} = Sub({a}, {out}_r)",
    "{out}_f = Flatten<axis=0>({a})\n{out} = Reshape({out}_f, square)",
    "{out}_d = Cast<to=11>({a})\n{out}_n = Neg({out}_d)\n{out} = Cast<to=1>({out}_n)",
)
SIDE = 16


@st.composite
def tangled_models(draw):
    """An ONNX model whose nodes read any earlier values, on all three engines, and which returns some of them."""
    values, lines = ["x", "z"], []
    for index in range(draw(st.integers(3, 14))):
        a, b = (draw(st.sampled_from(values)) for _ in range(2))
        lines.append(draw(st.sampled_from(_STEPS)).format(out=f"v{index}", a=a, b=b))
        values.append(f"v{index}")
    outputs = sorted({*values[-3:], *draw(st.lists(st.sampled_from(values[2:]), max_size=3))})

    def declared(names):
        return ", ".join(f"float[{SIDE},{SIDE}] {name}" for name in names)

    body = "\n".join(lines)
    return onnx_model(
        f"tangle ({declared('xz')}) => ({declared(outputs)}) {{ {body} }}", first=[0], square=np.array([SIDE, SIDE])
    )


def data_tasks(model):
    """The kernels, copies and collectives on the device, by name."""
    return {task.name: task for stream in model.program.streams for task in stream if isinstance(task, DataTask)}


def op_types(model):
    return [task.op for task in data_tasks(model).values()]


def stream_of(model):
    return {name: stream for stream, names in enumerate(lanes(model)) for name in names}


def lanes(model):
    """The names of the data tasks on each stream."""
    return [[task.name for task in stream if isinstance(task, DataTask)] for stream in model.program.streams]


def events(model):
    """The names of the events, each of which says what it orders."""
    return [task.name for task in model.tasks() if isinstance(task, Wait) and task.signal is Signal.EVENT]


def without_event(model, name, kinds=(Record, Wait)):
    assert name in events(model)
    return with_tasks(model, lambda task: None if isinstance(task, kinds) and task.name == name else task)


def spans(run, *names):
    """The nanoseconds in which each of those data tasks last ran."""
    found = {task["name"]: range(task["start_ns"], task["end_ns"]) for task in run.tasks.to_pylist() if task["op"]}
    return [found[name] for name in names]


def with_tasks(model, change):
    """With what `change` gives for each of the device's tasks, if anything."""
    streams = tuple(tuple(filter(None, map(change, stream))) for stream in model.program.streams)
    return replace(model, program=replace(model.program, streams=streams))


def ran(run, kind=None, **columns):
    """The names of a run's tasks that have those values."""
    wanted = (columns | {"kind": kind}) if kind else columns
    return [task["name"] for task in run.tasks.to_pylist() if wanted.items() <= task.items()]


def host_waits(run):
    """The values that the host of a dynamic run waited for before the step ended."""
    waits = ran(run, "event_wait", stream=-1)
    return [name.removeprefix("value of ") for name in waits if name != "done"]


def copies_in_step(run):
    """Between the host and the device, apart from the model's inputs and outputs."""
    step = run.steps.to_pylist()[-1]
    copies = (task for task in run.tasks.to_pylist() if task["op"] == "HostCopy")
    return [task["name"] for task in copies if step["start_ns"] <= task["start_ns"] < step["end_ns"]]
