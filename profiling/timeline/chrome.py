"""The Chrome trace: a process for each rank, a thread for each stream, flows for events, and counters for memory."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow.compute as pc

from npulab.profiling.pools import POOL_TITLES, pool_uses
from npulab.profiling.run import Run
from npulab.profiling.timeline.phases import bands
from npulab.simulator.tasks import HOST_STREAM

Event: TypeAlias = dict[str, Any]

_TRACKS = {"steps": 1, "phases": 2, "reduces": 3}
_FIRST_STREAM_TRACK = 10
_ARGS = ("task", "step", "op", "engine", "cores", "sync_id", "log_id", "signature", "nodes")


def write_chrome_trace(run: Run, path: Path) -> None:
    """A bare array, which is what Ascend's tools write too, with times in microseconds."""
    with path.open("w", encoding="utf-8") as file:
        separator = "[\n"
        for event in (*_names(run), *_steps(run), *_tasks(run), *_counters(run)):
            file.write(separator + json.dumps(event))
            separator = ",\n"
        file.write("\n]\n")


def _track(stream: int) -> int:
    return _FIRST_STREAM_TRACK + stream


def _slice(name: str, category: str, rank: int, track: int, start: int, end: int) -> Event:
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "pid": rank,
        "tid": track,
        "ts": start / 1000,
        "dur": (end - start) / 1000,
    }


def _names(run: Run) -> Iterator[Event]:
    streams = run.tasks.group_by("rank").aggregate([("stream", "distinct")]).sort_by("rank")
    for rank, numbers in zip(streams["rank"].to_pylist(), streams["stream_distinct"].to_pylist(), strict=True):
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": rank,
            "args": {"name": f"Rank {rank} ({run.summary['device']})"},
        }
        named = {"Host" if stream == HOST_STREAM else f"Stream {stream}": _track(stream) for stream in sorted(numbers)}
        for name, track in ({name.capitalize(): track for name, track in _TRACKS.items()} | named).items():
            yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}
            yield {"ph": "M", "name": "thread_sort_index", "pid": rank, "tid": track, "args": {"sort_index": track}}


def _steps(run: Run) -> Iterator[Event]:
    for step in run.steps.to_pylist():
        whole = _slice(
            f"Iteration {step['step']}", "step", step["rank"], _TRACKS["steps"], step["start_ns"], step["end_ns"]
        )
        yield whole | {
            "args": {key: step[key] for key in ("fp_to_bp_ns", "refresh_ns", "data_wait_ns", "hidden_ns", "exposed_ns")}
        }
        for band in bands(step):
            yield _slice(band.label, "step", step["rank"], _TRACKS[band.track], band.start, band.end)


def _tasks(run: Run) -> Iterator[Event]:
    """A task that takes no time is an instant, as a slice of no length would nest inside its neighbour."""
    recorded: defaultdict[int, deque[Event]] = defaultdict(deque)
    for task in (task for batch in run.tasks.to_batches(10_000) for task in batch.to_pylist()):
        event = _slice(
            task["name"], task["kind"], task["rank"], _track(task["stream"]), task["start_ns"], task["end_ns"]
        )
        if not event["dur"]:
            event = {key: value for key, value in event.items() if key != "dur"} | {"ph": "i", "s": "t"}
        yield event | {"args": {key: task[key] for key in _ARGS if task[key] not in (None, [])}}
        if task["kind"].endswith("_record"):
            recorded[task["sync_id"]].append(event)
        elif task["kind"].endswith("_wait") and recorded[task["sync_id"]]:
            yield from _flow(task["task"], recorded[task["sync_id"]].popleft(), event)


def _flow(number: int, record: Event, wait: Event) -> Iterator[Event]:
    """Drawn where the wait really stalled. Each end must lie inside its slice."""
    if "dur" in record and "dur" in wait:
        for phase, end in (("s", record), ("f", wait)):
            inside = round(end["ts"] + end["dur"] - 0.001, 3)
            yield {
                "ph": phase,
                "bp": "e",
                "id": number,
                "name": "signal",
                "cat": "signal",
                "pid": end["pid"],
                "tid": end["tid"],
                "ts": inside,
            }


def _counters(run: Run) -> Iterator[Event]:
    end = pc.max(run.tasks["end_ns"]).as_py()
    for rank in pc.unique(run.tasks["rank"]).to_pylist():
        for use in pool_uses(run.trace, rank):
            levels = [(0, 0), *zip(use.live.times.tolist(), use.live.levels.tolist(), strict=True), (end, 0)]
            for time, live in dict(levels).items():
                sizes = {"planned": use.resident + use.planned, "observed": use.resident + live}
                yield {
                    "ph": "C",
                    "name": f"{POOL_TITLES[use.pool]} bytes",
                    "pid": rank,
                    "ts": time / 1000,
                    "args": sizes,
                }
