"""What a reader must know about a table: the marks on its rows, and the notes under it."""

import math
from collections.abc import Container, Iterable, Sequence

from fedbench.core.errors import listing
from fedbench.reporting import wording
from fedbench.reporting.labels import DEFENCES, differing_in_effect
from fedbench.reporting.options import HARDER, printable, show
from fedbench.reporting.tables import Row, Table, group_by
from fedbench.reporting.wording import counted

MISSING, CAVEAT, TWO_PREDICTORS, ABSENT_NODES, WARNING = MARKS = "*†‡§¶"
#: Options that get a column where they are unequal: (name, in words, the column's title).
EFFORT = (("local_epochs", "local epochs", "Epochs"), ("rounds", "numbers of rounds", "Rounds"))


def remarks(row: Row) -> list[tuple[str, str]]:
    """Return each mark of a row, with what it means."""
    found = []
    if row.missing:
        found.append((MISSING, f"no result for {_seeds(row.missing)}"))
    found += [(CAVEAT, text) for text in _texts([row], "caveat")]
    if row.first.config.get("two_predictors"):
        views = "a personal one on the local test sets, and the shared one on the global test set"
        found.append((TWO_PREDICTORS, f"scored with two predictors, {views}"))
    if partial := [run.seed for run in row.runs if run.value("missed_replies") > 0]:
        found.append((ABSENT_NODES, f"some nodes were absent in {_seeds(partial)}"))
    if resumed := [run.seed for run in row.runs if run.config.get("later_environments")]:
        found.append((WARNING, f"{_seeds(resumed)} went on under other libraries or hardware"))
    counts = [(run.backbone or run).config.get("idle_client_count") for run in row.runs]
    if idle := max((count for count in counts if isinstance(count, int)), default=0):
        clients = counted(idle, "client")
        found.append((WARNING, f"{clients} had too few samples for a training step"))
    return found + [(WARNING, text) for text in _texts([row], "backbone_warning")]


def marks(row: Row) -> str:
    """Return the marks that follow a row's label."""
    return "".join(dict.fromkeys(mark for mark, _ in remarks(row)))


def footnotes(rows: Iterable[Row], unnamed: Container[str] = ()) -> list[str]:
    """Explain the marks on these rows, and name the rows unless the mark is in `unnamed`."""
    cases = dict.fromkeys((mark, text, row.label) for row in rows for mark, text in remarks(row))
    notes = []
    for same in sorted(group_by(cases, lambda case: case[:2]), key=lambda s: MARKS.index(s[0][0])):
        mark, text, _ = same[0]
        who = "" if mark in unnamed else f"{listing(case[2] for case in same)}: "
        notes.append(f"{mark} {who}{text}.")
    return notes


def variants(rows: Iterable[Row]) -> list[str]:
    """Say what each of a study's variants stands for."""
    texts = (
        f"{row.label} is a variant of {row.spell(row.first.name, row.variation)}."
        for row in rows
        if row.variation is not None
    )
    return list(dict.fromkeys(texts))


def harder_setting(table: Table, names: Iterable[str]) -> str:
    """Give a table's values of some conditions in words, as in "2 attackers, sign flipping"."""
    values = {name: table.first.conditions[name] for name in names}
    return ", ".join(wording.phrase(name, v) for name, v in values.items() if v is not None)


def description(table: Table, without: str = "") -> str:
    """Say in a sentence what a table's runs have in common, but for the harder setting named."""
    conditions, rounds = table.first.conditions, trained_with(table, "rounds")
    epochs = trained_with(table, "local_epochs")
    ranks = {row.options.get("lora") for row in table.rows}
    parts = [
        show(conditions["model"]) + (" (pretrained)" if conditions["pretrained_sha256"] else ""),
        conditions["input_size"] and f"input size {show(conditions['input_size'])}",
        all(row.options.get("freeze") for row in table.rows) and "frozen backbone",
        len(ranks) == 1 and None not in ranks and f"LoRA of rank {show(*ranks)}",
        conditions["num_clients"] and f"{show(conditions['num_clients'])} clients",
        table.partition and f"partition {wording.partition(table.partition)}",
        len(rounds) == 1 and counted(rounds[0], "round"),
        len(epochs) == 1 and counted(epochs[0], "local epoch"),
        *(harder_setting(table, HARDER[name]) for name in table.harder if name != without),
    ]
    return "; ".join(str(part) for part in parts if part) + "."


def cautions(table: Table) -> list[str]:
    """Return the warnings that apply to every number in a table."""
    conditions, runs = table.first.conditions, [run for row in table.rows for run in row.runs]
    found = []
    if conditions["holdout"]:
        found.append(
            f"Validation scores, not test scores: a share of {show(conditions['holdout'])} of each "
            "client's training samples was held out."
        )
    found += [f"Warning: {text}." for text in _texts(table.rows, "data_warning")]
    if table.pooled:
        found.append("Each seed has its own partition, so the deviation includes the partition's.")
        if not table.first.config.get("data_origin"):
            found.append(
                "These runs do not record their source data, so nothing shows that all seeds' "
                "partitions were made from the same data."
            )
    if conditions["target"] is not None:
        selects = conditions["select"] == "validation"
        chosen = ", after the round that is best on validation" if selects else ""
        found.append(f"Only the target client is scored{chosen}.")
    elif any(run.record and not run.record.has_global_test for run in runs):
        found.append("There is no global test set: each client's own stands in for it.")
    return found + _harder_cautions(table)


