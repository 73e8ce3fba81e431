"""Fit the shipped devices again, in place. The same measurements give the same files.

Usage: python -m benchmarks.calibrate [FOLDER_FOR_PLOTS]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.hardware import STEPS, TABLES, require_measurements
from npulab.profiling.calibration.files import calibrate_tables
from npulab.profiling.calibration.writing import MARKER
from npulab.simulator.devices import FOLDER


def forget_fit(name):
    file = FOLDER / f"{name}.toml"
    file.write_text(file.read_text(encoding="utf-8").partition(MARKER)[0].rstrip() + "\n", encoding="utf-8")
    return file


def main():
    require_measurements()
    plots = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="npulab-plots-"))
    for device, _, start, relatives in STEPS:
        file, plot = forget_fit(device), plots / f"{device}.png"
        print(calibrate_tables(TABLES, file, device, start=start, relatives=relatives, plot=plot)[1], end="\n\n")


if __name__ == "__main__":
    main()
