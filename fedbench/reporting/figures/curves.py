"""Curves over the rounds: of a table's methods, of its values of μ, and of the straggler grid."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from fedbench.reporting.analysis import Analysis, crossing, seed_curves
from fedbench.reporting.figures.style import (
    COLOURS,
    DASHES,
    GREY,
    GRID,
    SHAPES,
    WIDTH,
    Drawing,
    axis_title,
    canvas,
    heading,
    lay_out,
    spread_note,
    tag,
)
from fedbench.reporting.grouping import Row, labels, split
from fedbench.reporting.notes import cautions
from fedbench.reporting.options import show
from fedbench.reporting.records import SCORES

_LOSS, _RATE = "train_loss", "client_drop_rate"
#: More curves than there are colours get a panel each, and more panels than this are not drawn.
_MOST_PANELS = 40
_STEPS = [1, 2, 5, 10]
Look = tuple[str, Any]


def learning(analysis: Analysis) -> Drawing | None:
    """Draw the leading metrics of every row that has rounds of its own."""
    table = analysis.table
    rows = [row for row in table.rows if any(seed_curves(row, key) for key in analysis.focus)]
    if not rows:
        return None
    caption = f"{heading(table)} {_bands(rows)} {_target_note(analysis)}"
    if len(rows) > _MOST_PANELS:
        caption += f" These are the first {_MOST_PANELS} of {len(rows)} rows."
    rows = rows[:_MOST_PANELS]
    figure = _overlaid(analysis, rows) if len(rows) <= len(COLOURS) else _apart(analysis, rows)
    return lay_out(figure, "curves", "Learning curves", caption, rows, table)


def _overlaid(analysis: Analysis, rows: list[Row]) -> Figure:
    across = min(len(analysis.focus), 2)
    down = math.ceil(len(analysis.focus) / across)
    figure, looks = canvas(2.5 * down + 0.4), [_look(index) for index in range(len(rows))]
    for index, key in enumerate(analysis.focus):
        axes = figure.add_subplot(down, across, index + 1)
        target = None if index else analysis.target
        _panel(axes, [(row, key, look, target) for row, look in zip(rows, looks, strict=True)])
        axes.set(xlabel="Rounds", ylabel=axis_title(key))
    _legend(
        figure,
        dict(zip((tag(row, analysis.table.rows) for row in rows), looks, strict=True)),
        dots=True,
    )
    return figure


def _apart(analysis: Analysis, rows: list[Row]) -> Figure:
    across = 4 if max(len(row.label) for row in rows) <= 22 else 3
    down = math.ceil(len(rows) / across)
    figure = canvas(1.15 * down + 0.7)
    looks = {key: _look(index) for index, key in enumerate(analysis.focus)}
    targets = {analysis.focus[0]: analysis.target}
    for index, row in enumerate(rows):
        axes = figure.add_subplot(down, across, index + 1)
        _panel(axes, [(row, key, look, targets.get(key)) for key, look in looks.items()])
        axes.set_title(tag(row, analysis.table.rows, 32))
    # Only the outer panels are numbered, so all need the same limits.
    last = max(axes.get_xlim()[1] for axes in figure.axes)
    lowest = min(0, *(axes.get_ylim()[0] for axes in figure.axes)) * ("target_kappa" in looks)
    xticks = [
        t for t in MaxNLocator(4, integer=True, steps=_STEPS).tick_values(0, last) if t <= last
    ]
    yticks = [t for t in (-100, -50, 0, 50, 100) if t >= lowest]
    for index, axes in enumerate(figure.axes):
        is_low, is_left = index // across == down - 1, index % across == 0
        axes.set(xlabel="Rounds" * is_low, xticks=xticks * is_low, xlim=(0, last))
        axes.set(ylabel="Score (%)" * is_left, yticks=yticks * is_left, ylim=(lowest, 100))
        # One collection is drawn in a fraction of the time of as many ticks.
        lines = [[(x, lowest), (x, 100)] for x in xticks] + [[(0, y), (last, y)] for y in yticks]
        axes.add_collection(LineCollection(lines, color=GRID, lw=0.5, zorder=0), autolim=False)
    _legend(figure, {SCORES[key]: look for key, look in looks.items()}, dots=False)
    return figure


def mu_sweeps(analysis: Analysis) -> Iterator[Drawing]:
    """Draw a line of panels for each μ, for each method that has several above zero."""
    table, key = analysis.table, analysis.focus[0]
    having = [row for row in table.rows if _mu(row) is not None and seed_curves(row, key)]
    sweeps = [
        rows[: _MOST_PANELS // 2]
        for rows in split(having, lambda row: row.first.name)
        if len({_mu(row) for row in rows} - {0}) > 1
    ]
    for number, rows in enumerate(sweeps, 1):
        figure = canvas(1.35 * len(rows) + 0.3)
        grid = figure.subplots(len(rows), 2, sharex=True, sharey="col", squeeze=False)
        for row, (left, right) in zip(rows, grid, strict=True):
            _panel(left, [(row, key, _look(0), analysis.target)])
            _panel(right, [(row, _LOSS, (COLOURS[1], "-"), None)])
            left.set(ylabel=axis_title(key), title=tag(row, table.rows, 52))
            right.set(ylabel=axis_title(_LOSS), title=tag(row, table.rows, 52))
        for axes in grid[-1]:
            axes.set_xlabel("Rounds")
        caption = f"{heading(table)} {_bands(rows)} {_target_note(analysis)}"
        name = "mu" + f"{number}" * (number > 1)
        yield lay_out(figure, name, f"{rows[0].first.name} for each μ", caption, rows, table)


def stragglers(analyses: Sequence[Analysis]) -> Iterator[Drawing]:
    """Draw a grid with a line for each share of stragglers, and a column for each data set."""

    def rest(analysis: Analysis) -> str:
        return repr([analysis.table.data, analysis.table.first.conditions | {_RATE: None}])

    columns = [column for column in split(analyses, rest) if len(column) > 1]
    groups = split(columns, lambda column: column[0].focus[0])
    pages = [group[i : i + 3] for group in groups for i in range(0, len(group), 3)]
    for number, page in enumerate(pages, 1):
        for key, name in ((page[0][0].focus[0], "stragglers"), (_LOSS, "stragglers_loss")):
            if drawing := _straggler_grid(page, key, name + f"{number}" * (number > 1)):
                yield drawing


def _straggler_grid(columns: list[list[Analysis]], key: str, name: str) -> Drawing | None:
    names: dict[Row, str] = {}
    for column in columns:
        names |= labels([row for a in column for row in a.table.rows if seed_curves(row, key)])
    if not names:
        return None
    looks = _straggler_looks(names)
    rates = sorted({_rate(analysis) for column in columns for analysis in column}, key=float)
    figure = canvas(1.75 * len(rates) + 0.5, WIDTH if len(columns) > 1 else 5)
    grid = figure.subplots(len(rates), len(columns), sharex="col", sharey="col", squeeze=False)
    for panels, column in zip(grid.T, columns, strict=True):
        by_rate = {_rate(analysis): analysis for analysis in column}
        for axes, rate in zip(panels, rates, strict=True):
            if not (analysis := by_rate.get(rate)):
                axes.set_axis_off()
                continue
            target = None if key == _LOSS else analysis.target
            rows = [row for row in analysis.table.rows if row in names]
            _panel(axes, [(row, key, looks[names[row]], target) for row in rows])
            data = analysis.table.title.replace(f", {_RATE}={rate}", "")[:36]
            axes.set(title=f"{data}: {100 * float(rate):g}% stragglers", ylabel=axis_title(key))
        panels[-1].set_xlabel("Rounds")
    shown = [replace(row, label=label) for label, row in {v: k for k, v in names.items()}.items()]
    _legend(figure, {tag(row, [row], 200): looks[row.label] for row in shown}, dots=key != _LOSS)
    said = dict.fromkeys(text for column in columns for a in column for text in cautions(a.table))
    caption = " ".join([*said, _bands(names), *[_target_note(columns[0][0])] * (key != _LOSS)])
    tables = (analysis.table for column in columns for analysis in column)
    return lay_out(figure, name, f"Stragglers: {axis_title(key)}", caption, names, *tables)


def _straggler_looks(names: dict[Row, str]) -> dict[str, Look]:
    """As in the FedProx study: dotted without a proximal term, dashed for μ = 0, else solid."""
    mus = {label: _mu(row) for row, label in names.items()}
    dashes = {label: DASHES[2 if mu is None else mu == 0] for label, mu in mus.items()}
    spare = [dash for dash in DASHES if dash not in dashes.values()]
    looks: dict[str, Look] = {}
    for index, (label, dash) in enumerate(dashes.items()):
        is_taken = any(dash == other for _, other in looks.values())
        looks[label] = _look(index)[0], spare.pop(0) if is_taken and spare else dash
    return looks


def _panel(axes: Axes, series: list[tuple[Row, str, Look, float | None]]) -> None:
    """Draw curves. Where one has a target, mark its first crossing, and list that round."""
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
            axes.plot(first, height, color=colour, zorder=4, **_dot(colour))
            reached.append((first, height, colour))
    for target in {target for *_, target in series if target is not None}:
        axes.axhline(100 * target, color=GREY, linewidth=0.6, zorder=1.8)
    _number(axes, reached, alone=len({row for row, *_ in series}) == 1)
    axes.set_xlim(left=0, auto=None)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=_STEPS))


def _number(axes: Axes, reached: list[tuple[int, float, str]], *, alone: bool) -> None:
    """Write each crossing's round under its dot, each a line lower than the one before."""
    lowest = min((height for _, height, _ in reached), default=0)
    for line, (first, _, colour) in enumerate(sorted(reached, reverse=True)):
        # A lone curve comes from below, so the room above and left of its dot is free.
        is_above = alone and first > 0.12 * axes.dataLim.x1
        axes.annotate(
            str(first),
            (first, lowest),
            (-1, 4) if is_above else (4, -11 - 8.5 * line),
            ha="right" if is_above else "left",
            textcoords="offset points",
            size=7.5,
            color=colour,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5},
            in_layout=False,
        )
        if not alone:  # Not by its colour only.
            shift = ScaledTranslation(0, (-8.5 - 8.5 * line) / 72, axes.figure.dpi_scale_trans)
            dot = Line2D([first], [lowest], color=colour, zorder=4, in_layout=False, **_dot(colour))
            dot.set_transform(axes.transData + shift)
            axes.add_artist(dot)


