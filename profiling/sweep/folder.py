"""A sweep's folder."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from npulab.compiler.atomic import publish, require_room, scratch_beside
from npulab.profiling.sweep.journal import Journal, is_journal
from npulab.profiling.sweep.result import Sweep
from npulab.profiling.sweep.table import METADATA_KEY
from npulab.simulator.errors import InputError, some

TABLE, PICTURE, JOURNAL = "sweep.parquet", "sweep.png", "sweep.jsonl"
_SIGNATURE = "npulab sweep"


def open_journal(folder: Path, identity: Mapping[str, str]) -> Journal:
    _require_ours(folder)
    if (folder / TABLE).exists() and not (folder / JOURNAL).exists():
        raise InputError(f"{folder} holds a {TABLE} without the {JOURNAL} that resumes it; name another folder")
    require_room(folder)
    return Journal(folder / JOURNAL, identity)


def write_sweep(sweep: Sweep, folder: Path) -> None:
    from npulab.profiling.sweep.picture import draw_sweep

    with scratch_beside(folder) as scratch:
        pq.write_table(sweep.table, scratch / TABLE)
        draw_sweep(sweep).savefig(scratch / PICTURE, metadata={"Software": _SIGNATURE})
        _require_ours(folder)  # again, for hours may have passed
        for name in (PICTURE, TABLE):
            publish(scratch / name, folder / name)


def _require_ours(folder: Path) -> None:
    if blocker := next((path for path in (folder, *folder.parents) if path.exists() and not path.is_dir()), None):
        raise InputError(f"{blocker} is a file; name a folder for the sweep")
    tests: dict[str, Callable[[Path], bool]] = {TABLE: _is_table, PICTURE: _is_picture, JOURNAL: is_journal}
    present = (folder / name for name in tests if (folder / name).exists())
    if foreign := [path.name for path in present if not (path.is_file() and tests[path.name](path))]:
        raise InputError(
            f"{folder} has a {some(foreign)} that no sweep wrote, which is left alone; name another folder"
        )


def _is_table(path: Path) -> bool:
    try:
        return METADATA_KEY in (pq.read_schema(path).metadata or {})
    except pa.ArrowException:
        return False


def _is_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return f"Software\0{_SIGNATURE}".encode() in file.read(1024)
