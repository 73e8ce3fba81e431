"""A sweep's folder."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from npulab.compiler.atomic import FileKind, require_folder, signed
from npulab.profiling.sweep.journal import Journal, is_journal
from npulab.profiling.sweep.result import Sweep
from npulab.profiling.sweep.table import METADATA_KEY
from npulab.simulator.errors import InputError

TABLE, PICTURE, JOURNAL = "sweep.parquet", "sweep.png", "sweep.jsonl"
_SIGNATURE = "npulab sweep"


def open_journal(folder: Path, identity: Mapping[str, str]) -> Journal:
    require_folder(folder, "sweep")
    for name, kind in _KINDS.items():
        kind.require_writable(folder / name)
    if (folder / TABLE).exists() and not (folder / JOURNAL).exists():
        raise InputError(f"{folder} holds a {TABLE} without the {JOURNAL} that resumes it; name another folder")
    return Journal(folder / JOURNAL, identity)


def write_sweep(sweep: Sweep, folder: Path) -> None:
    from npulab.profiling.sweep.picture import draw_sweep

    with _KINDS[TABLE].writing(folder / TABLE) as table, _KINDS[PICTURE].writing(folder / PICTURE) as picture:
        pq.write_table(sweep.table, table)
        draw_sweep(sweep).savefig(picture, metadata={"Software": _SIGNATURE})


def _is_table(path: Path) -> bool:
    try:
        return METADATA_KEY in (pq.read_schema(path).metadata or {})
    except pa.ArrowException:
        return False


_KINDS = {
    TABLE: FileKind("sweep's table", _is_table),
    PICTURE: FileKind("sweep's plot", signed(f"Software\0{_SIGNATURE}")),
    JOURNAL: FileKind("sweep's journal", is_journal),
}
