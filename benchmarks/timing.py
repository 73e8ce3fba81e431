"""How far the cost model is from measured 910B2 kernels and A2 collectives.

Usage: python benchmarks/timing.py [FOLDER_WITH_KERNELS_CSV]
"""

import csv
import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from npulab.simulator.cost import kernel_demand
from npulab.simulator.device import load_device
from npulab.simulator.links import collective_demand
from npulab.simulator.tasks import Exchange
from npulab.simulator.tensors import TensorType, dtype_named
from npulab.simulator.work import Engine, OpClass, Work

HARDWARE = Path(__file__).resolve().parents[2] / "shared" / "hardware"


def tensors(row, side):
    shapes, dtypes = row[f"{side}_shapes"].split(";"), row[f"{side}_dtypes"].replace("fp", "f").split(";")
    return tuple(
        TensorType(dtype_named(dtype), tuple(map(int, shape.split("x"))))
        for shape, dtype in zip(shapes, dtypes, strict=True)
        if shape
    )


def work_of(row):
    """None for a row that is not one kernel that the compiler can emit, in the plain layouts that it uses."""
    several = "*" in row["attributes"] or "includes=" in row["attributes"]
    formats = set(f"{row['input_formats']};{row['output_formats']}".split(";"))
    if several or row["op_class"] not in list(OpClass) or not formats <= {"ND", "NCHW", "NCL", "NCDHW"}:
        return None
    op_class = OpClass(row["op_class"])
    engine = Engine.CUBE if op_class in (OpClass.MATMUL, OpClass.CONV, OpClass.CONV_GRAD) else Engine.VECTOR
    return Work(row["op_type"], op_class, engine, tensors(row, "input"), tensors(row, "output"))


def ratios(folder, device):
    """Predicted over measured time, by op class."""
    found = defaultdict(list)
    with (folder / "kernels.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["device"] == "Ascend910B2" and (work := work_of(row)):
                found[row["op_class"]].append(kernel_demand(work, device).duration / 1000 / float(row["duration_us"]))
    with (folder / "collectives.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["device"] == "Ascend910B_A2":
                group = tuple(range(int(row["ranks"])))
                demand = collective_demand(Exchange(row["op"]), int(row["bytes"]), group, 0, device, {})
                found[row["op"]].append(demand.duration / 1000 / float(row["duration_us"]))
    return found


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else HARDWARE
    if not (folder / "kernels.csv").exists():
        print(f"skipped: there are no measurements in {folder}")
        return
    print("| class | rows | median error | 90th percentile | median predicted / measured |\n|---|---|---|---|---|")
    for name, found in sorted(ratios(folder, load_device("910B2")).items(), key=lambda item: -len(item[1])):
        median, tail = np.percentile([math.fabs(ratio - 1) for ratio in found], [50, 90])
        print(f"| {name} | {len(found)} | {median:.0%} | {tail:.0%} | {np.median(found):.2f} |")


if __name__ == "__main__":
    main()
