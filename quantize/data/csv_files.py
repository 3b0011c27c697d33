"""Reads a CSV file as spreadsheets save one: in any locale, and with titles or totals around it."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Sequence

import charset_normalizer
import numpy as np

from quantize.data.tables import Table
from quantize.errors import DataError

Row = tuple[int, list[str]]  # With its line number.
_DELIMITERS = "\t;|,"  # A comma comes last, since it may also be a decimal mark.
_LOOKED_AT = 200  # Lines that decide the delimiter, and which columns hold numbers.
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean)\b.*", re.IGNORECASE)
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# For each decimal mark: a number, perhaps with its thousands in groups.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{other}\d{{2,3}})*\{other}\d{{3}})(\{mark}\d*)?(?<=[\d.,])"
        r"(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def read_csv(path: pathlib.Path) -> Table:
    decoded = charset_normalizer.from_path(path).best()
    if decoded is None:
        raise DataError("This is not a text file. Save the table as CSV.")
    text = re.sub(r'\A\ufeff?("?sep=.?"?(?=[\r\n]))?', "", str(decoded))
    try:
        delimiter = max(_DELIMITERS, key=lambda mark: _evenness(_rows(text, mark, _LOOKED_AT)))
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise DataError(f"This is not a CSV file ({error}). Save the table as CSV.") from None
    header, body = _header_and_body(rows)
    return _Sheet(header, body, delimiter).table()


def _rows(text: str, delimiter: str, count: int | None = None) -> list[Row]:
    """Leaves out empty rows and comments."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    filled = (row for row in rows if any(row[1]) and not row[1][0].startswith("# "))
    return list(itertools.islice(filled, count))


def _evenness(rows: Sequence[Row]) -> tuple[bool, float]:
    """Says whether a delimiter splits most rows alike, and what share of the cells are numbers."""
    widths = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
    cells = [cell for _, row in rows for cell in row if cell]
    share = sum(map(_is_number, cells)) / max(len(cells), 1)
    return 2 * max(widths.values(), default=0) > len(rows), share


def _bare(cell: str) -> str:
    """Returns a number without the signs of currency and the spaces that formatting adds."""
    cell = unicodedata.normalize("NFKC", cell).casefold().replace("\u2212", "-")
    cell = "".join(c for c in cell if c not in " '\u2019=\"" and unicodedata.category(c) != "Sc")
    return _TRUTHS.get(cell) or re.sub(r"^\((.*)\)$|^([^-]*)-$", r"-\1\2", cell)


def _marks(cell: str) -> str:
    """Returns the decimal marks with which a cell is a number."""
    bare = _bare(cell).removesuffix("%")
    has_digit = any(map(str.isdigit, bare))
    return "".join(mark for mark, form in _NUMBERS.items() if has_digit and form.fullmatch(bare))


def _is_number(cell: str) -> bool:
    return bool(_marks(cell))


def _header_and_body(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Drops titles, footnotes and totals, which fill few cells or say what they are."""

    def filled(row: Row) -> int:
        return sum(map(bool, row[1]))

    def is_aside(row: Row) -> bool:
        is_text = not any(map(_is_number, row[1]))
        return filled(row) < width and (is_text or 2 * filled(row) < width) and filled(row) <= 2

    width = int(np.median([filled(row) for row in rows[:_LOOKED_AT]] or [0]))
    rows = list(
        itertools.dropwhile(lambda row: is_aside(row) and filled(row) < max(width - 1, 2), rows)
    )
    while rows and (is_aside(rows[-1]) or _TOTAL.fullmatch(next(filter(None, rows[-1][1])))):
        rows.pop()
    if len(rows) > 1 and _is_header(rows[0][1], rows[1][1]):
        return rows[0][1], [row for row in rows[1:] if row[1] != rows[0][1]]
    if not rows or not any(map(_is_number, rows[0][1])):
        raise DataError("The table has no samples. Give a row for each, under the columns' names.")
    return [f"column {i + 1}" for i in range(len(rows[0][1]))], rows


def _is_header(first: list[str], second: list[str]) -> bool:
    """A name stands above a number, or above text; pandas names columns 0, 1, 2 by itself."""
    names = [cell for cell in first if cell]
    is_counting = len(names) > 2 and names == list(map(str, range(len(names))))
    is_above_number = any(a and not _is_number(a) and _is_number(b) for a, b in zip(first, second))
    return is_counting or is_above_number or not any(map(_is_number, first))


class _Sheet:
    def __init__(self, header: list[str], body: list[Row], delimiter: str) -> None:
        self._body, self._delimiter = body, delimiter
        for line, cells in body:
            if any(cells[len(header) :]):
                raise DataError(
                    f"Line {line} has {len(cells)} cells, but there are {len(header)} columns. Put "
                    f"values that hold {delimiter!r} in quotes."
                )
            cells += [""] * (len(header) - len(cells))
        used = [i for i, name in enumerate(header) if name or any(row[i] for _, row in body)]
        self._names = [header[i] for i in used]
        self._columns = [np.array([cells[i] for _, cells in body], object) for i in used]

    def table(self) -> Table:
        return Table(self._names, self._columns.__getitem__, self._numbers, self._is_numeric)

    def _is_numeric(self, column: int) -> bool:
        cells = list(filter(None, self._columns[column][:_LOOKED_AT]))
        return 2 * sum(map(_is_number, cells)) > len(cells)

    @functools.cached_property
    def _mark(self) -> str | None:
        """The decimal mark, from the first cells that can be read in one way only."""
        cells = (cell for _, row in self._body for cell in row if "." in cell or "," in cell)
        sure = itertools.islice(filter(_NUMBERS.__contains__, map(_marks, cells)), _LOOKED_AT)
        return max(counts := collections.Counter(sure), key=counts.__getitem__, default=None)

    def _numbers(self, column: int) -> np.ndarray:
        mark = self._mark or ("." if self._delimiter == "," else None)
        for dtype in (np.int64, np.float64) if mark == "." else (np.int64,):
            try:  # Most files hold plain numbers.
                if np.isfinite(values := self._columns[column].astype(dtype)).all():
                    return values
            except (ValueError, OverflowError):
                continue
        return np.array([self._number(row, column, mark) for row in range(len(self._body))])

    def _number(self, row: int, column: int, mark: str | None) -> float:
        cell = self._columns[column][row]
        bare, marks = _bare(cell), _marks(cell)
        where = f"Line {self._body[row][0]} has {cell!r} in the column {self._names[column]!r}"
        if not marks or (mark or ".") not in marks:
            raise DataError(
                f"{where}, which needs a number like the others. Fill it in as training did, or "
                "remove the row."
            )
        if mark is None and re.search("[.,]", bare):
            raise DataError(
                f"{where}, and no other value shows whether that mark is for decimals or for "
                "thousands. Save the table with commas between cells, and points in numbers."
            )
        digits = bare.replace("." if mark == "," else ",", "").replace(",", ".")
        return float(digits.removesuffix("%")) / (100 if digits.endswith("%") else 1)
