"""A report's rows and tables."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from fedbench.evaluation.metrics import METRICS, TAIL_METRICS, TARGET_METRICS
from fedbench.reporting import columns, wording
from fedbench.reporting.options import (
    HARDER,
    assignment,
    printable,
    show,
)
from fedbench.reporting.runs import StoredRun
from fedbench.reporting.statistics import Summary

T = TypeVar("T")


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


def value_key(value: Any) -> str:
    """Return a string that is the same for equal values, such as 1 and 1.0."""
    if isinstance(value, dict):
        return json.dumps({name: value_key(entry) for name, entry in value.items()}, sort_keys=True)
    return show(value)


def without_seed(text: str) -> str:
    """Return a name without the seed that ends it, if it has one."""
    return re.sub(r"[-_, ]*seed[-_ ]?\d+$", "", text) or text
