"""Tables as cells of plain text. Every format prints these, so no two can disagree."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fedbench.evaluation.metrics import TAIL_METRICS
from fedbench.reporting import notes
from fedbench.reporting.analysis import Analysis, Comparison
from fedbench.reporting.columns import BYTES, COSTS, EPSILON, REJECTED, SCORES
from fedbench.reporting.options import show
from fedbench.reporting.statistics import Summary
from fedbench.reporting.tables import Row, Table, group_by
from fedbench.reporting.wording import counted, series

UNDEFINED, ABSENT = "N/A", "–"
SPREAD = "mean ± sample standard deviation over the seeds"
_SIZES = ("largest", "middle", "smallest")


@dataclass(frozen=True)
class Cell:
    """One cell of a printed table."""

    text: str
    #: The number that the HTML page sorts by. With NaN, it sorts by the text.
    value: float = math.nan
    #: 1 for the best, 2 for the second.
    rank: int = 0
    marks: str = ""


@dataclass(frozen=True)
class Sheet:
    """One printed table. The first cell of each line holds the line's name."""

    title: str
    caption: str
    header: list[str]
    lines: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    #: If columns come in groups, such as a setting's metrics, the title above each column's own.
    groups: list[str] = field(default_factory=list)
    #: How many of the first columns hold names rather than numbers.
    names: int = 1

    @property
    def titles(self) -> list[str]:
        """The columns' titles in one line, each with that of its group."""
        pairs = zip(self.groups or [""] * len(self.header), self.header, strict=True)
        return [f"{group}: {title}" if group else title for group, title in pairs]


def results(table: Table) -> Sheet:
    """Lay out a table's metrics, with each row's traffic and time."""
    rows, keys = table.rows, table.keys
    named = leading_columns(table)
    columns = [*named.items(), *((table.heading(key), column(table, key)) for key in keys)]
    footer = notes.cautions(table) + notes.variants(rows) + notes.footnotes(rows)
    footer += notes.inequalities(table)
    footer += explanations(table, keys, (cell for _, cells in columns for cell in cells))
    caption = f"{notes.description(table)} {units(table, keys)}"
    caption += bold_means(keys) if len(rows) > 1 else ""
    return _sheet(table.title, caption, columns, footer)


def leading_columns(table: Table) -> dict[str, list[Cell]]:
    """Return the rows' names and numbers of seeds, and how long they trained if that differs."""
    columns = _first_columns(table.rows)
    if table.chosen and len({len(row.runs) for row in table.rows}) == 1:
        del columns["Seeds"]  # The caption gives their number.
    for name, _, title in notes.EFFORT:
        if len(notes.trained_with(table, name)) > 1:
            columns[title] = [_option(row.trained_with(name)) for row in table.rows]
    return columns


def column(table: Table, key: str) -> list[Cell]:
    """Return the cells that show one entry of metrics.json, for each of a table's rows."""
    return _scores(table, key) if key in SCORES else [_reading(row, key) for row in table.rows]


def units(table: Table, keys: Sequence[str]) -> str:
    """Say for a caption what the numbers in these columns are."""
    counts = {len(row.runs) for row in table.rows if row.runs}
    seeds = counted(min(counts), "seed") if len(counts) == 1 else "the seeds"
    if not (scores := [table.heading(key) for key in keys if key in SCORES]):
        text = "As recorded"
    elif {*keys} <= {*SCORES, *COSTS, EPSILON}:
        text = "In %"
    else:  # A method's reading may be an accuracy too, and is shown as it was recorded.
        text = f"{series(scores)} in %"
    text += ", of one seed" if counts == {1} else f", {SPREAD.replace('the seeds', seeds)}"
    costs = [table.heading(key).lower() for key in keys if key in COSTS]
    return f"{text}; {series(costs)}: the mean." if costs and counts != {1} else f"{text}."


def bold_means(keys: Sequence[str], within: str = "") -> str:
    """Return the sentence that a caption adds on the best means. Only accuracies are ranked."""
    if not any(key in SCORES for key in keys):
        return ""
    start = f"In each {within}, the" if within else "The"
    return f" {start} best mean is bold and the second underlined; neither implies significance."


