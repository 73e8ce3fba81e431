"""Writes JSON, CSV and archives whose bytes depend on their contents alone."""

import csv
import gzip
import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from npulab.compiler.files.delivery import files_in

ABSENT = "N/A"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class CsvTable(NamedTuple):
    """A CSV file's content. None is absent, and a float gets three places, which keep a microsecond's nanoseconds."""

    header: Sequence[str]
    rows: Iterable[Sequence[str | float | None]]


@dataclass(frozen=True)
class ExportFolder:
    """A folder that is being filled. With `compress`, each file is gzipped and its name ends in `.gz`."""

    folder: Path
    compress: bool = False

    @contextmanager
    def open(self, name: str) -> Iterator[TextIO]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            _gzipped(path) if self.compress else path.open("wb") as binary,
            io.TextIOWrapper(binary, encoding="utf-8", newline="") as text,
        ):
            yield text

    def write_json(self, name: str, value: object) -> None:
        with self.open(name) as file:
            file.write(json.dumps(value) + "\n")

    def write_csv(self, name: str, table: CsvTable) -> None:
        with self.open(name) as file:
            writer = csv.writer(file)
            writer.writerow(table.header)
            writer.writerows(map(_cell, row) for row in table.rows)


def _cell(value: str | float | None) -> str | int:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value  # a spreadsheet would run it
    if isinstance(value, float):
        return f"{value:.3f}"
    return ABSENT if value is None else value


def pack(folder: Path, archive: Path) -> None:
    """Write the files of `folder` to `archive` plus `.gz`, with no owners and no dates."""
    with _gzipped(archive) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
        for name in files_in(folder):
            member = tarfile.TarInfo(name)
            member.size = (folder / name).stat().st_size
            with (folder / name).open("rb") as file:
                tar.addfile(member, file)


def _gzipped(path: Path) -> gzip.GzipFile:
    return gzip.GzipFile(f"{path}.gz", "wb", compresslevel=6, mtime=0)
