"""What a user may ask of the streams: labels, groups, side streams, notifies and super kernels."""

import numpy as np
import pytest

import npulab
from npulab.api.options import read_options
from npulab.compiler.build.jobs.aliases import find_aliases
from npulab.compiler.build.jobs.job import make_jobs
from npulab.compiler.build.schedule import fastest_schedule
from npulab.simulator.program.tasks import Kernel, Signal
from tests.support.builds import STREAM_POLICIES, data_tasks, lanes
from tests.support.devices import device_with
from tests.support.streams import chain, compiled, step_ns, waits

BOTH = pytest.mark.parametrize("policy", ["auto", "engine"])
REDUCED = """
    x = Input(type=f32[64])
    a = Relu(x)
    r = AllReduce(a, groups=((0, 1),))
    u = Neg(r)
    return u
"""
WITH_A_COPY = """
    x = Input(type=f32[64])
    a = Relu(x)
    b = Neg(a)
    c = Copy(b)
    d = Abs(c)
    e = Tanh(d)
    f = Neg(e)
    return f
"""


@BOTH
def test_each_label_is_one_stream_that_runs_nothing_else(policy):
    model = compiled(chain(6), policy, labels={"v[14]": "p", "v2": "q"})
    assert lanes(model) == [["v0", "v3", "v5"], ["v1", "v4"], ["v2"]]
    assert npulab.run(model, {"x": np.int32([1, 2])}, jitter=0).outputs["v5"].tolist() == [7, 14]


@BOTH
def test_a_label_outranks_engines_and_groups(policy):
    assert lanes(compiled(REDUCED, policy, labels={"[ru]": "p"}, groups={"u": "g"})) == [["a"], ["r", "u"]]


def test_ranks_that_put_their_collectives_on_different_streams_still_meet():
    text = """
        x = Input(type=f32[64])
        z = Input(type=f32[8])
        first = AllReduce(x, groups=((0, 1),))
        second = AllReduce(z, groups=((0, 1),))
        return first, second
    """
    models = [compiled(text, labels={name: "own"}) for name in ("first", "second")]
    assert npulab.check(models).violations == ()


@BOTH
def test_the_members_of_a_group_that_would_share_a_stream_move_to_a_new_one(policy):
    assert sorted(lanes(compiled(chain(4), policy, groups={"v[03]": "g"}))) == [["v0", "v3"], ["v1", "v2"]]
    assert sorted(lanes(compiled(REDUCED, policy, groups={"*": "g"}))) == [["a", "u"], ["r"]]


@BOTH
def test_a_node_can_stay_with_its_only_producer(policy):
    model = compiled(chain(4), policy, labels={"v1": "p"}, with_producer=["v2"])
    assert lanes(model) == [["v0", "v3"], ["v1", "v2"]]


@pytest.mark.parametrize("policy", STREAM_POLICIES)
def test_side_streams_and_their_signals_come_last_and_equal_keys_share_one(policy):
    attached = {"v0": {"key": "p"}, "v2": {"key": "p"}, "v4": {"key": "q", "signal": "notify"}}
    model = compiled(chain(5), policy, attached=attached)
    assert lanes(model) == [["v1", "v3"], ["v0", "v2"], ["v4"]]
    assert {"v0 -> v1", "v1 -> v2", "v2 -> v3", "model start -> v0"} <= waits(model).keys()
    assert waits(model, Signal.NOTIFY).keys() == {"v3 -> v4", "v4 -> bp end"}
    assert npulab.run(model, {"x": np.int32([1, 2])}, steps=2).outputs["v4"].tolist() == [6, 12]


def test_the_events_of_a_side_stream_are_numbered_after_the_others():
    ids = waits(compiled(chain(5), "engine", labels={"v3": "p"}, attached={"v1": {"key": "side"}}))
    assert sorted(ids, key=ids.get)[-2:] == ["v0 -> v1", "v1 -> v2"]


@BOTH
def test_notifies_stand_in_for_events_except_at_side_streams_and_splits(policy):
    directives = {"labels": {"v1": "p"}, "attached": {"v3": {"key": "side"}}, "signal": "notify"}
    model = compiled(chain(50), policy, device_with(task_slots=64), **directives)
    assert waits(model, Signal.NOTIFY).keys() == {"v0 -> v1", "v1 -> v2"}
    assert waits(model).keys() == {"v2 -> v3", "v3 -> v4", "stream 0 -> stream 3"}
    assert npulab.run(model, {"x": np.int32([1, 2])}, steps=2).outputs["v49"].tolist() == [51, 102]


