"""Read a CSV file as people save it: any usual separator, with titles above and empty rows."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedbench.errors import InputError, listing
from fedbench.files import read_text

SUFFIXES = (".csv", ".tsv", ".tab")
LARGEST_FILE = 2**30  # bytes
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 100


class Row(NamedTuple):
    """A record: its first line's number, its cells without surrounding space, and its own text."""

    line: int
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Sheet:
    """A header, and the rows below it, each as wide as the header."""

    path: Path
    header: Row
    rows: list[Row]
    encoding: str = ""
    separator: str = ","
    #: The rows above the header.
    titles: Sequence[Row] = ()


def read_sheet(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, *, repeats: bool = True
) -> Sheet:
    """Read the table that starts at the first row that `is_header` accepts, as `wanted` says.

    With `repeats`, later copies of that row, as joined files have them, are left out.
    """
    text, encoding = read_text(path, LARGEST_FILE)
    top = text[: 2**24]
    found = {separator: _header(path, top, separator, is_header) for separator in _SEPARATORS}
    headers = {separator: header for separator, header in found.items() if header}
    if not headers:
        seen = (row.cells for separator in _SEPARATORS for row in _top(path, top, separator))
        widest = [" ".join(cell[:60].split()) for cell in max(seen, key=len, default=[])]
        raise InputError(f"{path} has no row {wanted}. Its widest is: {listing(widest, 40)}")
    separator = max(headers, key=lambda s: len(headers[s].cells))
    header, rows, titles = headers[separator], [], []
    width = len(header.cells)
    for row in _rows(path, text, separator):
        if row.line < header.line:
            titles.append(row)
        if row.line <= header.line or (repeats and row.cells[:width] == header.cells):
            continue
        if len(row.cells) < width or any(row.cells[width:]):
            raise InputError(
                f"{path}, line {row.line}: {len(row.cells)} cells, but the header in line "
                f"{header.line} has {width}. Mend or delete that line."
            )
        rows.append(row)
    # With a full row above it, the header is likely a row of values that only looks like one.
    for row in titles:
        if sum(map(bool, row.cells)) >= max(2, sum(map(bool, header.cells))):
            raise InputError(
                f"{path}, line {row.line} is as wide as the table, but is not a row {wanted}. "
                "If it is a title, delete it."
            )
    return Sheet(path, header, rows, encoding, separator, titles)


def _header(
    path: Path, text: str, separator: str, accept: Callable[[list[str]], bool]
) -> Row | None:
    for row in _top(path, text, separator):
        cells = list(row.cells)
        while not cells[-1]:
            cells.pop()
        if accept(cells):
            return row._replace(cells=cells)
    return None


def _top(path: Path, text: str, separator: str) -> Iterator[Row]:
    with suppress(InputError):  # With the wrong separator, quotes may not pair up.
        yield from islice(_rows(path, text, separator, strict=False), _MOST_TITLE_ROWS)


def _rows(path: Path, text: str, separator: str, *, strict: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            taken.append(line)
            yield line

    reader, line = csv.reader(lines(), delimiter=separator, skipinitialspace=True), 1
    try:
        for raw in reader:
            cells, own = [cell.strip() for cell in raw], "".join(taken)
            if strict and len(taken) > 1 and not _quotes_pair_up(taken, separator):
                raise csv.Error("a quotation mark is never closed")
            if any(cells):
                yield Row(line, cells, own)
            line = reader.line_num + 1
            taken.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from None


def _quotes_pair_up(lines: list[str], separator: str) -> bool:
    """Whether a record of several lines is meant as one, and not joined by stray quotes."""
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
