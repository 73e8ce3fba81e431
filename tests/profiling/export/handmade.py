"""A training run whose times are chosen and not simulated, so that what an export should hold can be worked out.

Step n starts at 10 + 100 n µs. Within it, in µs, on every rank but the last:

    host      upload -8..-3
    stream 0  mm 2..22, record 22..23, act 23..53, wait 53..81, update 81..96, copy 96..98
    stream 1  wait 0..23, notify 23..24, wait for peers 24..30, all-reduce 30..80, record 80..81
    stream 2  side 40..60

On the last rank `mm` ends 6 µs later, and so it is the one that the others wait for.
"""

import csv
import json
from dataclasses import replace

import pyarrow.compute as pc

from npulab.api.runs import Run
from npulab.profiling.run.migration import migrated
from npulab.simulator.trace import Trace
from tests.support.devices import device_with
from tests.support.schedules import table

MIB = 1 << 20
GRADIENT = "f32[500,1000]"
"""Two million bytes."""

REGIONS = [
    ("hbm", 0, 4 * MIB, "activations", "activations"),
    ("hbm", 4 * MIB, MIB, "variable", "w"),
    ("host", 0, MIB, "staging", "staging"),
]
TOUCHES = {
    "upload": [("host", 0, MIB, False, "x")],
    "mm": [("hbm", 0, MIB, True, "h")],
    "act": [("hbm", 0, MIB, False, "h"), ("hbm", MIB, 2 * MIB, True, "g")],
    "update": [("hbm", MIB, 2 * MIB, False, "g"), ("hbm", 4 * MIB, MIB, True, "w")],
}


def row(stream, kind, name, start, end, **columns):
    return {"stream": stream, "kind": kind, "name": name, "start": start, "end": end, **columns}


def kernel(stream, name, op, engine, start, end, inputs=("f32[8]",), outputs=("f32[8]",), cores=1):
    operands = {"input_types": inputs, "output_types": outputs}
    return row(stream, "kernel", name, start, end, op=op, engine=engine, cores=cores, **operands)


def copy(stream, name, op, start, end):
    return row(stream, "copy", name, start, end, op=op, input_types=["f32[1000]"], output_types=["f32[1000]"])


def mark(stream, log_id, time):
    return row(stream, "mark", f"mark {log_id}", time, time, log_id=log_id)


def collective(stream, start, end, exchange="all_reduce", op="AllReduce", **columns):
    usual = {"group": 0, "sequence": 0, "input_types": [GRADIENT], "output_types": [GRADIENT]}
    signature = f"{exchange} of 500,000 f32"
    return row(stream, "collective", "bucket", start, end, op=op, signature=signature, **(usual | columns))


def training_step(rank, ranks):
    ready = 28 if rank == ranks - 1 else 22
    local, meeting = 100 + 2 * rank, {"group": 0, "sequence": 0}
    return [
        copy(-1, "upload", "HostCopy", -8, -3),
        mark(0, 2, 2),
        kernel(0, "mm", "MatMul", "cube", 2, ready, ["f16[64,32]", "bf16[32,8]"], ["f32[]"], cores=24),
        row(0, "event_record", "ready", ready, ready + 1, sync_id=local),
        kernel(0, "act", "Relu", "vector", ready + 1, 53),
        mark(0, 3, 53),
        row(0, "event_wait", "reduced", 53, 81, sync_id=local + 1),
        kernel(0, "update", "Relu", "vector", 81, 96),
        copy(0, "keep", "Identity", 96, 98),
        row(1, "event_wait", "ready", 0, ready + 1, sync_id=local),
        mark(1, 10_000, ready + 1),
        row(1, "notify_record", "bucket", ready + 1, ready + 2, sync_id=rank, **meeting),
        row(1, "notify_wait", "bucket", ready + 2, 30, sync_id=(rank - 1) % ranks, **meeting),
        collective(1, 30, 80),
        mark(1, 10_001, 80),
        row(1, "event_record", "reduced", 80, 81, sync_id=local + 1),
        kernel(2, "side", "TopK", "cpu", 40, 60),
    ]


def handmade(rows_of=training_step, ranks=2, steps=2, ranks_per_server=8):
    """`rows_of(rank, ranks)` gives what a rank does in each step."""
    tasks, accesses = [], []
    for step in range(steps):
        for rank in range(ranks):
            for each in (mark(0, 0, 0), *rows_of(rank, ranks), mark(0, 4, 100), mark(0, 1, 100)):
                times = {f"{end}_ns": 1000 * (10 + 100 * step + each[end]) for end in ("start", "end")}
                touches = TOUCHES.get(each["name"], [])
                accesses += [(len(tasks), *place, f"{tensor}@{step}", False, 0) for *place, tensor in touches]
                tasks.append({"task": len(tasks), "rank": rank, "step": step, **each, **times})
    trace = Trace(
        tasks=table("tasks", tasks),
        accesses=table("accesses", accesses),
        ranks=table("ranks", [(rank, rank) for rank in range(ranks)]),
        regions=table("regions", [(rank, *region) for rank in range(ranks) for region in REGIONS]),
        groups=table("groups", [(0, rank) for rank in range(ranks)]),
        device=device_with(ranks_per_server=ranks_per_server),
    )
    trace = migrated(trace, 1)  # the rows above spell types and exchanges as text
    return Run({"model": "handmade", "device": "910B2", "ranks": ranks, "step_ns": [100_000] * steps}, trace)


def simulated_once(run):
    """The same run with rank 0's rows standing for every rank."""
    ranks = table("ranks", [(rank, 0) for rank in range(run.summary["ranks"])])
    own = {name: getattr(run.trace, name).filter(pc.field("rank") == 0) for name in ("tasks", "regions")}
    return Run(run.summary, replace(run.trace, ranks=ranks, **own))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


class Timeline:
    """A Chrome trace, with each event's process and thread named."""

    def __init__(self, events):
        names = {(e["name"], e["pid"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
        self.processes = {pid: name for (kind, pid, _), name in names.items() if kind == "process_name"}
        self.events = [
            e | {"process": self.processes[e["pid"]], "thread": names.get(("thread_name", e["pid"], e.get("tid")))}
            for e in events
            if e["ph"] != "M"
        ]

    def find(self, ph="X", **wanted):
        return [e for e in self.events if e["ph"] == ph and all(e.get(key) == wanted[key] for key in wanted)]

    def spans(self, **wanted):
        return [(e["ts"], round(e["ts"] + e["dur"], 3)) for e in self.find(**wanted)]

    def flows(self):
        """Each as the innermost slices that its two ends lie in."""
        ends = {e["id"]: e for e in self.find("f")}
        assert len(ends) == len(self.find("f")) == len(self.find("s"))
        return [(self._around(start), self._around(ends[start["id"]])) for start in self.find("s")]

    def _around(self, end):
        slices = self.find(pid=end["pid"], tid=end["tid"])
        return min((e for e in slices if e["ts"] <= end["ts"] < round(e["ts"] + e["dur"], 3)), key=lambda e: e["dur"])

    def partial_overlaps(self):
        """The slices that Perfetto would drop."""
        threads = {(e["pid"], e["tid"]) for e in self.find()}
        each = (self.spans(pid=pid, tid=tid) for pid, tid in threads)
        return [(a, b) for spans in each for a in spans for b in spans if a[0] < b[0] < a[1] < b[1]]
