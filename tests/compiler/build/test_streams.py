"""Which stream each task goes to, the events between streams, and how long streams are split."""

from itertools import pairwise

import numpy as np
import pytest

import npulab
from npulab.compiler.build.events import insert_events
from npulab.compiler.build.marks import MarkedPlan
from npulab.compiler.build.splitting import split_streams
from npulab.simulator.tasks import Mark, Record, Signal, Wait
from tests.support.builds import events, lanes, unoptimised
from tests.support.devices import device_with

REDUCE_BESIDE_COMPUTE = """
    x = Input(type=f32[64])
    a = Relu(x)
    r = AllReduce(a, groups=((0, 1),), bucket={bucket})
    b = Tanh(x, after=a)
    u = Neg(r)
    return b, u
"""
CUBE_BESIDE_VECTOR = """
    x = Input(type=f16[1024,1024])
    m = MatMul(x, x)
    v = Erf(x)
    n = MatMul(m, x)
    w = Erf(v)
    y = Add(n, w)
    return y
"""


def compiled(text, **options):
    return unoptimised(npulab.parse_graph(text), **options)


def kept_events(streams, edges, minimal):
    """Entries are letters that run in alphabetical order, and an edge is two of them."""
    stream = {entry: number for number, entries in enumerate(streams) for entry in entries}
    needs = {entry: [source for source, target in edges if target == entry] for entry in stream}
    schedule = insert_events(MarkedPlan(tuple(sorted(stream)), stream, needs, {}, {}), minimal=minimal)
    return sorted(source + target for target, sources in schedule.waits.items() for source in sources)


@pytest.mark.parametrize(
    ("streams", "edges", "baseline", "ours"),
    [
        pytest.param(["ab"], ["ab"], [], [], id="within a stream"),
        pytest.param(["a", "b"], ["ab"], ["ab"], ["ab"], id="between streams"),
        pytest.param(["a", "bc"], ["ab", "ac"], ["ab"], ["ab"], id="only the earliest wait stays"),
        pytest.param(["ab", "c"], ["ac", "bc"], ["bc"], ["bc"], id="only the latest signal stays"),
        pytest.param(["ab", "cd"], ["ad", "bc"], ["ad", "bc"], ["bc"], id="crossing"),
        pytest.param(["a", "b", "c"], ["ab", "bc", "ac"], ["ab", "ac", "bc"], ["ab", "bc"], id="transitive"),
        pytest.param(["ab", "cd"], ["ac", "bd"], ["ac", "bd"], ["ac", "bd"], id="parallel"),
    ],
)
def test_an_event_stays_only_if_no_other_implies_it(streams, edges, baseline, ours):
    assert kept_events(streams, edges, minimal=False) == baseline
    assert kept_events(streams, edges, minimal=True) == ours


@pytest.mark.parametrize(
    ("bucket", "expected"),
    [(False, [["a", "b", "u"], ["r"]]), (True, [["a", "b"], ["r"], ["u"]])],
    ids=["plain", "gradients"],
)
def test_a_collective_has_its_own_stream_and_what_follows_gradients_moves_aside(bucket, expected):
    model = compiled(REDUCE_BESIDE_COMPUTE.format(bucket=bucket), streams="engine")
    assert sorted(lanes(model)) == expected
    between_nodes = [name for name in events(model) if set(name.split(" -> ")) <= set("abru")]
    assert sorted(between_nodes) == ["a -> r", "r -> u"]


@pytest.mark.parametrize(
    "text", [REDUCE_BESIDE_COMPUTE.format(bucket=True), CUBE_BESIDE_VECTOR], ids=["reduce", "cube"]
)
def test_the_single_policy_needs_no_event(text):
    counts = compiled(text, streams="single").counts
    assert (counts["streams"], counts["events"]) == (1, 0)