def _dot(colour: str) -> dict[str, Any]:
    return {"marker": SHAPES[COLOURS.index(colour)], "mec": "white", "mew": 0.5, "ms": 5}


def _legend(figure: Figure, looks: dict[str, Look], *, dots: bool) -> None:
    handles = [
        Line2D([], [], color=colour, linestyle=dash, **(_dot(colour) if dots else {}))
        for colour, dash in looks.values()
    ]
    across = max(1, min(5, int(figure.get_figwidth() * 16 / (max(map(len, looks)) + 9))))
    figure.set_figheight(figure.get_figheight() + 0.15 * ((len(looks) - 1) // across))
    # Older releases leave out a label that starts with an underscore.
    names = [f" {name}" if name.startswith("_") else name for name in looks]
    figure.legend(handles, names, loc="outside upper center", ncols=across)


def _look(index: int) -> Look:
    return COLOURS[index % len(COLOURS)], DASHES[(index + index // len(COLOURS)) % len(DASHES)]


def _bands(rows: Iterable[Row]) -> str:
    return spread_note("Lines", "bands", rows, recorded=True)


def _target_note(analysis: Analysis) -> str:
    return (
        f"A marker and its number give the first evaluation at which the mean of "
        f"{SCORES[analysis.focus[0]]} reaches {100 * analysis.target:g}%."
    )


def _mu(row: Row) -> float | None:
    mu = row.options.get("mu")
    return mu if isinstance(mu, int | float) else None


def _rate(analysis: Analysis) -> str:
    return show(analysis.table.first.conditions[_RATE])
