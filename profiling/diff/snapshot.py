"""Schedule snapshots: an outline as text, with a line for each figure and each task."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from npulab.compiler.files.delivery import FileKind, signed
from npulab.profiling.diff.outline import Entry, Outline, RunFigures, ScheduleOutline
from npulab.profiling.run.control import Course
from npulab.profiling.run.selection import as_ranges, read_ranges
from npulab.simulator.errors import InputError, describe_invalid

FORMAT = 1
_LEGEND = "# name, op, first output, engine, time alone, what it waits for; * is on the critical path"
_FIGURES = TypeAdapter(RunFigures)
_PLAIN = r'[^\s"#*][^\s"]*'
_WORD = re.compile(rf'"(?:[^"\\]|\\.)*"|{_PLAIN}|\*')
_RUNS = re.compile(r"×([1-9]\d*)(?:\((\d+)\*\))?")


class _Section(NamedTuple):
    ranks: list[int]
    streams: list[list[Entry]]
    courses: list[Course]


def _is_plain_snapshot(path: Path) -> bool:
    """Whether `path` is a snapshot with no remark of the user's.

    It needs no receipt: it lives in version control, and is written when asked for.
    """
    lines = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines() or [""]
    remarks = [line for line in lines if line.lstrip().startswith("#") and line != _LEGEND]
    return lines[0] == f"npulab schedule {FORMAT}" and not remarks


SNAPSHOT = FileKind("snapshot", resembles=signed("npulab schedule "), proves=_is_plain_snapshot)


def format_snapshot(outline: Outline) -> str:
    lines = [
        f"npulab schedule {FORMAT}",
        *_figure_lines(_FIGURES.dump_python(outline.figures, mode="json", exclude_defaults=True)),
    ]
    lines += ["", _LEGEND]
    for schedule in outline.schedules:
        lines.append(f"ranks {as_ranges(schedule.ranks)}")
        for course in schedule.courses:
            lines.append(" ".join(["control", _quoted(course.node), *(f"{slot}×{n}" for slot, n in course.runs)]))
        for stream in schedule.streams:
            lines += ["stream", *map(_entry_line, stream)]
    return "\n".join(lines) + "\n"


def _figure_lines(figures: dict[str, Any]) -> Iterator[str]:
    for key, figure in figures.items():
        if isinstance(figure, dict):
            yield from (f"{key}.{part} = {amount}" for part, amount in figure.items())
        else:
            yield f"{key} = {_quoted(str(figure))}"


def _entry_line(entry: Entry) -> str:
    words = [entry.name, entry.op, entry.type, entry.engine, f"{entry.solo_ns}ns"]
    if entry.runs > 1:
        words.append(f"×{entry.runs}" + (f"({entry.critical}*)" if 0 < entry.critical < entry.runs else ""))
    words += ["after", *entry.waits] if entry.waits else []
    return f"  {'*' if entry.critical else '.'} {' '.join(map(_quoted, words))}"


def _quoted(word: str) -> str:
    plain = re.fullmatch(_PLAIN, word) and word.isprintable()
    return word if plain else json.dumps(word, ensure_ascii=not word.isprintable())


def read_snapshot(path: Path) -> Outline:
    try:
        first, *lines = path.read_text(encoding="utf-8-sig").strip().splitlines() or [""]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a schedule snapshot in UTF-8") from None
    if first.split()[:2] != ["npulab", "schedule"]:
        raise InputError(f"{path} is neither a run folder nor a schedule snapshot")
    if (found := first.split()[-1]) != str(FORMAT):
        raise InputError(f"{path} has format {found}, and this npulab reads format {FORMAT}; upgrade npulab")

    figures: dict[str, Any] = {}
    schedules: list[_Section] = []
    for number, line in enumerate(lines, 2):
        try:
            _read_line(line, figures, schedules)
        except (IndexError, TypeError, ValueError, InputError):
            raise InputError(f"{path} is damaged at line {number}: {line.strip()[:80]!r}") from None
    try:
        return Outline(
            _FIGURES.validate_python(figures),
            tuple(
                ScheduleOutline(tuple(ranks), tuple(map(tuple, streams)), tuple(taken))
                for ranks, streams, taken in schedules
            ),
        )
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {describe_invalid(error)}") from None


def _read_line(line: str, figures: dict[str, Any], schedules: list[_Section]) -> None:
    if line.lstrip().startswith("#"):
        return
    match [json.loads(word) if word.startswith('"') else word for word in _WORD.findall(line)]:
        case []:
            pass
        case [key, "=", figure]:
            section, _, part = key.rpartition(".")
            (figures.setdefault(section, {}) if section else figures)[part] = figure
        case ["ranks", ranks]:
            schedules.append(_Section(read_ranges(ranks, "rank"), [], []))
        case ["control", node, *bodies]:
            runs = tuple((slot, int(count)) for slot, count in (body.split("×") for body in bodies))
            schedules[-1].courses.append(Course(node, runs))
        case ["stream"]:
            schedules[-1].streams.append([])
        case ["*" | "." as mark, name, op, type, engine, solo, *rest]:
            entry = Entry(name, op, type, engine, int(solo.removesuffix("ns")), critical=int(mark == "*"))
            schedules[-1].streams[-1].append(_with_details(entry, rest))
        case _:
            raise ValueError(line)


def _with_details(entry: Entry, words: list[str]) -> Entry:
    if words and (found := _RUNS.fullmatch(words[0])):
        entry = replace(entry, runs=int(found[1]), critical=entry.critical * int(found[2] or found[1]))
        words = words[1:]
    if words[:1] not in ([], ["after"]):
        raise ValueError(words)
    return replace(entry, waits=tuple(words[1:]))
