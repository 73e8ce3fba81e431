"""Packs static allocation problems with the builder's own packer.

Usage: python benchmarks/packing.py FILE.csv --out SOLVED.csv
       python benchmarks/packing.py            (every problem in ../shared/packing)

A problem has the columns id, lower, upper and size; a buffer is live in [lower, upper). SOLVED.csv adds `offset`.
"""

import argparse
import csv
import os
import statistics
import sys
import time
from pathlib import Path

from npulab.compiler.build.memory.packing import ByteRequest, pack, peak_load
from npulab.compiler.options import MemoryPolicy

PROBLEMS = Path(os.environ.get("NPULAB_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "packing"
EFFORT = 220


def read_problem(path):
    """The rows, and a request for each."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        requests = [
            ByteRequest.on_one_stream(int(row["size"]), int(row["lower"]), int(row["upper"]) - 1) for row in rows
        ]
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"{path} is not a CSV file with whole numbers for lower, upper and size: {error!r}")
    if not rows or any(request.size < 0 or request.last < request.first for request in requests):
        sys.exit(f"{path} needs buffers, each with lower below upper and a size that is not negative")
    return rows, requests


def solve(requests, effort):
    """Each request's offset, and the height."""
    by_time = sorted(range(len(requests)), key=lambda index: requests[index].first)
    packing = pack([requests[index] for index in by_time], MemoryPolicy.PACKED, effort)
    return [offset for _, offset in sorted(zip(by_time, packing.offsets, strict=True))], packing.size


def measure(path, effort, out=None):
    """The capacity is the number in the file's name, or else the lower bound."""
    rows, requests = read_problem(path)
    named = path.stem.rpartition(".")[2]
    capacity = int(named) if named.isdecimal() else max(peak_load(requests), 1)
    started = time.process_time()
    offsets, height = solve(requests, effort)
    seconds, greedy = time.process_time() - started, solve(requests, effort=0)[1]
    print(f"| {path.name} | {len(rows)} | {greedy / capacity:.3f} | {height / capacity:.3f} | {seconds:.0f} |")
    if out:
        with out.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0] | {"offset": 0}), lineterminator="\n")
            writer.writeheader()
            writer.writerows(row | {"offset": offset} for row, offset in zip(rows, offsets, strict=True))
    return height / capacity


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--effort", type=int, default=EFFORT)
    arguments = parser.parse_args()
    if arguments.out and not arguments.file:
        parser.error("--out needs a file to solve")
    problems = [arguments.file] if arguments.file else sorted(PROBLEMS.glob("*.csv"))
    if not problems:
        print(f"skipped: there are no problems in {PROBLEMS}")
        return
    print("| problem | buffers | greedy / capacity | searched / capacity | seconds |\n|---|---|---|---|---|")
    heights = [measure(path, arguments.effort, arguments.out) for path in problems]
    print(f"\nmean height: {statistics.mean(heights):.3f}× the capacity")


if __name__ == "__main__":
    main()
