"""Brings the tables of an earlier format up to date, as a run is opened. Nothing else knows of those formats.

Format 1 tells operand types, exchanges, wakings and control flow only in text. So may the tables of
another tool. Text that fits no pattern leaves its columns empty.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from npulab.compiler.model.migration import awaited_by, place_of_label
from npulab.simulator.program.tensors import TensorType, dtype_named
from npulab.simulator.trace import Trace, types_table
from npulab.simulator.trace.rows import SIGNALS, WAITS, Kind

_TYPE = re.compile(r"(\w+)\[([0-9,]*)\](?: (\w+) of \[([0-9,]*)\])?")
_SIGNATURE = re.compile(r"(\w+) of ([0-9][0-9,]{0,22}) (\w+)(?: rooted at member ([0-9]{1,9}))?")
_WAKING = re.compile(r"activate stream ([0-9]{1,9})")


def migrated(trace: Trace, format: int) -> Trace:
    """A trace that was read from a folder of that `format`, with what the folder lacks."""
    if format > 1:
        return trace
    tasks = trace.tasks
    labels = tasks.filter(pc.field("kind") == Kind.LABEL)["name"].drop_null().unique().to_pylist()
    controls = {name.removesuffix("/enter") for name in labels if name.endswith("/enter")}
    tasks = _filled(tasks, [Kind.LABEL], "name", "control point slot", lambda name: place_of_label(name, controls))
    tasks = _filled(tasks, [*WAITS], "name", "awaited", lambda name: [awaited_by(name)])
    tasks = _filled(tasks, [*SIGNALS], "name", "peer_stream", _woken)
    tasks = _filled(tasks, [Kind.COLLECTIVE], "signature", "exchange elements dtype root", _agreed)
    return replace(trace, tasks=tasks, types=types_table(_types(tasks)))


def _filled(
    tasks: pa.Table, kinds: Sequence[str], source: str, columns: str, read: Callable[[str], Sequence[Any] | None]
) -> pa.Table:
    """`tasks` with the `columns` that `read` finds in the text of `source`, in the rows of those `kinds`."""
    texts = pc.if_else(pc.is_in(tasks["kind"], pa.array(kinds)), tasks[source], None)
    distinct = texts.drop_null().unique()
    found, positions = list(map(read, distinct.to_pylist())), pc.index_in(texts, distinct)
    for at, column in enumerate(columns.split()):
        facts = [None if not each or each[at] == "" else each[at] for each in found]
        values = pa.array(facts, tasks.field(column).type).take(positions)
        tasks = tasks.set_column(tasks.column_names.index(column), column, pc.coalesce(tasks[column], values))
    return tasks


def _woken(name: str) -> Sequence[int] | None:
    return [int(match[1])] if (match := _WAKING.fullmatch(name)) else None


def _agreed(signature: str) -> Sequence[Any] | None:
    if not (match := _SIGNATURE.fullmatch(signature)):
        return None
    exchange, elements, dtype, root = match.groups()
    return exchange, int(elements.replace(",", "")), dtype, root and int(root)


def _types(tasks: pa.Table) -> Iterator[TensorType]:
    for side in ("input_types", "output_types"):
        for match in filter(None, map(_TYPE.fullmatch, pc.list_flatten(tasks[side]).drop_null().unique().to_pylist())):
            dtype, shape, layout, origin = match.groups()
            with suppress(ValueError):
                yield TensorType(dtype_named(dtype), _shape(shape), layout or "ND", _shape(origin) if layout else None)


def _shape(sizes: str) -> tuple[int, ...]:
    return tuple(int(size) for size in sizes.split(",") if size)
