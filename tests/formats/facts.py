"""What npulab says of a stored file. It is recorded when the file is made, and later versions must say the same."""

import json
import zlib

import numpy as np
import pyarrow.parquet as pq
from pydantic import TypeAdapter

import npulab

UNTIMED = ["rank", "step", "stream", "kind", "name", "op", "nodes", "input_types", "output_types"]
"""A later cost model may time a stored model's tasks otherwise."""


def plain(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def rows(table, columns=None):
    """A line of text for each row."""
    return [json.dumps(list(row.values())) for row in table.select(columns or table.column_names).to_pylist()]


def figures(model):
    return {
        "name": model.name,
        "device": model.device.model_dump(mode="json", exclude={"kernel_factors", "collective_factors"}),
        "factors": zlib.crc32(json.dumps([model.device.kernel_factors, model.device.collective_factors]).encode()),
        "ports": [[[port.name, str(port.operand.type)] for port in ports] for ports in (model.inputs, model.outputs)],
        "options": TypeAdapter(type(model.options)).dump_python(model.options, mode="json"),
        **{name: getattr(model, name) for name in ("counts", "memory", "fallback", "step_bound_ns")},
        "gears": [[gear.counts, gear.memory, gear.step_bound_ns] for gear in model.gears],
    }


def model_facts(file, inputs):
    """Its figures, and the tasks and outputs of a run on each of `inputs`."""
    runs = [npulab.run(file, {name: np.array(*each) for name, each in given.items()}) for given in inputs]
    said = [
        {
            "tasks": sorted(rows(run.tasks, UNTIMED)),
            "accesses": sorted(rows(run.accesses, ["pool", "address", "size", "write", "tensor"])),
            "summary": {key: run.summary.get(key) for key in ("violations", "shapes", "policies")},
            "outputs": [dict(outputs) for outputs in run.rank_outputs],
        }
        for run in runs
    ]
    return plain({"figures": figures(npulab.compile(file)), "inputs": inputs, "runs": said})


def run_facts(folder):
    """Each table is read by the columns that were stored, since a later version may add more."""
    run = npulab.Run.load(folder)
    stored = {name: pq.read_schema(folder / f"{name}.parquet").names for name in ("tasks", "accesses", "steps")}
    tables = {name: rows(getattr(run, name), columns) for name, columns in stored.items()}
    return plain({"summary": run.summary, **tables, "outputs": dict(run.outputs), "weights": dict(run.weights)})
