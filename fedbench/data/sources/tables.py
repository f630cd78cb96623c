"""Tables: CSV files with a header, one column of labels, and numbers or text in the others."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.data.delimited import Row, Sheet, read_sheet
from fedbench.data.encoding import Column, Values, category, confirm
from fedbench.data.numbers import Notation, is_missing
from fedbench.data.partition import Index
from fedbench.data.sources.pool import (
    TABLE_OPTIONS,
    Pool,
    SourceOptions,
    Warn,
    labelled,
    numbered,
    test_mask,
)
from fedbench.errors import InputError, listing, suggestion

LABEL_NAMES = ("label", "class", "target", "y")
#: Codes that lose a sign or a zero when they are read as numbers.
_PADDED = re.compile(r"\+[\d.]+|-?0\d[\d.]*|-?\d*\.\d*0", re.ASCII)
_ADVICE = " Mend it, or name the column in --text_columns or --drop_columns."


def column_key(name: str) -> str:
    """Return what different spellings of a column's name have in common."""
    return " ".join(name.casefold().replace("_", " ").split())


def position(sheet: Sheet, name: str) -> int:
    """Find a column, whatever its case and spacing."""
    header = sheet.header.cells
    found = [j for j, cell in enumerate(header) if cell == name] or [
        j for j, cell in enumerate(header) if column_key(cell) == column_key(name)
    ]
    if len(found) != 1:
        hint = "" if found else suggestion(name, header)
        raise InputError(f"{sheet.path} has {len(found) or 'no'} columns named {name!r}.{hint}")
    return found[0]


def open_labelled(path: Path, label_column: str | None) -> tuple[Sheet, int]:
    """Return a table that has rows, and the position of its labels."""
    wanted = [column_key(label_column)] if label_column else LABEL_NAMES
    sheet = read_sheet(
        path,
        lambda cells: (
            sum(map(bool, cells)) > 1 and any(column_key(cell) in wanted for cell in cells)
        ),
        f"that names the column {' or '.join(wanted)}: give yours as --label_column",
    )
    found = (
        [label_column]
        if label_column
        else [c for c in sheet.header.cells if column_key(c) in wanted]
    )
    if len(found) > 1:
        raise InputError(f"{path}: the labels may be in {listing(found)}. Give --label_column.")
    if not sheet.rows:
        raise InputError(f"{path} has no rows below its header")
    j = position(sheet, found[0])
    if not label_column and any(row.cells[j] == found[0] for row in sheet.rows):
        raise InputError(
            f"{path}, line {sheet.header.line} may be no header: {found[0]!r} is also a value "
            "below it. Add a header, or confirm this one with --label_column."
        )
    return sheet, j


def read_labels(opened: Sequence[tuple[Sheet, int]], warn: Warn) -> tuple[Index, list[str]]:
    """Number the labels of these tables, whatever their case."""
    texts = [[row.cells[j] for row in sheet.rows] for sheet, j in opened]
    cells, numbers = [*chain(*texts)], [*map(_as_numbers, texts)]
    numeric = None not in numbers
    # Among words, "none" can be a class, and so can "-" beside "+".
    classes = () if numeric else ("none", "-") if "+" in cells else ("none",)
    for sheet, j in opened:
        for row in sheet.rows:
            if is_missing(cell := row.cells[j]) and cell.casefold() not in classes:
                raise InputError(
                    f"{sheet.path}, line {row.line}: {sheet.header.cells[j]} is missing. "
                    "Fill it in, or delete that line."
                )
    values: Iterable[object] = chain(*filter(None, numbers)) if numeric else cells
    y, names = labelled(values, opened[0][0].path, fold=True)
    _tell_merged(cells, y, "class", warn)
    return y, names


def _tell_merged(cells: list[str], numbers: Index, kind: str, warn: Warn) -> None:
    spellings: dict[int, list[str]] = {}
    for number, cell in sorted({*zip(numbers.tolist(), cells, strict=True)}):
        spellings.setdefault(number, []).append(repr(cell))
    if merged := [" = ".join(same) for same in spellings.values() if len(same) > 1]:
        warn(f"these spellings are taken as one {kind}: {listing(merged)}")


def _as_numbers(texts: list[str]) -> list[float | None] | None:
    """Return a column as numbers, if all of it that is not missing can be."""
    for notation in map(Notation, ".,"):
        numbers = {text: notation.parse(text) for text in set(texts) if not is_missing(text)}
        if None not in numbers.values():
            return [*map(numbers.get, texts)]
    return None


