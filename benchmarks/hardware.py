"""The published measurements, which are kept beside the repository, and the order in which devices are fitted."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

SHARED = Path(os.environ.get("NPULAB_SHARED", Path(__file__).resolve().parents[2] / "shared"))
FOLDER = SHARED / "hardware"
TABLES = (FOLDER / "kernels.csv", FOLDER / "collectives.csv")
MODELS = FOLDER / "models.csv"


class Step(NamedTuple):
    """One call of `npulab calibrate`."""

    device: str
    extends: str | None = None
    start: str | None = None
    relatives: tuple[str, ...] = ()


# The first generation has the widest range of ops, so the others start from it.
STEPS = (
    Step("910B_gen1", relatives=("910A",)),
    Step("910A", extends="910B_gen1"),
    Step("910B2", start="910B_gen1", relatives=("910B1",)),
    Step("910B1", extends="910B2"),
    Step("910_93", extends="910B1"),
)


def require_measurements():
    if not all(path.exists() for path in (*TABLES, MODELS)):
        print(f"skipped: there are no measurements in {FOLDER}")
        sys.exit(0)