def test_cube_and_vector_branches_share_a_stream_by_engine_and_overlap_with_auto():
    engine, auto = (compiled(CUBE_BESIDE_VECTOR, streams=policy) for policy in ("engine", "auto"))
    assert lanes(engine) == [["m", "v", "n", "w", "y"]]
    assert sorted([name for name in lane if name != "y"] for lane in lanes(auto)) == [["m", "n"], ["v", "w"]]
    serial, overlapped = (npulab.run(model, timing_only=True).summary["step_ns"] for model in (engine, auto))
    assert overlapped < serial


def test_an_alternating_chain_stays_on_one_stream():
    text = "x = Input(type=f16[512,512])\na = MatMul(x, x)\nb = Erf(a)\nc = MatMul(b, x)\nd = Erf(c)\nreturn d"
    assert lanes(compiled(text)) == [["a", "b", "c", "d"]]


def test_a_cpu_kernel_joins_its_producer_unless_it_would_hold_up_other_work():
    text = """
        x = Input(type=f32[64])
        a = Relu(x)
        cpu = Cast(a, to=f64)
        b = Tanh({})
        return cpu, b
    """
    assert lanes(compiled(text.format("x"), streams="engine")) == [["a", "cpu", "b"]]
    assert lanes(compiled(text.format("a"), streams="engine")) == [["a", "b"], ["cpu"]]


def test_events_are_numbered_without_gaps_and_each_has_one_record_and_one_wait():
    model = compiled(CUBE_BESIDE_VECTOR)
    for kind in (Record, Wait):
        ids = sorted(task.id for task in model.tasks() if isinstance(task, kind) and task.signal is Signal.EVENT)
        assert ids == list(range(model.counts["events"])) != []


@pytest.mark.parametrize(("limit", "resource"), [({"streams": 1}, "2 streams"), ({"events": 1}, "2 events")])
def test_a_device_limit_fails_the_baseline_with_need_and_limit_and_auto_keeps_within_it(limit, resource):
    text, device = REDUCE_BESIDE_COMPUTE.format(bucket=False), device_with(**limit)
    with pytest.raises(npulab.InputError, match=f"needs {resource}, but 910B2 has 1; try --streams single"):
        compiled(text, streams="engine", device=device)
    assert compiled(text, device=device).counts["streams"] == 1


def test_a_stream_is_cut_where_its_slots_run_out_and_one_event_links_each_pair_of_parts():
    nodes = [Mark(number) for number in range(150)]
    streams, added = split_streams([[[node] for node in nodes]], task_slots=100, events=0, loops=False)
    assert [[task for task in stream if task in nodes] for stream in streams] == [
        nodes[:73],
        nodes[73:146],
        nodes[146:],
    ]
    assert added == 2
    for event, (earlier, later) in enumerate(pairwise(streams)):
        assert [(task.kind, task.id) for task in (earlier[-1], later[0])] == [("record", event), ("wait", event)]


def test_a_wait_for_an_event_takes_two_slots_and_stays_with_its_node():
    bundles = [[Wait(Signal.EVENT, number), Mark(number)] for number in range(30)]
    streams, _ = split_streams([bundles], task_slots=100, events=30, loops=False)
    assert [sum(isinstance(task, Mark) for task in stream) for stream in streams] == [73 // 3, 30 - 73 // 3]


def test_a_chain_of_thousands_of_nodes_is_split_and_keeps_its_order():
    length = 4200
    steps = [f"v{n + 1} = {'Sub' if n % 2 else 'Add'}(x, v{n})" for n in range(length)]
    model = compiled("\n".join(["x = Input(type=i32[2])", "v0 = Input(type=i32[2])", *steps, f"return v{length}"]))
    x, start = np.int32([1, 2]), np.int32([30, 40])
    expected = start
    for n in range(length):
        expected = x - expected if n % 2 else x + expected
    run = npulab.run(model, {"x": x, "v0": start}, jitter=0)
    assert run.outputs[f"v{length}"].tolist() == expected.tolist()
    assert run.summary["violations"] == []
    assert [name for lane in lanes(model) for name in lane] == [f"v{n + 1}" for n in range(length)]
    assert (model.counts["streams"], model.counts["events"]) == (3, 2)
    assert max(map(len, model.program.streams)) <= model.device.limits.task_slots
