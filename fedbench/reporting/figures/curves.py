"""Curves over the rounds: for a table's rows, for an option's values, and for straggler rates."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedbench.core.errors import listing
from fedbench.reporting import notes
from fedbench.reporting.analysis import Analysis, crossing, seed_curves
from fedbench.reporting.figures import style
from fedbench.reporting.figures.style import COLOURS, DASHES, GREY, GRID, WIDTH, Drawing
from fedbench.reporting.labels import labelled_together
from fedbench.reporting.options import show
from fedbench.reporting.tables import Row, group_by

_LOSS, _DROP_RATE = "train_loss", "client_drop_rate"
#: More curves than there are colours get a panel each, and more panels than this are not drawn.
_MOST_PANELS = 40
_STEPS = [1, 2, 5, 10]
LineStyle = tuple[str, Any]


def learning(analysis: Analysis) -> Drawing | None:
    """Draw the leading metrics of every row that has rounds of its own."""
    table = analysis.table
    rows = [row for row in table.rows if any(seed_curves(row, key) for key in analysis.focus)]
    if not rows:
        return None
    caption = f"{_bands(rows)} {_target_note(analysis)}"
    if len(rows) > _MOST_PANELS:
        caption += f" These are the first {_MOST_PANELS} of {len(rows)} rows."
    rows = rows[:_MOST_PANELS]
    draw = _overlaid if len(rows) <= len(COLOURS) else _panel_for_each_row
    return style.lay_out(draw(analysis, rows), "curves", "Learning curves", caption, rows, table)


def _overlaid(analysis: Analysis, rows: list[Row]) -> Figure:
    across = min(len(analysis.focus), 2)
    down = math.ceil(len(analysis.focus) / across)
    figure, styles = (
        style.canvas(2.5 * down + 0.4),
        [style.line_style(index) for index in range(len(rows))],
    )
    for index, key in enumerate(analysis.focus):
        axes = figure.add_subplot(down, across, index + 1)
        target = None if index else analysis.target
        _panel(axes, [(row, key, line, target) for row, line in zip(rows, styles, strict=True)])
        axes.set(xlabel="Rounds", ylabel=style.axis_title(analysis.table, key))
    names = (style.row_label(row, analysis.table.rows) for row in rows)
    _legend(figure, dict(zip(names, styles, strict=True)))
    return figure


def _panel_for_each_row(analysis: Analysis, rows: list[Row]) -> Figure:
    across = 4 if max(len(row.label) for row in rows) <= 22 else 3
    down = math.ceil(len(rows) / across)
    figure = style.canvas(1.15 * down + 0.7)
    styles = {key: style.line_style(index) for index, key in enumerate(analysis.focus)}
    targets = {analysis.focus[0]: analysis.target}
    for index, row in enumerate(rows):
        axes = figure.add_subplot(down, across, index + 1)
        _panel(axes, [(row, key, line, targets.get(key)) for key, line in styles.items()])
        axes.set_title(style.row_label(row, analysis.table.rows, 32))
    # Only the outer panels are numbered, so all need the same limits.
    last = max(axes.get_xlim()[1] for axes in figure.axes)
    can_be_negative = "target_kappa" in styles
    lowest = min(0, *(axes.get_ylim()[0] for axes in figure.axes)) if can_be_negative else 0
    locator = MaxNLocator(4, integer=True, steps=_STEPS)
    xticks = [t for t in locator.tick_values(0, last) if t <= last]
    yticks = [t for t in (-100, -50, 0, 50, 100) if t >= lowest]
    for index, axes in enumerate(figure.axes):
        axes.set(xticks=[], yticks=[], xlim=(0, last), ylim=(lowest, 100))
        if index // across == down - 1:
            axes.set(xlabel="Rounds", xticks=xticks)
        if index % across == 0:
            axes.set(ylabel="Score (%)", yticks=yticks)
        # Grid lines are drawn much faster as one collection than through ticks.
        lines = [[(x, lowest), (x, 100)] for x in xticks] + [[(0, y), (last, y)] for y in yticks]
        axes.add_collection(LineCollection(lines, color=GRID, lw=0.5, zorder=0), autolim=False)
    _legend(figure, {analysis.table.heading(key): line for key, line in styles.items()})
    return figure


def option_sweeps(analysis: Analysis) -> Iterator[Drawing]:
    """Draw accuracy and training loss for each value of an option that a method's rows vary."""
    table, key = analysis.table, analysis.focus[0]
    for name, rows in _swept_options([row for row in table.rows if seed_curves(row, key)]):
        figure = style.canvas(1.35 * len(rows) + 0.3)
        grid = figure.subplots(len(rows), 2, sharex=True, sharey="col", squeeze=False)
        for row, (left, right) in zip(rows, grid, strict=True):
            _panel(left, [(row, key, style.line_style(0), analysis.target)])
            _panel(right, [(row, _LOSS, (COLOURS[1], "-"), None)])
            left.set(
                ylabel=style.axis_title(table, key), title=style.row_label(row, table.rows, 52)
            )
            right.set(
                ylabel=style.axis_title(table, _LOSS), title=style.row_label(row, table.rows, 52)
            )
        for axes in grid[-1]:
            axes.set_xlabel("Rounds")
        caption = f"{_bands(rows)} {_target_note(analysis)}"
        methods = listing(dict.fromkeys(row.name for row in rows))
        title = f"{methods} for each {notes.option(table, name)}"
        yield style.lay_out(figure, name, title, caption, rows, table)


