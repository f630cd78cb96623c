"""The figures. One that has nothing to show is left out."""

import gc
from collections.abc import Iterator, Sequence

from fedbench.reporting.analysis import Analysis
from fedbench.reporting.figures import clients, curves, scatter
from fedbench.reporting.figures.style import Drawing, Picture, house_style, save

__all__ = ["Picture", "across_tables", "drawings", "of_table"]


def drawings(analysis: Analysis) -> Iterator[Drawing]:
    """Draw the figures of one table."""
    kinds = (
        scatter.trade_off,
        curves.learning,
        scatter.traffic,
        clients.class_maps,
        clients.spread,
    )
    yield from filter(None, (draw(analysis) for draw in kinds))
    yield from curves.mu_sweeps(analysis)


def of_table(analysis: Analysis) -> list[Picture]:
    """Draw and save the figures of one table."""
    with house_style():
        return _saved(drawings(analysis))


def across_tables(analyses: Sequence[Analysis]) -> list[Picture]:
    """Draw and save the figures that join several tables."""
    with house_style():
        return _saved(curves.stragglers(analyses))


def _saved(drawn: Iterator[Drawing]) -> list[Picture]:
    # Figures make so many objects that the collector would visit every module again and again.
    gc.freeze()
    try:
        return [save(drawing) for drawing in drawn]
    finally:
        gc.unfreeze()
