"""A step's communication, by mesh axis."""

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from npulab.compiler.parallel.mesh import Axis
from npulab.profiling.run.collectives import TimedCollective, collectives_in
from npulab.profiling.run.steps import least_hidden, step_trace
from npulab.simulator.program.tasks import LogId
from npulab.simulator.trace import last_step
from npulab.simulator.trace.rows import Kind, task_rows


class AxisTraffic(NamedTuple):
    """An axis's exchanges in the last step, on the rank that hides the least of them."""

    step: dict[str, Any]
    """That rank's row of the step trace, had there been no other axis."""
    collectives: list[TimedCollective]


def traffic_by_axis(tasks: pa.Table) -> dict[str, AxisTraffic]:
    """The axes that have any, in the mesh's order. Two may be exposed at once, so their times need not add up."""
    tasks = last_step(tasks)
    named = tasks.filter(pc.field("kind") == Kind.COLLECTIVE)["axis"].unique().drop_null().to_pylist()
    is_reduce_mark = (pc.field("log_id") >= LogId.ALL_REDUCE.start) & (pc.field("log_id") < LogId.ALL_REDUCE.stop)
    unmarked = tasks.filter(pc.field("log_id").is_null() | ~is_reduce_mark)
    found = {}
    for axis in [*(each.value for each in Axis if each in named), *sorted(set(named).difference(Axis))]:
        own = unmarked.filter(pc.field("group").is_null() | (pc.field("axis") == axis))
        if step := least_hidden(step_trace(own)):
            rows = own.filter((pc.field("rank") == step["rank"]) & pc.field("group").is_valid())
            found[axis] = AxisTraffic(step, list(collectives_in(task_rows(rows))))
    return found
