"""The labels that tell a report's rows apart, and the titles that tell its tables apart."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedbench.reporting.options import CONDITIONS, OFF, STRENGTHS, printable
from fedbench.reporting.tables import Row, Table, group_by, value_key

_Options = Callable[[Sequence[Row]], list[str]]
#: The options that say how a backbone is trained.
_FINE_TUNING = ("freeze", "lora", "precision")
#: The options that name a robust rule: the run's own, and that of a head's backbone.
DEFENCES = ("aggregator", "backbone.aggregator")
#: What a study's grid adds to the name of a federation, for conditions that a title gives anyway.
_GRID_WORDS = re.compile(r"_(long_tail|label_noise|noisy_clients)(\d+(?:\.\d+)?)(?=_|$)")


def differing(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the names whose values are not the same in all tables."""
    names = sorted({name for table in tables for name in table})
    return [name for name in names if len({value_key(table.get(name)) for table in tables}) > 1]


def differing_in_effect(rows: Sequence[Row]) -> list[str]:
    """Return the options whose values differ between the rows on which they have an effect."""
    return [
        name
        for name in differing([row.options for row in rows])
        if len({value_key(row.options.get(name)) for row in rows if row.reads(name)}) > 1
    ]


def _varied_options(rows: Sequence[Row]) -> list[str]:
    """Return the options that tell some rows of one name apart."""
    names = differing_in_effect(rows)
    # Where a backbone's run is gone, its options are unknown, not different.
    known = [row for row in rows if "backbone.goal" not in row.options]
    if len(known) < len(rows):
        kept = {"backbone.goal", *differing_in_effect(known)}
        return [name for name in names if name in kept or not name.startswith("backbone.")]
    return names


def labelled_together(rows: Sequence[Row], options_of: _Options = _varied_options) -> list[Row]:
    """Return copies of rows from several tables, with labels that tell them all apart.

    `options_of` gets the rows of one name, and returns the options that all their labels give.
    """
    more = {same[0].name: options_of(same) for same in group_by(rows, lambda row: row.name)}
    shown = ({*row.shown, *more[row.name]} & row.options.keys() for row in rows)
    return [replace(row, shown=tuple(sorted(own))) for row, own in zip(rows, shown, strict=True)]


def with_common_labels(
    tables: Sequence[Table], options_of: _Options = _varied_options
) -> list[Table]:
    """Return copies of the tables, with their rows `labelled_together`."""
    rows = [row for table in tables for row in table.rows]
    new = dict(zip(rows, labelled_together(rows, options_of), strict=True))
    return [replace(table, rows=[new[row] for row in table.rows]) for table in tables]


def _distinctions(rows: Sequence[Row], name_of: Callable[[Row], str]) -> dict[Row, tuple[str, ...]]:
    """Return for each row of a table the options that differ between the rows of its name."""
    found: dict[Row, tuple[str, ...]] = {}
    for same_name in group_by(rows, name_of):
        for shown in (_varied_options(same_name), differing([row.options for row in same_name])):
            found |= {row: tuple(n for n in shown if n in row.options) for row in same_name}
            # Runs of two releases can disagree on the unused options. Then show all differences.
            texts = {row.spell("", found[row]) for row in same_name}
            if len(texts) == len({value_key(row.options) for row in same_name}):
                break
    return found


def set_labels(rows: Sequence[Row]) -> None:
    """Name each row by its method or variant, and by what differs between the rows of that name.

    A method's row also names a robust rule, and how the backbone is trained if methods differ in
    that. A variant's name stands for these, so a note gives them.
    """
    for row in rows:
        names = {run.name_in_study for run in row.members} - {row.first.name}
        row.name = names.pop() if len(names) == 1 else row.first.name
    notable = {*DEFENCES, *({*_FINE_TUNING} & {*differing([row.options for row in rows])})}
    by_name = _distinctions(rows, lambda row: row.name)
    by_method = _distinctions(rows, lambda row: row.first.name)
    for row in rows:
        own = notable & row.options.keys()
        if row.name == row.first.name:
            row.shown = tuple(sorted({*by_name[row], *own}))
        else:
            row.shown, row.variation = by_name[row], tuple(sorted({*by_method[row], *own}))


def set_titles(tables: list[Table]) -> None:
    """Name each table by its data and its harder settings, and add what else tells it apart."""
    for table in tables:
        validation = ", validation" if table.first.conditions["holdout"] else ""
        reference = ", reference benchmark" if table.first.is_reference else ""
        table.name = _without_grid_words(table) + validation + reference
    for same_name in group_by(tables, lambda table: table.name):
        for table in same_name:
            table.shown = _conditions_to_show(table, same_name)
    details: list[Callable[[Table], str]] = [lambda t: t.partition, lambda t: f"data {t.data[:8]}"]
    for detail in details:
        for same_name in group_by(tables, lambda table: table.title):
            if len({detail(table) for table in same_name}) > 1:
                for table in same_name:
                    table.details += (printable(detail(table)),)
    for same_name in group_by(tables, lambda table: table.title):
        for number, table in enumerate(same_name[1:], 2):
            table.details += (str(number),)
    for table in tables:
        table.original_title = table.title


def _without_grid_words(table: Table) -> str:
    """Return the data's name without the words that only repeat the table's conditions."""
    terms = table.first.conditions

    def kept(found: re.Match[str]) -> str:
        is_idle = found[1] == "noisy_clients" and "_label_noise0" in table.setting
        repeats = terms[found[1]] == float(found[2]) or (is_idle and not terms["label_noise"])
        return "" if repeats else found[0]

    return _GRID_WORDS.sub(kept, table.setting)


def _conditions_to_show(table: Table, same_name: list[Table]) -> tuple[str, ...]:
    def is_shown(name: str, value: Any) -> bool:
        values = [other.first.conditions.get(name) for other in same_name]
        if name in CONDITIONS:
            differs = len({*map(value_key, values)}) > 1
            return value is not None and (differs or bool(name == "client_drop_rate" and value))
        if name.removeprefix("backbone.") in STRENGTHS:
            return name.startswith("backbone.") or value != OFF[name]
        return value is not None and len({value_key(v) for v in values if v is not None}) > 1

    return tuple(name for name, value in table.first.conditions.items() if is_shown(name, value))
