"""The cost model's error on measurements that no fit has seen. Every device is fitted again from its data sheet.

The limits are the errors that the manual states, plus a twentieth. `benchmarks/timing.py` runs all of the folds.
"""

from functools import cache

import numpy as np
import pytest

from benchmarks.timing import measurements_in, unseen
from npulab.profiling.calibration.calibrate import by_rows, by_workload

read = cache(measurements_in)


@pytest.mark.parametrize(
    ("table", "folds", "median", "ninetieth"),
    [
        ("kernels.csv", lambda rows: by_rows(rows)[:1], 0.088, 0.37),
        ("kernels.csv", lambda rows: [by_workload(rows)["910B_gen1", "resnet50"]], 0.165, 0.64),
        ("collectives.csv", by_rows, 0.089, 0.35),
    ],
    ids=["a fifth of the kernels", "all of ResNet-50", "collectives"],
)
def test_what_is_left_out_of_the_fit_is_predicted_as_well_as_stated(shared, table, folds, median, ninetieth):
    measurements = read(shared(f"hardware/{table}"))
    errors = [abs(ns / each.ns - 1) for each, ns in unseen(measurements, folds(measurements))]
    assert np.median(errors) < 1.05 * median
    assert np.percentile(errors, 90) < 1.05 * ninetieth