def _swept_options(rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Yield each of a method's own options that takes several non-zero numbers, with its rows."""
    for same_method in group_by(rows, lambda row: row.first.name):
        for name in same_method[0].first.config["method_options"]:
            numeric = [row for row in same_method if type(row.options.get(name)) in (int, float)]
            if len({row.options[name] for row in numeric} - {0}) > 1:
                yield name, sorted(numeric, key=lambda row: row.options[name])[: _MOST_PANELS // 2]


def stragglers(analyses: Sequence[Analysis]) -> Iterator[Drawing]:
    """Draw a grid of panels, with straggler rates down and data sets across."""

    def other_conditions(analysis: Analysis) -> str:
        return repr([analysis.table.data, analysis.table.first.conditions | {_DROP_RATE: None}])

    columns = [column for column in group_by(analyses, other_conditions) if len(column) > 1]
    groups = group_by(columns, lambda column: column[0].focus[0])
    pages = [group[i : i + 3] for group in groups for i in range(0, len(group), 3)]
    for page in pages:
        for key, name in ((page[0][0].focus[0], "stragglers"), (_LOSS, "stragglers_loss")):
            if drawing := _straggler_grid(page, key, name):
                yield drawing


def _straggler_grid(columns: list[list[Analysis]], key: str, name: str) -> Drawing | None:
    shown: dict[Row, Row] = {}
    for column in columns:
        rows = [row for a in column for row in a.table.rows if seed_curves(row, key)]
        shown |= zip(rows, labelled_together(rows), strict=True)
    if not (names := {row: labelled.label for row, labelled in shown.items()}):
        return None
    quantity = style.axis_title(columns[0][0].table, key)
    # The first three rows are dotted, dashed and solid, as in the published straggler plots.
    dashes = cycle((*DASHES[2::-1], *DASHES[3:]))
    distinct = enumerate(dict.fromkeys(names.values()))
    styles = {label: (style.line_style(index)[0], next(dashes)) for index, label in distinct}
    rates = sorted({_drop_rate(analysis) for column in columns for analysis in column}, key=float)
    figure = style.canvas(1.75 * len(rates) + 0.5, WIDTH if len(columns) > 1 else 5)
    grid = figure.subplots(len(rates), len(columns), sharex="col", sharey="col", squeeze=False)
    for panels, column in zip(grid.T, columns, strict=True):
        by_rate = {_drop_rate(analysis): analysis for analysis in column}
        for axes, rate in zip(panels, rates, strict=True):
            if not (analysis := by_rate.get(rate)):
                axes.set_axis_off()
                continue
            target = None if key == _LOSS else analysis.target
            rows = [row for row in analysis.table.rows if row in names]
            _panel(axes, [(row, key, styles[names[row]], target) for row in rows])
            data = analysis.table.title_without([_DROP_RATE])[:36]
            axes.set(title=f"{data}: {100 * float(rate):g}% stragglers", ylabel=quantity)
        panels[-1].set_xlabel("Rounds")
    each_once = {row.label: row for row in shown.values()}.values()
    _legend(figure, {style.row_label(row, [row], 200): styles[row.label] for row in each_once})
    tables = [analysis.table for column in columns for analysis in column]
    caption = _bands(names) if key == _LOSS else f"{_bands(names)} {_target_note(columns[0][0])}"
    return style.lay_out(figure, name, f"Stragglers: {quantity}", caption, names, *tables)


def _panel(axes: Axes, series: list[tuple[Row, str, LineStyle, float | None]]) -> None:
    """Draw each row's mean curve, and mark the round in which it first reaches its target."""
    reached = []
    for row, key, (colour, dash), target in series:
        if not (found := seed_curves(row, key)):
            continue
        rounds, scale = found[0], 1 if key == _LOSS else 100
        mean = found[1].mean(0)
        axes.plot(rounds, scale * mean, color=colour, linestyle=dash)
        if len(found[1]) > 1:
            sd = found[1].std(0, ddof=1)
            low, high = scale * (mean - sd), scale * (mean + sd)
            axes.fill_between(rounds, low, high, color=colour, alpha=0.18, linewidth=0)
        if target is not None and (first := crossing(rounds, mean, target)) is not None:
            height = scale * mean[np.searchsorted(rounds, first)]
            reached.append((first, height, (colour, dash)))
    for target in {target for *_, target in series if target is not None}:
        axes.axhline(100 * target, color=GREY, linewidth=0.6, zorder=1.8)
    _write_crossings(axes, reached)
    axes.set_xlim(left=0, auto=None)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=_STEPS))


def _write_crossings(axes: Axes, reached: list[tuple[int, float, LineStyle]]) -> None:
    """Drop a hairline from each crossing to the axis, and write its round at the foot."""
    for line, (first, height, (colour, dash)) in enumerate(sorted(reached, key=lambda r: -r[0])):
        # Added in this way, a line is cut off at the axis instead of moving it.
        hairline = Line2D([first, first], [-1000, height], color=colour, ls=dash, lw=0.5)
        axes.add_artist(hairline).set_in_layout(False)
        axes.annotate(
            str(first),
            (first, 0),
            (2, 3.5 + 8.5 * line),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            size=7.5,
            color=colour,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5},
            in_layout=False,
        )


def _legend(figure: Figure, styles: dict[str, LineStyle]) -> None:
    lines = {name: Line2D([], [], color=colour, ls=dash) for name, (colour, dash) in styles.items()}
    style.legend(figure, lines)


def _bands(rows: Iterable[Row]) -> str:
    return style.spread_note("Lines", "bands", rows, recorded=True)


def _target_note(analysis: Analysis) -> str:
    return (
        f"The grey line is the target of {100 * analysis.target:g}%. A thin vertical line and its "
        f"number give the first evaluation at which the mean of "
        f"{analysis.table.heading(analysis.focus[0])} reaches it."
    )


def _drop_rate(analysis: Analysis) -> str:
    return show(analysis.table.first.conditions[_DROP_RATE])