def explanations(table: Table, keys: Sequence[str], cells: Iterable[Cell]) -> list[str]:
    """Return the notes that these columns and their cells call for."""
    texts, found = [cell.text for cell in cells], []

    def titles(among: Iterable[str]) -> list[str]:
        return [table.heading(key) for key in among if key in keys]

    if UNDEFINED in texts:
        found.append(f"{UNDEFINED}: undefined, as there are no samples to score.")
    if any("(n=" in text for text in texts):
        found.append("(n=k): defined for only k of the seeds.")
    if thirds := titles(TAIL_METRICS):
        sizes = (size for key, size in zip(TAIL_METRICS, _SIZES, strict=True) if key in keys)
        found.append(
            f"{series(thirds)}: the global accuracy on the {series(sizes)} third of the classes."
        )
    if spent := titles([EPSILON]):
        found.append(
            f"{spent[0]}: the highest budget that any seed spent, rounded up. It covers the shared "
            "model, but neither these scores nor a client's own predictor."
        )
    if rejected := titles([REJECTED]):
        found.append(f"{rejected[0]}: the replies that were left out as malformed or not finite.")
    if links := titles(["uplink_bytes", "downlink_bytes"]):
        found.append(f"{series(links)}: the bytes really sent, evaluations included.")
        if traffic := titles(["total_comm_bytes"]):
            found[-1] += f" {traffic[0]}: full arrays, with each download counted for all clients."
    if (costs := titles(COSTS)) and any(row.first.backbone_source for row in table.rows):
        leave = "leaves" if len(costs) == 1 else "leave"
        found.append(
            f"A + B is the head B on A's backbone; its {series(costs).lower()} {leave} out the "
            "training of A."
        )
    return found


def comparisons(analysis: Analysis) -> Sheet | None:
    """Lay out the differences from the baseline."""
    if not (analysis.baseline and (found := analysis.comparisons)):
        return None
    by_row = group_by(found, lambda comparison: comparison.row)
    seeds = {run.seed for run in analysis.baseline.runs}
    paired = [sum(run.seed in seeds for run in own[0].row.runs) for own in by_row]
    columns = {
        "Method": [_name(own[0].row) for own in by_row],
        "Pairs": [Cell(str(count), count) for count in paired],
    }
    for index, key in enumerate(analysis.focus):
        cases = zip(by_row, paired, strict=True)
        cells = [_differences(own[index], count, analysis.table.decimals) for own, count in cases]
        name = analysis.table.heading(key)
        titles = (f"Δ {name}", f"95% interval, {name}", f"p, {name}")
        columns |= {title: [line[i] for line in cells] for i, title in enumerate(titles)}
    tests = sum(not math.isnan(comparison.p_holm) for comparison in found)
    caption = (
        f"The mean difference from {analysis.baseline.label}{notes.marks(analysis.baseline)} in "
        "percentage points, paired by seed, with its t interval (not corrected). p is that of the "
        f"two-sided paired t test, after Holm's correction for this table's "
        f"{counted(tests, 'test')}; bold is p < 0.05."
    )
    footer = notes.cautions(analysis.table) + notes.footnotes(analysis.table.rows)
    footer += notes.unequal_effort(analysis.table)
    if tests < len(found):
        footer.append(f"{UNDEFINED}: a test needs two or more pairs whose differences vary.")
    footer.append(_limits_of_the_test(max(paired), pooled=analysis.table.pooled))
    title = f"{analysis.table.title}: against {analysis.baseline.label}"
    return _sheet(title, caption, [*columns.items()], footer)


def training(analysis: Analysis) -> Sheet | None:
    """Lay out the rounds to the target, beside the options in which methods differ."""
    table, metric = analysis.table, analysis.table.heading(analysis.focus[0])
    if not (rows := [row for row in table.rows if row.runs and not row.first.backbone_source]):
        return None
    level = f"{100 * analysis.target:g}%"
    rounds = [_rounds(analysis.rounds_to_target(row), len(row.runs)) for row in rows]
    columns = _first_columns(rows) | {f"Rounds to {level}": rounds}
    for name in notes.unequal_options(table):
        columns[notes.option(table, name)] = [_option(row.options.get(name)) for row in rows]
    caption = (
        f"The rounds before the first evaluation with {metric} ≥ {level}, {SPREAD}. It is only as "
        "exact as evaluations are frequent, and is given only if every seed got there."
    )
    return _sheet(f"{table.title}: training", caption, [*columns.items()], notes.footnotes(rows))