def read_tables(train: Path, test: Path | None, options: SourceOptions, warn: Warn) -> Pool:
    """Read a table, and perhaps a second one with its test rows."""
    opened = [open_labelled(path, options.label_column) for path in (train, test) if path]
    sheets, (first, label) = [sheet for sheet, _ in opened], opened[0]
    special = [name for name in (options.client_column, *options.drop_columns) if name]
    left_out = {label, *(position(first, name) for name in special)}
    texts = {position(first, name) for name in options.text_columns}
    columns = []
    for j, name in enumerate(first.header.cells):
        if not name or name.startswith("Unnamed: "):  # pandas' row numbers
            warn(f"column {j + 1} of {train} has no name, so it is left out")
        elif j not in left_out:
            is_text = j in texts or not _mostly_numbers(row.cells[j] for row in first.rows)
            columns.append(Column(name=name, categories=[] if is_text else None))
    if not columns:
        raise InputError(f"{train} has no column besides its labels")
    notations = [_notation(sheet, columns, options.decimal) for sheet in sheets]
    parts = [_values(sheet, columns, n) for sheet, n in zip(sheets, notations, strict=True)]
    y, class_names = read_labels(opened, warn)
    owners, owner_names = None, list[str]()
    if client := options.client_column:
        places = [(sheet, position(sheet, client)) for sheet in sheets]
        cells = [row.cells[j] for sheet, j in places for row in sheet.rows]
        if "" in cells:
            raise InputError(f"{train}: {client} is empty in {cells.count('')} rows")
        if odd := sorted(filter(is_missing, set(cells))):
            warn(f"in {client}, {listing(map(repr, odd))} is taken as a client, not as missing")
        owners, owner_names = numbered(cells, counting=True, fold=True)
        _tell_merged(cells, owners, "client", warn)
    return Pool(
        y,
        no_inputs,
        class_names,
        is_test=test_mask(*(len(sheet.rows) for sheet in sheets)) if test else None,
        owners=owners,
        owner_names=owner_names,
        table={c.name: np.concatenate([part[c.name] for part in parts]) for c in columns},
        notations=notations,
        heeded=TABLE_OPTIONS,
    )


def no_inputs(index: Index) -> Values:
    """Stand for a table's `read` until its encoding is fitted."""
    raise AssertionError("a table has no inputs before it is encoded")


def read_rows(path: Path, columns: Sequence[Column], decimal: str | None) -> dict[str, Values]:
    """Read the values of these columns from a table to be labelled. Others are ignored."""
    keys = {column_key(column.name) for column in columns}
    sheet = read_sheet(
        path,
        lambda cells: 2 * len(keys & {*map(column_key, cells)}) > len(keys),
        f"that names the columns {listing(column.name for column in columns)}",
    )
    if not sheet.rows:
        raise InputError(f"{path} has no rows below its header")
    notation = _notation(sheet, columns, decimal)
    confirm([notation], columns)
    return _values(sheet, columns, notation)


def values_in(frame: Any, columns: Sequence[Column]) -> dict[str, Values]:
    """Read these columns from a data frame, or from a dict of lists."""
    names = list(frame.keys())
    if len({len(frame[name]) for name in names}) > 1:
        raise InputError("the table's columns differ in length")
    cells = zip(*(map(str, frame[name]) for name in names), strict=True)
    rows = [Row(i + 1, [cell.strip() for cell in row], "") for i, row in enumerate(cells)]
    sheet = Sheet(Path("the table"), Row(0, [str(name) for name in names], ""), rows)
    for column in columns:
        if (code := next(filter(_PADDED.fullmatch, column.categories or ()), None)) and any(
            isinstance(value, Real) and not is_missing(str(value))
            for value in frame[names[position(sheet, column.name)]]
        ):
            raise InputError(
                f"the column {column.name} holds numbers, which cannot spell its category "
                f"{code!r}. Give it as text, as pandas does with dtype=str."
            )
    return _values(sheet, columns, Notation("."))


def _notation(sheet: Sheet, columns: Sequence[Column], decimal: str | None) -> Notation:
    numeric = [position(sheet, column.name) for column in columns if column.categories is None]
    advice = "Pass --decimal , or --decimal ."
    return Notation(decimal) if decimal else Notation.of(sheet, numeric, advice)


def _values(sheet: Sheet, columns: Sequence[Column], notation: Notation) -> dict[str, Values]:
    """Read each column as the kind that it is declared to be."""
    places = {column.name: position(sheet, column.name) for column in columns}
    numeric = [places[column.name] for column in columns if column.categories is None]

    def texts(j: int) -> Values:
        spellings = {cell: category(cell) for cell in {row.cells[j] for row in sheet.rows}}
        return np.array([spellings[row.cells[j]] for row in sheet.rows], dtype=object)

    return {
        name: np.array(notation.column(sheet, j, _ADVICE)) if j in numeric else texts(j)
        for name, j in places.items()
    }


def _mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether over half of the values are numbers; the rest are then mistakes, and are named."""
    counts = Counter(cell for cell in cells if not is_missing(cell))
    running = accumulate(n * Notation.could_be_number(cell) for cell, n in counts.items())
    half = counts.total() / 2
    return not counts or any(numbers > half for numbers in running)
