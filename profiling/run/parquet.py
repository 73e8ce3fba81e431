"""Parquet files under any name. Given one as text, Arrow takes `try:1` for a URI, expands `~`, and needs UTF-8."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def read_parquet(path: Path) -> pa.Table:
    with pa.OSFile(os.fsencode(path.absolute())) as file:
        return pq.ParquetFile(file).read()


def write_parquet(table: pa.Table, path: Path) -> None:
    with pa.OSFile(os.fsencode(path.absolute()), "w") as file:
        pq.write_table(table, file)