def _harder_cautions(table: Table) -> list[str]:
    conditions, found = table.first.conditions, []
    if conditions["attackers"]:
        found.append("Attackers are left out of all metrics.")
    if conditions["new_clients"]:
        found.append("New clients take no part in training, and are scored apart from the others.")
    if conditions["dp_noise"] == 0:
        found.append(
            "With a noise multiplier of 0, updates are only clipped, and nothing is private."
        )
    elif "seeded" in _texts(table.rows, "dp_randomness"):
        found.append(
            "The privacy noise was drawn from the run's seed, so ε describes the mechanism and "
            "protects nobody."
        )
    spent = [value for row in table.rows for value in row.values("dp_epsilon").values()]
    if max(spent, default=0) > (conditions["dp_target_epsilon"] or math.inf):
        most = math.ceil(100 * max(spent)) / 100
        found.append(f"Rounds were redone after a crash, so a run spent as much as ε = {most:g}.")
    if any(name.startswith("backbone.dp_") for name in conditions):
        found.append("The heads and their backbones share no privacy budget, so no ε covers both.")
    return found


def unequal_effort(table: Table) -> list[str]:
    """Say which rows trained for how long, for outputs that have no `EFFORT` columns."""
    found = []
    for name, words, _ in EFFORT:
        values = {row: row.trained_with(name) for row in table.rows if row.runs}
        shown = {row: show(value) for row, value in values.items() if value is not None}
        groups = group_by(shown, shown.get)
        if len(groups) > 1:
            *fewer, most = sorted(groups, key=len)
            parts = [f"{shown[own[0]]} for {_row_names(own)}" for own in fewer]
            rest = _row_names(most) if len(shown) < len(values) else "the rest"
            found.append(f"Unequal {words}: {'; '.join(parts)}; {shown[most[0]]} for {rest}.")
    return found


def warnings(tables: Sequence[Table]) -> list[str]:
    """Return the tables' warnings, each with the tables that it is for, unless that is plain."""
    cases = [
        (text, table.title) for table in tables for text in cautions(table) + unequal_effort(table)
    ]
    self_evident, found = {text for table in tables for text in _harder_cautions(table)}, []
    for same in group_by(cases, lambda case: case[0]):
        text, titles = same[0][0], listing(title for _, title in same)
        is_plain = len(same) == len(tables) or text in self_evident
        found.append(text if is_plain else f"{titles}: {text}")
    return found


def over_seeds(rows: Iterable[Row], *, recorded: bool) -> str:
    """Say "3 seeds", or "2 to 3 seeds". If `recorded`, count only runs with curves and counts."""
    counts = sorted({sum(bool(run.record or not recorded) for run in row.runs) for row in rows})
    most = counted(counts[-1], "seed")
    return f"{counts[0]} to {most}" if len(counts) > 1 else most


def inequalities(table: Table) -> list[str]:
    """Return the ways in which the rows of a table were not treated alike."""
    found = [
        f"Unequal {words}: see the column {column}."
        for name, words, column in EFFORT
        if len(trained_with(table, name)) > 1
    ]
    if others := [name for name in unequal_options(table) if name not in {e[0] for e in EFFORT}]:
        found.append(f"The methods also differ in {listing(option(table, n) for n in others)}.")
    if len(versions := _texts(table.rows, "fedbench_version")) > 1:
        found.append(f"The runs come from several releases of fedbench: {listing(versions)}.")
    return found


def option(table: Table, name: str) -> str:
    """Name an option, in words if the table is for a paper."""
    return wording.noun(name) if table.in_words else printable(name)


def trained_with(table: Table, name: str) -> list[str]:
    """Return the distinct values that an option of training has in a table."""
    values = (row.trained_with(name) for row in table.rows)
    return list(dict.fromkeys(show(value) for value in values if value is not None))


def unequal_options(table: Table) -> list[str]:
    """Return the options of training that differ between methods, and so are in no label."""
    rows = [row for row in table.rows if not row.first.backbone_source]
    by_method = group_by(rows, lambda row: row.name)

    def is_unequal(name: str) -> bool:
        readers = ([row for row in own if row.reads(name)] for own in by_method)
        values = {frozenset(show(row.options.get(name)) for row in own) for own in readers if own}
        return len(values) > 1 and sum(any(name in r.options for r in own) for own in by_method) > 1

    names = {*differing_in_effect(rows)} - {"algorithm_class", "code_sha256", "method_revision"}
    names -= {*DEFENCES}
    names -= {name for row in rows for name in row.first.config["method_options"]}
    return sorted(filter(is_unequal, names))


def _row_names(rows: list[Row]) -> str:
    """List the rows' labels. A backbone and the heads fitted on it make one entry."""
    own = {row.label for row in rows if not row.first.backbone_source}
    with_heads = own & {row.first.backbone_source for row in rows}
    return listing(
        f"{row.label} and its heads" if row.label in with_heads else row.label
        for row in rows
        if row.first.backbone_source not in with_heads
    )


def _seeds(seeds: list[int]) -> str:
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {listing(seeds)}"


def _texts(rows: Iterable[Row], key: str) -> list[str]:
    texts = (run.config.get(key) for row in rows for run in row.members)
    return list(dict.fromkeys(printable(str(text)).rstrip(".") for text in texts if text))


def in_one_line(table: Table, row: Row) -> str:
    """Return the table's warnings and the row's remarks as one string, for a CSV cell."""
    return " ".join([*cautions(table), *(f"{text}." for _, text in remarks(row))])