@pytest.mark.parametrize(
    ("policy", "directives", "message"),
    [
        ("single", {"labels": {"b": "p"}}, "'b' has the stream label 'p', but --streams single allows only one"),
        ("auto", {"labels": {"z*": "p"}}, r"streams.labels names 'z\*', which matches nothing"),
        ("auto", {"labels": {"a": ""}}, "streams.labels.a"),
        ("engine", {"per_engine": {"ai_core": 0}}, "streams.per_engine.ai_core"),
        ("engine", {"per_engine": {"collective": 2}}, "streams.per_engine.collective"),
        ("auto", {"signal": "flag"}, "streams.signal"),
        ("auto", {"super_kernels": {"*": "s"}, "unsupported": "abort"}, "'s' cannot hold 'c', which runs on the copy"),
    ],
)
def test_a_wish_that_cannot_be_met_is_an_error(policy, directives, message):
    with pytest.raises(npulab.InputError, match=message):
        compiled(WITH_A_COPY, policy, **directives)


@pytest.mark.parametrize(
    ("directives", "launches_saved"),
    [
        pytest.param({"super_kernels": {"[def]": "s"}}, 2, id="one scope"),
        pytest.param({"super_kernels": {"[ab]": "s", "[de]": "t", "f": "u"}}, 2, id="three scopes"),
        pytest.param({"super_kernels": {"[df]": "s"}}, 0, id="not consecutive"),
        pytest.param({"super_kernels": {"*": "s"}}, 3, id="cut"),
        pytest.param({"super_kernels": {"[a-c]": "s", "[de]": "t"}, "unsupported": "bypass"}, 1, id="bypass"),
    ],
)
@pytest.mark.parametrize("policy", STREAM_POLICIES)
def test_consecutive_members_of_a_super_kernel_share_one_launch(policy, directives, launches_saved):
    plain, fused = compiled(WITH_A_COPY, policy), compiled(WITH_A_COPY, policy, **directives)
    assert step_ns(plain) - step_ns(fused) == launches_saved * plain.device.costs.kernel_launch_ns


def test_signals_do_not_cut_a_super_kernel():
    plain, fused = (compiled(chain(3), labels={"v1": "p"}, super_kernels=scopes) for scopes in ({}, {"v[02]": "s"}))
    assert step_ns(plain) - step_ns(fused) == plain.device.costs.kernel_launch_ns


def test_members_keep_their_names_addresses_and_results_through_a_saved_model(tmp_path):
    compiled(WITH_A_COPY, super_kernels={"*": "s"}).save(tmp_path / "fused.npum")
    plain, fused = compiled(WITH_A_COPY), npulab.compile(tmp_path / "fused.npum")
    assert {task.super_kernel for task in data_tasks(fused).values() if isinstance(task, Kernel)} == {"s"}
    apart, joined = npulab.run(plain), npulab.run(fused)
    assert joined.tasks["name"] == apart.tasks["name"]
    assert joined.accesses == apart.accesses
    np.testing.assert_array_equal(joined.outputs["f"], apart.outputs["f"])


@pytest.mark.parametrize(
    ("policy", "directives", "reason"),
    [
        ("auto", {"labels": {"r": "a"}}, "its label 'a'"),
        ("engine", {"groups": {"r": "g"}}, "its parallel group 'g'"),
        ("single", {"attached": {"r": {"key": "k"}}}, "side stream 'k'"),
        ("engine", {"with_producer": ["r"]}, "its producer 'a'"),
        ("engine", {}, "collectives have a stream of their own"),
        ("single", {}, "only one stream"),
    ],
)
def test_the_plan_says_why_a_job_is_on_its_stream(policy, directives, reason):
    graph, device = npulab.parse_graph(REDUCED), device_with()
    jobs = make_jobs(graph, find_aliases(graph), device)
    options = read_options({"streams": policy, "directives": {"streams": directives}}).build_options()
    plan = fastest_schedule(jobs, device, options).plan
    assert reason in {job.name: plan.why(job) for job in jobs.order}["r"]
