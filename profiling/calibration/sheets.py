"""CSV files as a profiler or a spreadsheet saved them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from npulab.simulator.errors import InputError
from npulab.simulator.reading import reading

DELIMITERS = ",;\t|"
TITLE_LINES = 30
ABSENT = ("", "n/a", "na", "#n/a", "nan", "null", "none", "-")
_GROUPING = re.compile(r"[\s'’_]")  # noqa: RUF001
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_PLAIN_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?|-")


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    lines: list[Line]
    delimiter: str
    columns: dict[str, int]
    """The position of each column that we know, by our name for it."""

    def text(self, line: Line, column: str) -> str:
        """Empty if the column or the value is absent."""
        text = line.cells[self.columns[column]].strip() if column in self.columns else ""
        return "" if text.lower() in ABSENT else text

    def fault(self, line: Line, cause: object) -> InputError:
        return InputError(f"{self.path}, line {line.number}: {cause}")

    def decimal_mark(self, column: str) -> str:
        """Whether a column's numbers have a decimal point or a decimal comma, as any one of them shows."""
        unclear = None
        for line in self.lines:
            text = _GROUPING.sub("", self.text(line, column))
            marks = re.findall(r"[.,]", text)
            if _THOUSANDS.fullmatch(text):
                unclear = unclear or line
            elif marks:
                is_grouping = marks.count(marks[-1]) > 1
                return "." if (marks[-1] == ".") != is_grouping else ","
        if unclear and (self.delimiter == ";" or "," in self.text(unclear, column)):
            raise self.fault(
                unclear,
                f"{self.text(unclear, column)!r} may hold thousands or decimals; save {self.title(column)} with no "
                "thousands separator and two or four decimals",
            )
        return "."

    def number(self, line: Line, column: str, decimal_mark: str) -> float | None:
        if not (text := self.text(line, column)):
            return None
        digits = _GROUPING.sub("", text).replace("," if decimal_mark == "." else ".", "").replace(",", ".")
        if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", digits):
            raise self.fault(line, f"{self.title(column)} is {text!r}, which is no number from 0 up")
        return float(digits)

    def title(self, column: str) -> str:
        return self.header[self.columns[column]].strip()


def read_sheet(path: Path, titles: Mapping[str, Sequence[str]], signatures: Sequence[Sequence[str]]) -> Sheet:
    """`titles` lists what each column may be called. The header is the first line with all columns of a signature."""
    raw = reading(path).read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save the table as CSV")
    known = {_squeezed(title): column for column, spellings in titles.items() for title in (column, *spellings)}
    try:
        # Bytes of a legacy code page can only be in free text, which is written back as it came.
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
        for delimiter in DELIMITERS:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            for header in islice(reader, TITLE_LINES):
                named = [(known[key], index) for index, key in enumerate(map(_squeezed, header)) if key in known]
                columns = dict(reversed(named))
                if any(columns.keys() >= set(signature) for signature in signatures):
                    lines = [Line(reader.line_num, cells) for cells in reader]
                    return Sheet(path, header, _body(path, header, lines), delimiter, columns)
    except (csv.Error, UnicodeError) as error:
        raise InputError(f"{path} is not a CSV file: {error}") from None
    wanted = "; or ".join(", ".join(signature) for signature in signatures)
    raise InputError(f"{path} has no header with the columns {wanted}")


def _squeezed(title: str) -> str:
    return re.sub(r"[^a-z0-9]", "", title.lower().replace("µ", "u").replace("μ", "u"))


def _body(path: Path, header: list[str], lines: Iterable[Line]) -> list[Line]:
    """Without blank lines, notes of one cell and repeated headers, and with every line as wide as the header."""
    body = []
    for line in lines:
        if any(cell.strip() for cell in line.cells[len(header) :]):
            raise InputError(f"{path}, line {line.number}: {len(line.cells)} cells under {len(header)} columns")
        if sum(bool(cell.strip()) for cell in line.cells) > 1 and line.cells != header:
            body.append(Line(line.number, (line.cells + [""] * len(header))[: len(header)]))
    return body


def write_sheet(path: Path, rows: Iterable[Sequence[str]], delimiter: str = ",") -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(cell.strip())
    return f"'{cell}" if is_formula else cell
