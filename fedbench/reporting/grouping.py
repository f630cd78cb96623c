"""Sort runs into tables, one for each data set and conditions, and into rows of seeds."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbench.core.errors import InputError, listing
from fedbench.evaluation.metrics import METRICS, TARGET_METRICS
from fedbench.reporting.labels import set_labels, set_titles
from fedbench.reporting.runs import Problem, StoredRun, read_runs
from fedbench.reporting.tables import Row, Table, group_by, value_key, without_seed

#: If two runs have the same seed and options but different results, the first of these entries
#: that differs goes into their labels. Options whose names end in `_seed` are tried before them.
_TIE_BREAKERS = ("goal", "device", "threads", "fedbench_version")


@dataclass(frozen=True)
class Results:
    """The tables of a folder of runs, and the problems found while reading it."""

    tables: list[Table]
    problems: list[Problem]
    #: Whether some tables are apart only because each seed has its own partition.
    could_pool: bool


def gather(root: Path, *, pool_partitions: bool = False) -> Results:
    """Read and sort the runs under `root`."""
    runs, problems = read_runs(root)
    if not any(run.metrics for run in runs):
        causes = f": {listing(problems, 3)}" if problems else ""
        raise InputError(f"there is no finished run in {root}{causes}")
    pools = _partitions_by_seed(runs)
    data = _data_keys(runs) | (pools if pool_partitions else {})
    tables = [
        Table(_rows(group, problems), data[group[0]], pool_partitions and group[0] in pools)
        for group in group_by(runs, lambda run: (data[run], value_key(run.conditions)))
        if any(run.metrics for run in group)
    ]
    set_titles(tables)
    planned = defaultdict[str, set[int]](set)
    for problem in problems:
        if seed := re.search(r"(?:^|/)seed(\d+)/[^/]+$", problem.folder):
            planned[_any_seed(problem.folder)].add(int(seed[1]))
    for table in tables:
        seeds = {run.seed for row in table.rows for run in row.members}
        for row in table.rows:
            # Where each seed has a table of its own, another seed is not missing from this one.
            takes_other_seeds = table.pooled or table.first not in pools
            own = planned[_any_seed(row.first.folder)] if takes_other_seeds else set()
            row.missing = sorted((seeds | own) - {run.seed for run in row.runs})
    tables.sort(key=lambda table: _natural_order(table.title))
    return Results(tables, problems, could_pool=bool(pools) and not pool_partitions)


def _rows(runs: list[StoredRun], problems: list[Problem]) -> list[Row]:
    rows = [
        row
        for group in group_by(runs, lambda run: (run.name, value_key(run.options)))
        for row in _without_conflicts(group)
    ]
    set_labels(rows)
    for row in rows:
        counted = {run.seed: run for run in row.runs}
        problems += [
            Problem(run.folder, "counted once", f"it repeats {counted[run.seed].folder}")
            for run in row.members
            if run.metrics and run is not counted[run.seed]
        ]
    return sorted(rows, key=_row_order)


def _without_conflicts(runs: list[StoredRun]) -> list[Row]:
    """Return one row for the runs, or several if one seed has two different results."""

    def agree(group: list[StoredRun]) -> bool:
        repeats = group_by((run for run in group if run.metrics), lambda run: run.seed)
        return all(len({_outcome(run) for run in same}) == 1 for same in repeats)

    if agree(runs):
        return [Row(runs, runs[0].options)]
    seeds = sorted({name for run in runs for name in run.config if name.endswith("_seed")})
    names = (*seeds, *_TIE_BREAKERS)
    tie_breakers = [(name, {run: run.config.get(name) for run in runs}) for name in names]
    tie_breakers += [("folder", {run: _any_seed(run.folder) for run in runs})]
    tie_breakers += [("folder", {run: run.folder for run in runs})]
    for name, values in tie_breakers:
        groups = group_by(runs, {run: value_key(value) for run, value in values.items()}.get)
        if all(map(agree, groups)):
            return [Row(group, group[0].options | {name: values[group[0]]}) for group in groups]
    raise AssertionError("a run disagrees with itself")


def _outcome(run: StoredRun) -> str:
    return repr([run.value(key) for key in (*METRICS, *TARGET_METRICS, "global_test_acc")])


def _data_keys(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Identify each run's data by its digest, or else by its name and its label counts."""
    data = {run: str(run.config.get("data_digest") or "") for run in runs}
    unknown = (run for run in runs if not data[run])
    for group in group_by(unknown, lambda run: str(run.config.get("dataset"))):
        counts = {run: run.record.fingerprint for run in group if run.record}
        for run in group:
            digest = counts.get(run, "unknown") if len({*counts.values()}) > 1 else ""
            data[run] = f"{digest[:8]} {run.config.get('dataset')}".strip()
    return data


def _partitions_by_seed(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Find runs whose data was partitioned with the run's own seed, and return their recipes."""

    def recipe(run: StoredRun) -> str:
        names = [without_seed(text) for text in (run.setting, str(run.config["data_partition"]))]
        source = (run.config.get(key) for key in ("data_origin", "data_warning"))
        return value_key([*names, *source, run.conditions["holdout"]])

    def follows_seed(run: StoredRun) -> bool:
        return str(run.config.get("data_partition")).endswith(f" seed {run.seed}")

    federations = group_by(runs, lambda run: str(run.config.get("data_digest")))
    # Equal data can go by several names, each with seeds of its own.
    seeded = [
        named
        for group in federations
        if all(map(follows_seed, group))
        for named in group_by(group, recipe)
    ]
    return {
        run: recipe(family[0][0])
        for family in group_by(seeded, lambda group: recipe(group[0]))
        if 1 < len(family) == len({group[0].seed for group in family})
        for group in family
        for run in group
    }


def _row_order(row: Row) -> tuple[Any, ...]:
    run = row.first
    return run.backbone_source.casefold(), run.method.casefold(), _natural_order(row.label)


def _natural_order(text: str) -> list[Any]:
    parts = re.split(r"((?:(?<==)-)?[0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", text.casefold())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _any_seed(folder: str) -> str:
    return re.sub(r"(^|/)seed\d+/", r"\1seed*/", folder)
