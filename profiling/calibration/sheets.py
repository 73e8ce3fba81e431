"""CSV files as a profiler or a spreadsheet saved them."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unicodedata import normalize

from npulab.simulator.errors import InputError
from npulab.simulator.reading import decode, reading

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

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    lines: list[Line]
    delimiter: str
    columns: dict[str, int]
    """The position of each column that we know, by our name for it."""
    encoding: str
    """The encoding for a copy, so that the program that saved the table reads that rightly too."""

    def text(self, line: Line, column: str) -> str:
        """The text of a cell, which is empty if the column or the value is absent."""
        text = line.cells[self.columns[column]].strip() if column in self.columns else ""
        return "" if text.lower() in ABSENT else text

    def fault(self, line: Line, cause: object) -> InputError:
        return InputError(f"{self.path}, line {line.number}: {cause}")

    def decimal_mark(self, column: str, witness: str) -> str:
        """Whether a column has a decimal point or a decimal comma, as any number in it or in `witness` shows."""
        unclear = None
        for name, line in product((column, witness), self.lines):
            text = self._digits(line, name)
            marks = re.findall(r"[.,]", text)
            if _THOUSANDS.fullmatch(text):
                unclear = unclear or (line if name == column else None)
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
        written, grouping = self._digits(line, column), "," if decimal_mark == "." else "."
        if re.search(rf"[{grouping}](?!(\d\d[{grouping}])*\d{{3}}(?!\d))\d", written):
            raise self.fault(line, f"{self.title(column)} is {text!r}, but the decimal mark is {decimal_mark!r}")
        digits = written.replace(grouping, "").replace(",", ".")
        if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", digits):
            raise self.fault(line, f"{self.title(column)} is {text!r}, which is no number from 0 up")
        return float(digits)

    def _digits(self, line: Line, column: str) -> str:
        return _GROUPING.sub("", normalize("NFKC", self.text(line, column)))

    def title(self, column: str) -> str:
        return self.header[self.columns[column]].strip()

    def write_copy(self, file: Path, rows: Iterable[Sequence[str]]) -> None:
        with file.open("w", encoding=self.encoding, newline="") as copy:
            csv.writer(copy, delimiter=self.delimiter).writerows(map(_escape_formula, row) for row in rows)


def read_sheet(path: Path, titles: Mapping[str, Sequence[str]], signatures: Sequence[Sequence[str]]) -> Sheet:
    """Read a table whose header is the first line with all of a signature. `titles` lists each column's names."""
    raw = reading(path).read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save the table as CSV")
    decoded = decode(raw, path)
    encoding = "utf-8-sig" if decoded.bom or decoded.encoding.startswith(("utf_16", "utf_32")) else decoded.encoding
    text = io.StringIO(str(decoded), newline="").readlines()
    for start, delimiter in product(range(min(TITLE_LINES, len(text))), DELIMITERS):
        try:
            first = next(_lines(path, text, start, delimiter))
        except InputError:  # a title may hold anything
            continue
        columns = _columns(first.cells, titles)
        if needed := next((each for each in signatures if columns.keys() >= set(each)), None):
            _, *lines = _lines(path, text, start, delimiter, max(columns[name][0] for name in needed))
            chosen = {name: places[0] for name, places in columns.items()}
            sheet = Sheet(path, first.cells, list(_body(path, first.cells, lines)), delimiter, chosen, encoding)
            _require_one_meaning(sheet, columns)
            return sheet
    wanted = "; or ".join(", ".join(signature) for signature in signatures)
    raise InputError(f"{path} has no header with the columns {wanted}")


def _lines(path: Path, text: Sequence[str], start: int, delimiter: str, row_marks: int | None = None) -> Iterator[Line]:
    """The CSV records from line `start` on.

    A quoted cell may hold line breaks, but not whole rows, which have at least `row_marks` delimiters.
    Arrow's reader is no use here: it takes neither rows of several widths, nor an open quote for a fault.
    """
    reader, done = csv.reader(text[start:], delimiter=delimiter, skipinitialspace=True), start
    try:
        for cells in reader:
            spanned = text[done : start + reader.line_num]
            has_rows = row_marks and sum(line.count(delimiter) >= row_marks for line in spanned) > 1
            if has_rows or (any("\n" in cell or "\r" in cell for cell in cells) and _is_open(spanned, delimiter)):
                raise csv.Error
            yield Line(done + 1, cells)
            done += len(spanned)
    except csv.Error:
        raise InputError(
            f"{path}, line {done + 1}: a cell opens a quote and does not close it, or is far too long; "
            'close it, and write any " within the cell as ""'
        ) from None


def _is_open(spanned: Sequence[str], delimiter: str) -> bool:
    try:
        list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


def _columns(header: Sequence[str], titles: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """Where each column stands under the first of its titles that the header has."""
    places = defaultdict(list)
    for index, title in enumerate(header):
        places[title_key(title)].append(index)
    spellings = ((name, title_key(title)) for name, others in titles.items() for title in reversed([name, *others]))
    return {name: places[title] for name, title in spellings if title in places}


def title_key(title: str) -> str:
    """A title's letters and digits alone. A µ becomes u: one byte is too little to tell its code page by."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r"[^\0-\x7f](?=s\b)", "u", title.lower()))


def _body(path: Path, header: list[str], lines: Iterable[Line]) -> Iterator[Line]:
    """The rows, each as wide as the header, without blank lines and repeated headers."""
    titles = set(header) - {""}
    for line in lines:
        if len(titles.intersection(line.cells)) > len(titles) // 2:
            if list(map(title_key, line.cells)) != list(map(title_key, header)):
                raise InputError(f"{path}, line {line.number}: a second table starts, with other columns; split them")
        elif any(cell.strip() for cell in line.cells[len(header) :]):
            raise InputError(f"{path}, line {line.number}: {len(line.cells)} cells under {len(header)} columns")
        elif line.filled:
            yield Line(line.number, (line.cells + [""] * len(header))[: len(header)])


def _require_one_meaning(sheet: Sheet, columns: Mapping[str, Sequence[int]]) -> None:
    for name, places in columns.items():
        for line in sheet.lines if places[1:] else ():
            if len({line.cells[place].strip() for place in places}) > 1:
                raise sheet.fault(line, f"{len(places)} columns are called {sheet.title(name)}, and differ; keep one")


def _escape_formula(cell: str) -> str:
    """A cell, quoted if it starts like a formula, which a spreadsheet would run."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(cell.strip())
    return f"'{cell}" if is_formula else cell
