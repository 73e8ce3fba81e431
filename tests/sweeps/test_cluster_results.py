"""Waiting for a Dask future. `tests/slow/test_sweep_cluster.py` has the tests on a real cluster."""

from unittest.mock import Mock

import pytest

from npulab.sweeps.cluster import _result


def test_a_result_that_is_late_is_waited_for():
    future = Mock(status="pending", result=Mock(side_effect=[TimeoutError, "outcome"]))
    assert _result(Mock(status="running"), future) == "outcome"


def test_a_timeout_inside_the_task_is_not_taken_for_a_late_result():
    future = Mock(status="error", result=Mock(side_effect=[TimeoutError("the disk"), "outcome"]))
    with pytest.raises(TimeoutError, match="the disk"):
        _result(Mock(status="running"), future)
