"""The picture of a calibration: predicted against measured."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from npulab.compiler.files.delivery import FileKind, signed
from npulab.compiler.files.seals import IN_PNG
from npulab.profiling.calibration.calibrate import Calibration
from npulab.profiling.palette import INK, MUTED

BAND = 1.25
_SIGNATURE = "npulab calibrate"
PLOT = FileKind("plot", signed(f"Software\0{_SIGNATURE}"), IN_PNG)


def plot_calibration(calibration: Calibration, file: Path) -> None:
    measured = np.array([each.ns for each in calibration.measurements]) / 1000
    before, after = np.array(calibration.before) / 1000, np.array(calibration.held_out) / 1000
    groups = np.array([each.group for each in calibration.measurements])
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    scatter, shares = figure.subplots(1, 2, width_ratios=(3, 2))
    figure.suptitle(
        f"{calibration.device.name}: each point is predicted by a fit that had not seen it", parse_math=False
    )

    ends = np.array([min(measured.min(), after.min()) / 1.5, max(measured.max(), after.max()) * 1.5])
    scatter.fill_between(ends, ends / BAND, ends * BAND, color=MUTED, alpha=0.2, linewidth=0, label="within 1.25×")
    scatter.plot(ends, ends, color=INK, linewidth=0.6)
    names, counts = np.unique(groups, return_counts=True)
    for rank, index in enumerate(np.argsort(-counts, kind="stable")):  # the rare are drawn over the common
        own = groups == names[index]
        label = f"{names[index]} ({counts[index]:,}): {np.median(np.abs(after[own] / measured[own] - 1)):.0%}"
        color, marker = colormaps["tab10"](rank % 10), "o^s"[rank // 10 % 3]
        scatter.scatter(measured[own], after[own], s=12, color=color, marker=marker, alpha=0.7, lw=0, label=label)
    scatter.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured, µs", ylabel="predicted, µs")
    scatter.legend(title="rows, median error", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=1.6)

    for label, predicted, line_color in (("before", before, MUTED), ("fitted, held out", after, INK)):
        errors = np.abs(predicted / measured - 1)
        shares.ecdf(errors, color=line_color, label=f"{label}: median {np.median(errors):.0%}")
    shares.set(xlim=(0, 1), xlabel="error", ylabel="share of rows within it")
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    shares.legend(loc="lower right", frameon=False)
    shares.grid(alpha=0.3)
    with warnings.catch_warnings(action="ignore"):  # a font may lack glyphs
        figure.savefig(file, format="png", dpi=110, metadata={"Software": _SIGNATURE})
