"""The cross-validated error of the cost model on kernels and collectives, as docs/internals/timing.md has it.

For each fold, every device is fitted again from nothing, in the order in which the shipped ones are.

Usage: python -m benchmarks.timing
"""

from functools import cache

import numpy as np

from benchmarks.hardware import STEPS, TABLES, require_measurements
from npulab.profiling.calibration.calibrate import (
    Measurement,
    borrowing,
    by_rows,
    by_workload,
    cross_validated,
    fitted,
    held_out,
)
from npulab.profiling.calibration.tables import distinct, read_table
from npulab.simulator.hardware.device import load_device

SWEEP = "sweep"


@cache
def data_sheet(name):
    return load_device(name).model_copy(update={"kernel_factors": {}, "collective_factors": {}})


def fit_all(measurements):
    devices = {}
    for name, extends, start, relatives in STEPS:
        device = borrowing(data_sheet(name), devices[start]) if start else data_sheet(name)
        if extends:
            inherited = devices[extends].model_dump(include={"kernel_factors", "collective_factors"})
            device = device.model_copy(update=inherited)
        devices[name] = fitted(device, [each for each in measurements if each.chip.name in (name, *relatives)])
    return lambda chip: devices[chip.name]


def measurements_in(table):
    rows = distinct(read_table(table).rows)
    return [Measurement(row.subject, data_sheet(row.device), row.measured_ns, row.workloads) for row in rows]


def heading(title, *more):
    columns = [title, "rows", "median", "90th percentile", *more]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def line(title, pairs, *more):
    """`pairs` holds each measurement with its prediction."""
    median, tail = np.percentile([abs(ns / each.ns - 1) for each, ns in pairs], [50, 90])
    print(f"| {' | '.join([title, f'{len(pairs):,}', f'{median:.1%}', f'{tail:.0%}', *more])} |", flush=True)


def lines_by(key, pairs):
    for title in sorted({key(each) for each, _ in pairs}):
        line(title, [(each, ns) for each, ns in pairs if key(each) == title])


def unseen(measurements, folds):
    return [(measurements[index], ns) for index, ns in cross_validated(measurements, folds, fit_all).items()]


def rows_left_out(kernels):
    pairs = unseen(kernels, by_rows(kernels))
    heading("kernels, rows left out")
    line("all", pairs)
    line("all but the sweeps", [(each, ns) for each, ns in pairs if SWEEP not in each.workloads])
    line(
        "matmul on the 910B2", [(each, ns) for each, ns in pairs if (each.chip.name, each.group) == ("910B2", "matmul")]
    )
    lines_by(lambda each: each.chip.name, pairs)
    lines_by(lambda each: each.group, pairs)


def workloads_left_out(kernels):
    heading("kernels, a workload left out", "summed time")
    pooled, sums = [], []
    for (chip, workload), fold in sorted(by_workload(kernels).items()):
        pairs = list(zip((kernels[index] for index in fold), held_out(kernels, fold, fit_all), strict=True))
        excess = sum(ns for _, ns in pairs) / sum(each.ns for each, _ in pairs) - 1
        line(f"{workload} on the {chip}", pairs, f"{excess:+.0%}")
        if workload != SWEEP:
            pooled += pairs
            sums.append(abs(excess))
    line("all but the sweeps", pooled, f"median {np.median(sums):.0%}")


def classes_left_out(kernels):
    """What to expect of an uncalibrated class: one that no device has rows for."""
    groups = sorted({each.group for each in kernels})
    folds = [[index for index, each in enumerate(kernels) if each.group == group] for group in groups]
    heading("kernels, an op class left out")
    line("all", unseen(kernels, folds))


def collectives_left_out(collectives):
    pairs = unseen(collectives, by_rows(collectives))
    heading("collectives, rows left out")
    line("all", pairs)
    lines_by(lambda each: f"{each.group} on the {each.chip.name}", pairs)


def main():
    require_measurements()
    kernels, collectives = map(measurements_in, TABLES)
    rows_left_out(kernels)
    workloads_left_out(kernels)
    classes_left_out(kernels)
    collectives_left_out(collectives)


if __name__ == "__main__":
    main()