def size(count: float) -> str:
    """Write bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    """Write a time in the unit that suits it."""
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _sheet(
    title: str, caption: str, columns: list[tuple[str, list[Cell]]], footer: list[str]
) -> Sheet:
    lines = [list(line) for line in zip(*(cells for _, cells in columns), strict=True)]
    return Sheet(title, caption, [heading for heading, _ in columns], lines, footer)


def _name(row: Row) -> Cell:
    return Cell(row.label, marks=notes.marks(row))


def _first_columns(rows: list[Row]) -> dict[str, list[Cell]]:
    seeds = [Cell(str(len(row.runs)), len(row.runs)) for row in rows]
    return {"Method": [_name(row) for row in rows], "Seeds": seeds}


def _option(value: object) -> Cell:
    number = float(value) if isinstance(value, int | float) else math.nan
    return Cell(ABSENT if value is None else show(value), number)


def _scores(table: Table, key: str) -> list[Cell]:
    """Return a metric's column. Means that are equal as printed share a rank."""
    summaries = [Summary.of(100 * v for v in row.values(key).values()) for row in table.rows]
    printed = [round(summary.mean, table.decimals) for summary in summaries if summary.n]
    best_two = sorted({*printed}, reverse=True)[:2] if len(printed) > 1 else []
    cells = []
    for row, summary in zip(table.rows, summaries, strict=True):
        if not summary.n:
            cells.append(Cell(UNDEFINED if row.runs else ABSENT))
            continue
        text = _spread(summary, table.decimals) + _count_note(summary.n, len(row.runs))
        mean = round(summary.mean, table.decimals)
        cells.append(Cell(text, summary.mean, best_two.index(mean) + 1 if mean in best_two else 0))
    return cells


def _reading(row: Row, key: str) -> Cell:
    """Return the cell of a number that is no accuracy, and so is not ranked."""
    summary = row.summary(key)
    if not summary.n:
        return Cell(ABSENT)
    if key == EPSILON:  # A budget that is printed too low would be a false promise.
        text = f"{math.ceil(100 * max(row.values(key).values())) / 100:.2f}"
    elif key in BYTES or key == "wire_bytes":
        text = size(summary.mean)
    elif key == "seconds":
        text = duration(summary.mean)
    else:
        text = f"{summary.mean:.4g}" + (f" ± {summary.sd:.2g}" if summary.n > 1 else "")
    return Cell(text + _count_note(summary.n, len(row.runs)), summary.mean)


def _spread(summary: Summary, decimals: int) -> str:
    mean = f"{summary.mean:.{decimals}f}"
    return f"{mean} ± {summary.sd:.{decimals}f}" if summary.n > 1 else mean


def _count_note(count: int, expected: int) -> str:
    return f" (n={count})" if count < expected else ""


def _rounds(found: list[int | None], seeds: int) -> Cell:
    """Give the mean only if every seed reached the target, as a partial mean would flatter."""
    summary = Summary.of(rounds for rounds in found if rounds is not None)
    if not found:
        return Cell(ABSENT)
    if summary.n < len(found):
        return Cell(f"{summary.n} of {len(found)} seeds" if summary.n else "not reached")
    return Cell(_spread(summary, 1) + _count_note(summary.n, seeds), summary.mean)


def _differences(comparison: Comparison, pairs: int, decimals: int) -> list[Cell]:
    found, p = comparison.difference, comparison.p_holm
    text = f"{100 * found.mean:+.{decimals}f}" + _count_note(found.n, pairs)
    mean = Cell(text if found.n else UNDEFINED, 100 * found.mean)
    if math.isnan(p):
        return [mean, Cell(UNDEFINED), Cell(UNDEFINED)]
    low, high = 100 * found.low, 100 * found.high
    return [
        mean,
        Cell(f"[{low:+.{decimals}f}, {high:+.{decimals}f}]", low),
        Cell(f"{p:.3f}" if p >= 0.001 else "< 0.001", p, rank=int(p < 0.05)),
    ]


def _limits_of_the_test(pairs: int, *, pooled: bool) -> str:
    if pairs < 2:
        return "One seed cannot show whether a difference is more than chance."
    text = "A large p does not show that two methods are equal."
    if pairs < 6:
        text = (
            f"{pairs} seeds can show little. The test assumes normally distributed differences, "
            f"which {pairs} values cannot confirm; without that assumption, even a win on every "
            f"seed gives p = {2 / 2**pairs:g}. {text}"
        )
    if not pooled:
        text += " All seeds share one partition, so none of this need hold on another."
    return text
