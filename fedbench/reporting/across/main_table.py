"""The main table: the settings side by side, and each row's mean rank over them."""

from collections.abc import Sequence
from dataclasses import replace

from fedbench.reporting import notes, sheets
from fedbench.reporting.across.ranking import Ranking
from fedbench.reporting.analysis import Analysis
from fedbench.reporting.columns import SCORES
from fedbench.reporting.labels import with_common_labels
from fedbench.reporting.sheets import ABSENT, Cell, Sheet
from fedbench.reporting.tables import Row, Table, group_by
from fedbench.reporting.wording import series

#: With more columns of numbers than a page can take, each metric gets a table of its own.
_MOST_COLUMNS = 12
_MEAN_RANK = "Mean rank"


def rankings(analyses: Sequence[Analysis]) -> list[Ranking]:
    """Return one entry for each column of the main table that several settings have."""
    tables = with_common_labels([analysis.table for analysis in analyses], _shown_options)
    pairs = zip(analyses, tables, strict=True)
    cases = [(key, table) for analysis, table in pairs for key in table.chosen or analysis.focus]
    groups = (own for own in group_by(cases, lambda case: case[0]) if len(own) > 1)
    return [Ranking(own[0][0], [table for _, table in own]) for own in groups]


def _shown_options(rows: Sequence[Row]) -> list[str]:
    """Return the options that any setting's labels give. In the others, settings may differ."""
    return [name for row in rows for name in row.shown]


def main_tables(found: Sequence[Ranking]) -> list[Sheet]:
    """Lay out the settings side by side. No score is averaged across them."""
    if found and sum(len(ranking.tables) + 1 for ranking in found) <= _MOST_COLUMNS:
        return [_side_by_side(found)]
    return [_side_by_side([ranking]) for ranking in found]


def _side_by_side(found: Sequence[Ranking]) -> Sheet:
    tables = list(dict.fromkeys(table for ranking in found for table in ranking.tables))
    rows = sorted((row for table in tables for row in table.rows), key=lambda row: row.place)
    merged, keys = replace(tables[0], rows=rows), [ranking.key for ranking in found]
    # A mark that a row has in every setting goes on its name, the others on its cells.
    marks = {
        same[0].label: "".join(m for m in notes.MARKS if all(m in notes.marks(r) for r in same))
        for same in group_by(rows, lambda row: row.label)
    }
    uneven = len({len(row.runs) for row in rows if row.runs}) > 1
    columns = [
        (table.title, table.heading(ranking.key), _cells(table, ranking.key, marks, counts=uneven))
        for table in tables
        for ranking in found
        if table in ranking.tables
    ]
    ranked = [ranking for ranking in found if ranking.key in SCORES and ranking.mean_ranks]
    columns += [(_MEAN_RANK, r.tables[0].heading(r.key), _mean_ranks(r)) for r in ranked]
    grid = [[cells.get(label, Cell(ABSENT)) for *_, cells in columns] for label in marks]
    names = [Cell(label, marks=own) for label, own in marks.items()]
    settings, metrics = [column[0] for column in columns], [column[1] for column in columns]
    if len(found) > 1:
        header, groups = ["Method", *metrics], ["", *settings]
    elif len(tables) <= max(len(marks), _MOST_COLUMNS // 2):
        header, groups = ["Method", *settings], []
    else:
        header, groups = ["Setting", *(name.text + name.marks for name in names)], []
        names, grid = [*map(Cell, settings)], [[*line] for line in zip(*grid, strict=True)]
    caption = f"{sheets.units(merged, keys)} A method's options may differ between settings."
    if uneven:
        caption += " n is the number of seeds."
    if ranked:
        caption += " The mean rank is over the settings, among the methods that have them all, and"
        caption += " comes from the unrounded means."
    caption += sheets.bold_means(keys, "setting")
    footer = notes.variants(rows) + notes.footnotes(rows) + notes.warnings(tables)
    footer += sheets.explanations(merged, keys, ())
    footer += [text for ranking in ranked for text in ranking.verdict()]
    lines = [[name, *line] for name, line in zip(names, grid, strict=True)]
    title = f"{series(dict.fromkeys(metrics))} across the settings"
    return Sheet(title, caption, header, lines, footer, groups)


def _cells(table: Table, key: str, on_names: dict[str, str], *, counts: bool) -> dict[str, Cell]:
    """Return a column by label. If `counts`, each cell says over how many seeds it is."""
    cells = {}
    for row, cell in zip(table.rows, sheets.column(table, key), strict=True):
        needs_count = counts and row.values(key) and "(n=" not in cell.text
        text = cell.text + (f" (n={len(row.runs)})" if needs_count else "")
        own = "".join(mark for mark in notes.marks(row) if mark not in on_names[row.label])
        cells[row.label] = replace(cell, text=text, marks=own)
    return cells


def _mean_ranks(ranking: Ranking) -> dict[str, Cell]:
    best = min(ranking.mean_ranks.values())
    return {k: Cell(f"{v:.2f}", v, rank=int(v == best)) for k, v in ranking.mean_ranks.items()}
