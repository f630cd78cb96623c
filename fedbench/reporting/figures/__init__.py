"""Draw a report's figures. A figure that has nothing to show is left out."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from fedbench.reporting.across.harder import Series
from fedbench.reporting.across.ranking import Ranking
from fedbench.reporting.analysis import Analysis
from fedbench.reporting.figures import clients, curves, ranks, scatter, strength
from fedbench.reporting.figures.style import Drawing, Picture, house_style, save
from fedbench.reporting.output.folder import unused_name
from fedbench.reporting.tables import Table

__all__ = ["Picture", "across_tables", "drawings", "of_series", "of_table"]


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
    yield from curves.option_sweeps(analysis)


def of_table(analysis: Analysis) -> list[Picture]:
    """Draw and save the figures of one table."""
    return _saved(drawings(analysis), [analysis.table])


def of_series(series: Series) -> list[Picture]:
    """Draw and save the figures of a harder setting's strengths."""
    return _saved(strength.curves(series), series.every)


def across_tables(analyses: Sequence[Analysis], rankings: Sequence[Ranking]) -> list[Picture]:
    """Draw and save the figures that join several tables."""
    drawn = chain(curves.stragglers(analyses), ranks.diagrams(rankings))
    return _saved(drawn, [analysis.table for analysis in analyses])


def _saved(drawn: Iterator[Drawing], tables: Sequence[Table]) -> list[Picture]:
    """Draw and render the figures that a generator yields, each under a name of its own."""
    taken = set[str]()
    names = [text for table in tables for text in (table.title, *table.headings.values())]
    names += [row.spell(row.name, row.options) for table in tables for row in table.rows]
    # Figures make so many objects that the garbage collector would rescan every module often.
    gc.freeze()
    try:
        with house_style("".join(names)):
            return [save(replace(each, name=unused_name(each.name, taken))) for each in drawn]
    finally:
        gc.unfreeze()
