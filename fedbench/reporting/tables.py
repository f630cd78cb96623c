"""A report's rows and tables, and the labels and titles that tell them apart."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from fedbench.evaluation.metrics import METRICS, TAIL_METRICS, TARGET_METRICS
from fedbench.reporting import columns, wording
from fedbench.reporting.options import (
    CONDITIONS,
    HARDER,
    OFF,
    STRENGTHS,
    assignment,
    printable,
    show,
)
from fedbench.reporting.runs import StoredRun
from fedbench.reporting.statistics import Summary

T = TypeVar("T")
_Options = Callable[[Sequence["Row"]], list[str]]
#: The options that say how a backbone is trained.
_FINE_TUNING = ("freeze", "lora", "precision")
#: The options that name a robust rule: the run's own, and that of a head's backbone.
DEFENCES = ("aggregator", "backbone.aggregator")
#: What a study's grid adds to the name of a federation, for conditions that a title gives anyway.
_GRID_WORDS = re.compile(r"_(long_tail|label_noise|noisy_clients)(\d+(?:\.\d+)?)(?=_|$)")


@dataclass(eq=False)
class Row:
    """Runs that differ in nothing but their seed."""

    #: All of its runs, including unfinished ones.
    members: list[StoredRun]
    options: dict[str, Any]
    #: The name of its method or of its variant, unless the user has chosen another.
    name: str = ""
    #: The options that follow the name, and those that a chosen name already stands for.
    shown: tuple[str, ...] = ()
    implied: tuple[str, ...] = ()
    #: For a study's variant, the options that set it apart from the other rows of its method.
    variation: tuple[str, ...] | None = None
    #: Whether the label gives options in words, as a paper does.
    in_words: bool = False
    #: The row's place in the user's list of rows, if there is one.
    place: int = 0
    #: The seeds that were planned, or that other rows have, but that have no result here.
    missing: list[int] = field(default_factory=list)

    @property
    def first(self) -> StoredRun:
        """The first run, from which to read what all of the row's runs have in common."""
        return self.members[0]

    @property
    def label(self) -> str:
        """The name and the options that tell the row from others, as in "FedProx mu=0.1"."""
        return self.spell(self.name, (name for name in self.shown if name not in self.implied))

    def spell(self, name: str, options: Iterable[str]) -> str:
        """Write a name, followed by this row's values of some options."""
        if not self.in_words:
            return " ".join([name, *(assignment(own, self.options[own]) for own in options)])
        words = ", ".join(wording.phrase(own, self.options[own]) for own in options)
        return f"{name} ({words})" if words else name

    @cached_property
    def runs(self) -> list[StoredRun]:
        """One finished run for each seed, in order."""
        by_seed = {run.seed: run for run in reversed(self.members) if run.metrics}
        return [by_seed[seed] for seed in sorted(by_seed)]

    def values(self, key: str) -> dict[int, float]:
        """Return a metric by seed, where it is defined."""
        return {run.seed: v for run in self.runs if not math.isnan(v := run.value(key))}

    def summary(self, key: str) -> Summary:
        """Return a metric's mean and standard deviation over the seeds."""
        return Summary.of(self.values(key).values())

    def reads(self, name: str) -> bool:
        """Whether the option `name` can have an effect on this row's result."""
        return name in self.options or name not in self.first.unused

    def trained_with(self, name: str) -> Any:
        """Return an option of training; for a head, its backbone's."""
        return self.options.get(f"backbone.{name}" if self.first.backbone_source else name)


@dataclass(eq=False)
class Table:
    """Rows that can be compared: on the same data, under the same conditions."""

    rows: list[Row]
    #: Identifies the data: its digest, or its name where no digest was recorded.
    data: str
    #: Whether each seed has a partition of its own.
    pooled: bool
    #: The parts of the title: the data's name, some conditions, and what else tells tables apart.
    name: str = ""
    shown: tuple[str, ...] = ()
    details: tuple[str, ...] = ()
    #: The title as it was before any renaming. The table's files are named after it.
    original_title: str = ""
    #: Whether the title and the notes give options in words, as a paper does.
    in_words: bool = False
    #: The user's choices: the keys of the columns, new titles by key, and the scores' decimals.
    chosen: tuple[str, ...] | None = None
    headings: Mapping[str, str] = field(default_factory=dict)
    decimals: int = 2

    @property
    def title(self) -> str:
        """The table's title, as in "digits, model=mlp"."""
        return self.title_without(())

    def title_without(self, conditions: Container[str]) -> str:
        """Return the title that the table shares with those that differ in these conditions."""
        write = wording.phrase if self.in_words else assignment
        terms = (write(n, self.first.conditions[n]) for n in self.shown if n not in conditions)
        details = map(wording.partition, self.details) if self.in_words else self.details
        return ", ".join([self.name, *terms]) + "".join(f" ({detail})" for detail in details)

    def heading(self, key: str) -> str:
        """Return the title of a column, or the name that the user gave it."""
        return self.headings.get(key) or columns.title(key)

    @property
    def first(self) -> StoredRun:
        """The first run, from which to read what all of the table's runs have in common."""
        return self.rows[0].first

    @property
    def setting(self) -> str:
        """The data set's name, or all of its names if equal data was stored under several."""
        names = {run.setting for row in self.rows for run in row.members}
        return " = ".join(sorted({without_seed(name) for name in names} if self.pooled else names))

    @property
    def partition(self) -> str:
        """How the data was dealt to the clients, if that is recorded."""
        text = printable(str(self.first.config.get("data_partition") or ""))
        return without_seed(text) if self.pooled else text

    @property
    def harder(self) -> list[str]:
        """The names of the harder settings that are on."""
        return [name for name, own in HARDER.items() if self.first.conditions[own[0]]]

    def defines(self, key: str) -> bool:
        """Whether any run has a value of this metric."""
        return any(row.values(key) for row in self.rows)

    @cached_property
    def metrics(self) -> list[str]:
        """The keys of the metrics that suit this table."""
        if self.first.conditions["target"] is not None:
            return list(TARGET_METRICS)
        usual = [*METRICS, *filter(self.defines, TAIL_METRICS)]
        if self.defines("local_test_acc") or not self.defines("global_test_acc"):
            return usual
        return ["global_test_acc", *(k for k in usual if k not in ("local_test_acc", "l25"))]

    @property
    def keys(self) -> list[str]:
        """The keys of the columns that the table shows."""
        if self.chosen is not None:
            return list(self.chosen)
        rejected = any(row.summary(columns.REJECTED).mean > 0 for row in self.rows)
        more = [columns.EPSILON, *[columns.REJECTED] * rejected, *columns.COSTS]
        return [*self.metrics, *filter(self.defines, more)]


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items by a key, in the order of first appearance."""
    groups = defaultdict[Hashable, list[T]](list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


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


def value_key(value: Any) -> str:
    """Return a string that is the same for equal values, such as 1 and 1.0."""
    if isinstance(value, dict):
        return json.dumps({name: value_key(entry) for name, entry in value.items()}, sort_keys=True)
    return show(value)


def without_seed(text: str) -> str:
    """Return a name without the seed that ends it, if it has one."""
    return re.sub(r"[-_, ]*seed[-_ ]?\d+$", "", text) or text
