"""How far a run's times can be trusted."""

import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import TypedDict

from npulab.simulator.device import COLLECTIVE, Device
from npulab.simulator.trace import on_device
from npulab.simulator.work import Engine


class Trust(TypedDict):
    expected_error: float
    """The device's held-out error for each op class, weighted by the class's share of the time."""
    uncalibrated_share: float
    uncalibrated: list[str]
    """The classes in that share, the costliest first."""
    measured_on: str


def trust_in(tasks: pa.Table, device: Device) -> Trust:
    """Over the work on the device's streams. Copies and kernels on the CPU were never measured."""
    working = on_device(tasks).filter(pc.field("solo_ns").is_valid())
    totals = working.group_by(["engine", "op_class"], use_threads=False).aggregate([("solo_ns", "sum")]).to_pylist()
    accuracy, weighted, uncalibrated = device.accuracy, 0.0, dict[str, int]()
    for row in totals:
        on_cores = row["engine"] in (Engine.CUBE, Engine.VECTOR)
        key = (
            row["op_class"]
            if on_cores
            else COLLECTIVE
            if row["engine"] == Engine.COLLECTIVE
            else f"{row['engine']} engine"
        )
        weighted += row["solo_ns_sum"] * accuracy.errors.get(key, accuracy.uncalibrated_error)
        if key not in accuracy.errors:
            uncalibrated[key] = uncalibrated.get(key, 0) + row["solo_ns_sum"]
    whole = sum(row["solo_ns_sum"] for row in totals) or 1
    return {
        "expected_error": round(weighted / whole, 3),
        "uncalibrated_share": round(sum(uncalibrated.values()) / whole, 3),
        "uncalibrated": sorted(uncalibrated, key=lambda key: -uncalibrated[key]),
        "measured_on": accuracy.measured_on,
    }


def describe_trust(trust: Trust) -> str:
    basis = f"by measurements of {trust['measured_on']}" if trust["measured_on"] else "a guess, with no measurements"
    share = f"{trust['uncalibrated_share']:.0%} of the time is uncalibrated"
    classes = f" ({', '.join(trust['uncalibrated'][:4])})" if round(trust["uncalibrated_share"], 2) else ""
    return f"expected error {trust['expected_error']:.0%}, {basis}; {share}{classes}"
