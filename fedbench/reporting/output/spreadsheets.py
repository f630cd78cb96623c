"""The numbers as CSV, unrounded, and as fractions like those of the run folders."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

from fedbench.evaluation.metrics import NEW_METRICS
from fedbench.reporting import notes
from fedbench.reporting.analysis import Analysis
from fedbench.reporting.columns import BYTES, EPSILON, REJECTED
from fedbench.reporting.tables import Row, Table

_NAMES = ["setting", "label", "method", "backbone", "metric"]
_IF_DEFINED = (*NEW_METRICS, EPSILON, REJECTED, *BYTES)


def results_csv(analyses: Sequence[Analysis]) -> bytes:
    """Return a line for each row and metric."""
    lines: list[list[Any]] = [[*_NAMES, "mean", "sample_sd", "n", "seeds"]]
    lines[0] += ["local_epochs", "rounds", "notes"]
    for analysis in analyses:
        table = analysis.table
        keys = [*table.metrics, *analysis.focus, *filter(table.defines, _IF_DEFINED), *table.keys]
        keys += ["total_comm_bytes", "seconds"]
        for row in table.rows:
            effort = [row.trained_with("local_epochs"), row.trained_with("rounds")]
            remarks = notes.in_one_line(table, row)
            for key in dict.fromkeys(keys):
                summary, seeds = row.summary(key), " ".join(map(str, row.values(key)))
                numbers = [summary.mean, summary.sd, summary.n, seeds]
                lines.append([*_names(table, row), key, *numbers, *effort, remarks])
    return _csv(lines)


def comparisons_csv(analyses: Sequence[Analysis]) -> bytes:
    """Return a line for each comparison with a baseline."""
    lines: list[list[Any]] = [[*_NAMES, "baseline", "difference", "ci95_low", "ci95_high"]]
    lines[0] += ["pairs", "p", "p_holm", "notes"]
    for analysis in analyses:
        for case in analysis.comparisons:
            assert analysis.baseline
            found, names = case.difference, _names(analysis.table, case.row)
            numbers = [found.mean, found.low, found.high, found.n, found.p, case.p_holm]
            remarks = notes.in_one_line(analysis.table, case.row)
            lines.append([*names, case.metric, analysis.baseline.label, *numbers, remarks])
    return _csv(lines)


def _names(table: Table, row: Row) -> list[str]:
    return [table.title, row.label, row.first.method, row.first.backbone_source]


def _csv(lines: list[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_safe_cell(value) for value in line] for line in lines)
    return text.getvalue().encode()


def _safe_cell(value: Any) -> Any:
    """Leave an undefined number empty, and quote text that a spreadsheet would evaluate."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
