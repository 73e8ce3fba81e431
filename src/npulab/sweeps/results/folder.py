"""A sweep's folder."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from npulab.compiler.files.delivery import FileKind, signed
from npulab.compiler.files.seals import IN_PARQUET, IN_PNG
from npulab.profiling.run.parquet import read_parquet, write_parquet
from npulab.simulator.errors import InputError
from npulab.sweeps.results.journal import Journal
from npulab.sweeps.results.result import JOURNAL, PICTURE, TABLE, Sweep
from npulab.sweeps.results.table import METADATA_KEY

_SIGNATURE = "npulab sweep"


def open_journal(folder: Path, identity: Mapping[str, str]) -> Journal:
    _TABLE.require_writable(folder / TABLE)
    _PICTURE.require_writable(folder / PICTURE)
    if (folder / TABLE).exists() and not (folder / JOURNAL).exists():
        raise InputError(f"{folder} holds a {TABLE} without the {JOURNAL} that resumes it; name another folder")
    return Journal(folder / JOURNAL, identity)


def write_sweep(sweep: Sweep, folder: Path) -> None:
    from npulab.sweeps.results.picture import draw_sweep

    with _TABLE.writing(folder / TABLE) as table, _PICTURE.writing(folder / PICTURE) as picture:
        write_parquet(sweep.table, table)
        with warnings.catch_warnings(action="ignore"):  # a font may lack glyphs
            draw_sweep(sweep).savefig(picture, metadata={"Software": _SIGNATURE})


def _is_table(path: Path) -> bool:
    try:
        return METADATA_KEY in (read_parquet(path).schema.metadata or {})
    except (pa.ArrowException, OSError):
        return False


_TABLE = FileKind("sweep's table", _is_table, IN_PARQUET)
_PICTURE = FileKind("sweep's plot", signed(f"Software\0{_SIGNATURE}"), IN_PNG)
