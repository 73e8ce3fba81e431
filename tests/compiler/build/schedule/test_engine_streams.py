"""The `engine` baseline: partitions of one engine each, and the streams that they take."""

import pytest

import npulab
from npulab.compiler.build.jobs.aliases import find_aliases
from npulab.compiler.build.jobs.job import make_jobs
from npulab.compiler.build.schedule.partitions import find_partitions
from tests.support.builds import events, lanes
from tests.support.devices import device_with
from tests.support.streams import compiled

REDUCE_BESIDE_COMPUTE = """
    x = Input(type=f32[64])
    a = Relu(x)
    r = AllReduce(a, groups=((0, 1),), bucket=True)
    b = Tanh(x, after=a)
    u = Neg(r)
    return b, u
"""
# Only the CPU engine has doubles, so `c` and `d` run there.
AROUND_THE_CPU = "a = Relu(x); c = Cast(a, to=f64); d = Cast(c, to=f32); b = Tanh(a); e = Add(b, d); return e"
THREE_CHAINS = "a = Relu(x); b = Neg(a); c = Tanh(x); d = Neg(c); e = Erf(x); return b, d, e"


def text(body):
    return "\n".join(["x = Input(type=f32[64])", *body.split("; ")])


def letters(groups):
    return sorted("".join(group) for group in groups)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(THREE_CHAINS, ["ab", "cd", "e"], id="only what is connected"),
        pytest.param(AROUND_THE_CPU, ["ab", "cd", "e"], id="no cycle"),
        pytest.param(
            AROUND_THE_CPU.replace("Tanh(a)", "Tanh(x)"), ["a", "be", "cd"], id="an early node joins its reader"
        ),
    ],
)
def test_a_partition_is_as_much_of_one_engine_as_can_run_without_a_break(body, expected):
    graph = npulab.parse_graph(text(body))
    partitions = find_partitions(make_jobs(graph, find_aliases(graph), device_with()), labels={})
    assert letters([job.name for job in partition.jobs] for partition in partitions) == expected


@pytest.mark.parametrize(("overlap", "expected"), [(False, ["abu", "r"]), (True, ["ab", "r", "u"])])
def test_a_collective_has_its_own_stream_and_what_follows_gradients_moves_aside(overlap, expected):
    model = compiled(REDUCE_BESIDE_COMPUTE, "engine", overlap_all_reduce=overlap)
    assert letters(lanes(model)) == expected
    assert sorted(name for name in events(model) if set(name.split(" -> ")) <= set("abru")) == ["a -> r", "r -> u"]


def test_what_follows_an_all_reduce_that_is_no_bucket_stays_put():
    assert letters(lanes(compiled(REDUCE_BESIDE_COMPUTE.replace("True", "False"), "engine"))) == ["abu", "r"]


def test_the_walk_from_a_bucket_stops_at_a_label():
    longer = REDUCE_BESIDE_COMPUTE.replace("return b, u", "v = Abs(u); w = Erf(v); return b, w")
    assert letters(lanes(compiled(longer, "engine", labels={"v": "own"}))) == ["abw", "r", "u", "v"]


@pytest.mark.parametrize(
    ("body", "directives", "expected"),
    [
        pytest.param("a = Relu(x); c = Cast(a, to=f64); b = Tanh(a); return b, c", {}, ["acb"], id="attaches"),
        pytest.param(AROUND_THE_CPU, {}, ["abe", "cd"], id="not if that holds up the same engine"),
        pytest.param(AROUND_THE_CPU, {"force_attach": ["c"]}, ["acdbe"], id="unless forced"),
        pytest.param("a = Relu(x); c = Cast(a, to=f64); return c", {"labels": {"a": "own"}}, ["a", "c"], id="label"),
        pytest.param("c = Cast(x, to=f64); d = Cast(c, to=f32); a = Relu(d); return a", {}, ["a", "cd"], id="owns"),
        pytest.param(
            "c = Cast(x, to=f64); d = Cast(c, to=f32); a = Relu(x); k, l = Copy(d, a); return k, l",
            {},
            ["ak", "cd"],
            id="highest priority",
        ),
        pytest.param(
            "a = Relu(x); c = Cast(a, to=f64); d = Cast(c, to=f32); b = Tanh(d); return b",
            {"per_engine": {"ai_core": 2}},
            ["acdb"],
            id="engine of the stream's owner",
        ),
    ],
)
def test_a_partition_takes_a_predecessors_stream_where_it_may(body, directives, expected):
    assert letters(lanes(compiled(text(body), "engine", **directives))) == expected


@pytest.mark.parametrize(("count", "expected"), [(1, ["abcde"]), (2, ["abe", "cd"]), (4, ["ab", "cd", "e"])])
def test_other_partitions_take_their_engines_streams_in_turn(count, expected):
    assert letters(lanes(compiled(text(THREE_CHAINS), "engine", per_engine={"ai_core": count}))) == expected


@pytest.mark.parametrize(
    ("between", "directives", "expected"),
    [
        pytest.param("", {}, ["akb"], id="overlaps nothing"),
        pytest.param("m = Neg(a); ", {}, ["amb", "k"], id="overlaps a kernel"),
        pytest.param("", {"labels": {"k": "own"}}, ["ab", "k"], id="labelled"),
        pytest.param("", {"groups": {"k": "own"}}, ["ab", "k"], id="grouped"),
    ],
)
def test_a_lone_detour_joins_its_neighbours(between, directives, expected):
    body = f"a = Relu(x); k = Copy(a); {between}b = Add(k, {between[:1] or 'a'}); return b"
    assert letters(lanes(compiled(text(body), "engine", **directives))) == expected
