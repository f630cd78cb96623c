"""Each metric against the strength of a harder setting, with a line for each method."""

import math
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fedbench.reporting import notes
from fedbench.reporting.across.harder import Series
from fedbench.reporting.columns import EPSILON, SCORES
from fedbench.reporting.figures import style
from fedbench.reporting.figures.style import SHAPES, Drawing
from fedbench.reporting.labels import differing_in_effect
from fedbench.reporting.tables import Row, Table, group_by

#: For each setting: the title of its axis, and the conditions that get a figure for each value.
_AXES = {
    "attackers": ("Attackers (% of clients)", ("attack", "attack_scale")),
    "privacy": ("Privacy budget ε", ("dp_delta",)),
    "long_tail": ("Imbalance ratio", ()),
    "label_noise": ("Label noise (%)", ("noisy_clients",)),
}
_LOGARITHMIC = ("privacy", "long_tail")
_ACROSS = 4
#: A method's points, as its row at each place on the axis.
_Line = list[tuple[float, Row]]


def curves(series: Series) -> Iterator[Drawing]:
    """Draw a figure for each kind of the setting, such as each attack."""
    if series.setting not in _AXES:
        return
    kind = _AXES[series.setting][1]
    for tables in group_by(series.tables, lambda table: notes.harder_setting(table, kind)):
        places = {row: _place(series, table, row) for table in tables for row in table.rows}
        points = {row: x for row, x in places.items() if row.runs and math.isfinite(x)}
        if points and len({*points.values()}) + bool(series.baseline) > 1:
            yield _figure(series, tables, points)


def _place(series: Series, table: Table, row: Row) -> float:
    """Return a row's strength in the axis's unit, or NaN if it has none."""
    conditions = table.first.conditions
    if series.setting == "privacy":
        return max(row.values(EPSILON).values(), default=0) or math.nan
    if series.setting == "attackers":
        return float(100 * conditions["attackers"] / (conditions["num_clients"] or math.nan))
    return float(conditions[series.setting]) * (100 if series.setting == "label_noise" else 1)


def _figure(series: Series, tables: list[Table], points: dict[Row, float]) -> Drawing:
    # The budgets that methods spend for one target differ a little, and share a tick.
    places = (float(f"{x:.2g}") if series.setting == "privacy" else x for x in points.values())
    ticks = {x: f"{x:.3g}" if x < 1000 else f"{x:.0f}" for x in places}
    lines = {
        same[0].label: [(points[row], row) for row in same]
        for same in group_by(points, lambda row: row.label)
    }
    if series.baseline:
        x, ticks[x] = _baseline_tick(series.setting, [*ticks])
        _add_baseline(lines, series.baseline, x)
    shown = [*filter(None, [series.baseline]), *tables]
    keys = [key for table in tables for key in table.keys if key in SCORES and table.defines(key)]
    keys = list(dict.fromkeys(keys or tables[0].metrics))
    across, down = min(len(keys), _ACROSS), math.ceil(len(keys) / _ACROSS)
    figure = style.canvas(1.6 * down + 0.5, style.WIDTH if across > 1 else 3.4)
    handles = {}
    for index, key in enumerate(keys):
        axes = figure.add_subplot(down, across, index + 1)
        if series.setting in _LOGARITHMIC:
            axes.set_xscale("log")
        for number, line in enumerate(lines.values()):
            marks = "".join(dict.fromkeys("".join(notes.marks(row) for _, row in line)))
            handles[line[0][1].label + marks] = _draw(axes, line, key, number)
        axes.set_xticks([*ticks], [*ticks.values()])
        axes.minorticks_off()
        axes.set_ylabel(style.axis_title(tables[0], key))
        if index + across >= len(keys):
            axes.set_xlabel(_AXES[series.setting][0])
    style.legend(figure, handles)
    rows = [row for line in lines.values() for _, row in line]
    kind = notes.harder_setting(tables[0], _AXES[series.setting][1])
    caption = style.spread_note("Points", "bars", rows)
    if series.setting == "privacy":
        caption += " ε is the highest budget that any seed spent; a lower one is more private."
        caption += " The runs without privacy stand at ∞." if series.baseline else ""
    title = f"{series.title} ({kind})" if kind else series.title
    name = (
        str(tables[0].first.conditions["attack"]) if series.setting == "attackers" else "strength"
    )
    return style.lay_out(figure, name, title, caption, rows, *shown)


def _baseline_tick(setting: str, others: list[float]) -> tuple[float, str]:
    """Return where the runs without the setting go on the axis, and the name of that place."""
    if setting == "privacy":
        return 4 * max(others), "∞"
    if setting == "long_tail":
        # Even a ratio of 1 cuts unequal classes, so the uncut data is not called that.
        return (1 if min(others) > 1 else 0.3), "uncut"
    return 0, "0"


def _add_baseline(lines: dict[str, _Line], baseline: Table, x: float) -> None:
    """Add each row of the baseline to the lines of its method and options, or as a lone point."""
    for row in (row for row in baseline.rows if row.runs):
        own = [
            label
            for label, ((_, other), *_) in lines.items()
            if other.first.name == row.first.name and not differing_in_effect([row, other])
        ]
        for label in own or [row.label]:
            lines.setdefault(label, []).append((x, row))


def _draw(axes: Axes, line: _Line, key: str, number: int) -> Line2D:
    """Draw one method's points with their error bars, and return the legend's sample of them."""
    colour, dash = style.line_style(number)
    look = {"color": colour, "ls": dash, "marker": SHAPES[number % len(SHAPES)], "ms": 3.2}
    found = [(x, row.summary(key)) for x, row in sorted(line, key=lambda point: point[0])]
    x, y, sd = zip(*((x, 100 * s.mean, 100 * s.sd) for x, s in found), strict=True)
    axes.plot(x, y, **look)
    axes.errorbar(x, y, sd, fmt="none", ecolor=colour, elinewidth=0.6, alpha=0.6)
    return Line2D([], [], **look)
