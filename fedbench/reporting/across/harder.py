"""Join the tables that differ only in the strength of one harder setting."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedbench.evaluation.metrics import METRICS
from fedbench.reporting import notes, sheets
from fedbench.reporting.columns import COSTS, EPSILON
from fedbench.reporting.labels import differing, with_common_labels
from fedbench.reporting.options import HARDER, STRENGTHS, show
from fedbench.reporting.sheets import ABSENT, Cell, Sheet
from fedbench.reporting.tables import Table, group_by

#: These settings change the data, so each of their strengths is another federation.
_OF_THE_DATA = ("long_tail", "label_noise")


@dataclass(frozen=True)
class Series:
    """One harder setting at several strengths. Rows of one label are the same method throughout."""

    #: The setting's key in `HARDER`.
    setting: str
    #: The tables with the setting, from the weakest to the strongest of each kind.
    tables: list[Table]
    #: The table without the setting, if there is one.
    baseline: Table | None

    @property
    def title(self) -> str:
        """The data's name and the setting's, as in "digits: label noise"."""
        data = self.tables[0].title_without(HARDER[self.setting])
        return f"{data}: {self.setting.replace('_', ' ')}"

    @property
    def every(self) -> list[Table]:
        """The baseline, and then the other tables."""
        return [*filter(None, [self.baseline]), *self.tables]

    @property
    def merged(self) -> Table:
        """One table with the rows of all, from which to read what they have in common."""
        return replace(self.tables[0], rows=[r for t in self.every[::-1] for r in t.rows])

    def strength(self, table: Table) -> str:
        """Say how a table differs from the others, as in "2 attackers, sign flipping"."""
        if table is self.baseline:
            return "none"
        return notes.harder_setting(table, (n for n in HARDER[self.setting] if n in self._varied))

    def shared(self) -> str:
        """Give the conditions of the setting that are equal in all tables, such as its δ."""
        others = (name for name in HARDER[self.setting] if name not in self._varied)
        return notes.harder_setting(self.tables[0], others)

    @property
    def _varied(self) -> set[str]:
        return {*STRENGTHS, *differing([table.first.conditions for table in self.tables])}


def all_series(tables: Sequence[Table]) -> list[Series]:
    """Return a series wherever a harder setting has something to be compared with."""
    found = []
    for setting in HARDER:
        for group in group_by(tables, partial(_all_but, setting)):
            harder = sorted((table for table in group if setting in table.harder), key=_order)
            plain = _baseline([table for table in group if table not in harder], harder)
            # New clients are compared with the clients that trained, so one table is enough.
            if harder and (len(plain + harder) > 1 or setting == "new_clients"):
                joined = with_common_labels(plain + harder)
                found.append(Series(setting, joined[len(plain) :], joined[0] if plain else None))
    return found


def summary(series: Series) -> Sheet:
    """Lay out a series as one table, with a line for each strength and row."""
    merged = series.merged
    keys = list(dict.fromkeys(key for table in series.tables for key in table.keys))
    keys = keys if merged.chosen else [key for key in keys if key not in COSTS]
    if series.setting == "new_clients":  # Their scores get a block of lines, and no columns.
        keys = list(dict.fromkeys(key.removeprefix("new_") for key in keys))
    if merged.defines(EPSILON) and EPSILON not in keys:
        keys.append(EPSILON)
    leading = sheets.leading_columns(merged)
    starts = dict(zip(merged.rows, zip(*leading.values(), strict=True), strict=True))
    lines = []
    for table in series.every:
        blocks = {series.strength(table): keys}
        if series.setting == "new_clients" and table is not series.baseline:
            theirs = [f"new_{key}" if key in METRICS else "" for key in keys]
            blocks = {f"the others beside {series.strength(table)}": keys}
            blocks[series.strength(table)] = theirs
        for name, own in blocks.items():
            blank = [Cell(ABSENT)] * len(table.rows)
            cells = [sheets.column(table, key) if _has(table, key) else blank for key in own]
            lines += [
                [Cell(name), *starts[row], *numbers]
                for row, *numbers in zip(table.rows, *cells, strict=True)
            ]
    first = "Clients" if series.setting == "new_clients" else series.setting.replace("_", " ")
    header = [first.capitalize(), *leading, *map(merged.heading, keys)]
    described = [notes.description(merged, series.setting).removesuffix("."), series.shared()]
    caption = f"{'; '.join(filter(None, described))}. {sheets.units(merged, keys)}"
    if any(len(table.rows) > 1 for table in series.every):
        caption += sheets.bold_means(keys, "block")
    footer = [*dict.fromkeys(text for table in series.every for text in notes.cautions(table))]
    footer += notes.variants(merged.rows) + notes.footnotes(merged.rows)
    footer += notes.inequalities(merged)
    footer += sheets.explanations(merged, keys, (cell for line in lines for cell in line))
    return Sheet(series.title, caption, header, lines, footer, names=2)


def _baseline(plain: list[Table], harder: list[Table]) -> list[Table]:
    """Return the table without the setting, if any, cut down to the methods that were run in it."""
    methods = {row.first.name for table in harder for row in table.rows}
    cut = (replace(t, rows=[row for row in t.rows if row.first.name in methods]) for t in plain)
    return [table for table in cut if any(row.runs for row in table.rows)][:1]


def _has(table: Table, key: str) -> bool:
    return any(key in run.metrics for row in table.rows for run in row.runs)


def _all_but(setting: str, table: Table) -> str:
    """Return what two tables must share if they are to differ in nothing but this setting."""
    first = min((run for row in table.rows for run in row.members), key=lambda run: run.seed)
    data: list[Any] = [table.data]
    if setting in _OF_THE_DATA and (family := first.config.get("data_family")):
        data = [family, table.pooled, re.findall(r"seed \d+$", table.partition)]
    others = {n: v for n, v in first.conditions.items() if n not in HARDER[setting]}
    return repr([data, sorted((name, show(value)) for name, value in others.items())])


def _order(table: Table) -> list[Any]:
    """Sort by the kind of attack or noise, and then from the mildest setting to the hardest."""
    terms = table.first.conditions
    rising = ("attack_scale", "attackers", "noisy_clients", "label_noise", "long_tail", "dp_noise")
    numbers = (terms[name] or 0 for name in (*rising, "new_clients"))
    return [str(terms["attack"]), *numbers, -(terms["dp_target_epsilon"] or 0)]
