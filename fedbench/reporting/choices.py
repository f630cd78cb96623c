"""Apply the user's choice of rows, columns and names. A choice that fits nothing is refused."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fedbench.core.errors import InputError, listing, suggestion
from fedbench.reporting import columns
from fedbench.reporting.analysis import Analysis, describes, rows_named
from fedbench.reporting.options import assignment, printable
from fedbench.reporting.tables import Row, Table, group_by


def chosen(
    tables: Sequence[Table], rows: Sequence[str], titles: Sequence[str], decimals: int
) -> list[Table]:
    """Keep the named rows and columns, in the order of their names. No names mean all."""
    for name in rows:
        if not any(row.runs for table in tables for row in rows_named(table.rows, name)):
            raise _unknown(
                "--rows", name, (row.label for t in tables for row in t.rows if row.runs)
            )
    picked = [replace(table, rows=_picked_rows(table, rows)) for table in tables]
    picked = [table for table in picked if any(row.runs for row in table.rows)]
    for name in titles:
        if not any(_column_key(table, name) for table in picked):
            known = (key for table in picked for key in _columns_of(table))
            raise _unknown("--columns", name, (columns.SCORES.get(key, key) for key in known))
    return [replace(t, chosen=_picked_columns(t, titles), decimals=decimals) for t in picked]


def renamed(analyses: Sequence[Analysis], pairs: Sequence[str]) -> list[Analysis]:
    """Apply pairs of the form OLD=NEW to rows, settings and columns."""
    tables = [analysis.table for analysis in analyses]
    names = dict(_split_pair(pair, tables) for pair in pairs)
    # "Local" is both a method and a column. The row is meant, as the column also has its key.
    rows = [row for table in tables for row in table.rows]
    others = {old: new for old, new in names.items() if not any(_names_row(old, r) for r in rows)}
    found = [
        _changed(a, _renamed_table(a.table, others), lambda row: _renamed_row(row, names))
        for a in analyses
    ]
    groups = [[row.label for row in analysis.table.rows] for analysis in found]
    for labels in (*groups, [analysis.table.title for analysis in found]) if names else ():
        if twice := [same[0] for same in group_by(labels, str) if len(same) > 1]:
            raise InputError(f"--rename gives two rows or tables the name {twice[0]}")
    return found


def in_words(analyses: Sequence[Analysis]) -> list[Analysis]:
    """Return the analyses as a paper shows them, with words in place of options' names."""
    return [
        _changed(a, replace(a.table, in_words=True), lambda row: replace(row, in_words=True))
        for a in analyses
    ]


def _changed(analysis: Analysis, table: Table, change: Callable[[Row], Row]) -> Analysis:
    rows = {row: change(row) for row in table.rows}
    candidates = [rows[row] for row in analysis.candidates]
    return replace(analysis, table=replace(table, rows=[*rows.values()]), candidates=candidates)


def _picked_rows(table: Table, names: Sequence[str]) -> list[Row]:
    places: dict[Row, int] = {}
    for place, name in enumerate(names):
        for row in rows_named(table.rows, name):
            places.setdefault(row, place)
    return [replace(row, place=place) for row, place in places.items()] if names else table.rows


def _picked_columns(table: Table, names: Sequence[str]) -> tuple[str, ...] | None:
    keys = dict.fromkeys(key for name in names for key in _column_key(table, name))
    return tuple(keys) or None


def _columns_of(table: Table) -> list[str]:
    """Return the keys of all columns that a table could show, with its usual metrics first."""
    stored = dict.fromkeys(key for row in table.rows for run in row.runs for key in run.metrics)
    return list(dict.fromkeys([*table.metrics, *filter(table.defines, stored)]))


def _column_key(table: Table, name: str) -> list[str]:
    spellings = {key: (key, columns.title(key)) for key in _columns_of(table)}
    return [key for key, own in spellings.items() if name.casefold() in map(str.casefold, own)][:1]


def _split_pair(pair: str, tables: Sequence[Table]) -> tuple[str, str]:
    """Split OLD=NEW after the longest OLD that names something, as both sides may hold an =."""

    def names_something(old: str, table: Table) -> bool:
        is_row = any(_names_row(old, row) for row in table.rows)
        return is_row or old in (table.name, table.title) or bool(_column_key(table, old))

    for place in reversed([index for index, character in enumerate(pair) if character == "="]):
        old, new = pair[:place].strip(), pair[place + 1 :].strip()
        if new and any(names_something(old, table) for table in tables):
            return old, printable(new)
    known = [*(row.label for t in tables for row in t.rows), *(table.title for table in tables)]
    known += [columns.title(key) for table in tables for key in table.keys]
    raise _unknown("--rename", pair.rpartition("=")[0], known)


def _names_row(old: str, row: Row) -> bool:
    return old == row.label or describes(old, row, row.name)


def _renamed_row(row: Row, names: dict[str, str]) -> Row:
    """Give a row the new name that fits it most closely. Options that it leaves open stay."""
    if not (fitting := [old for old in names if _names_row(old, row)]):
        source, _, head = row.name.partition(" + ")
        follows_backbone = row.first.backbone_source and source in names
        return replace(row, name=f"{names[source]} + {head}") if follows_backbone else row
    old = max(fitting, key=len)
    said = f"{old} ".casefold()
    implied = (n for n, v in row.options.items() if f" {assignment(n, v)} ".casefold() in said)
    return replace(row, name=names[old], implied=tuple(implied), variation=None)


def _renamed_table(table: Table, names: dict[str, str]) -> Table:
    headings = {key: new for old, new in names.items() for key in _column_key(table, old)}
    if table.title in names:
        return replace(table, name=names[table.title], shown=(), details=(), headings=headings)
    return replace(table, name=names.get(table.name, table.name), headings=headings)


def _unknown(flag: str, name: str, known: Iterable[str]) -> InputError:
    names = dict.fromkeys(known)
    return InputError(f"{flag} {name} is not one of {listing(names, 20)}.{suggestion(name, names)}")
