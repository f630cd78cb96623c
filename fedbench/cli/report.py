"""`fedbench report DIR`."""

import os
import re
from typing import Any

from pydantic import field_validator

from fedbench.core.errors import InputError
from fedbench.core.files import expand
from fedbench.core.options import AbsolutePath, Names, Options, option
from fedbench.experiment.arguments import Parser
from fedbench.reporting import sheets
from fedbench.reporting.analysis import DEFAULT_BASELINE, analyse
from fedbench.reporting.choices import chosen, renamed
from fedbench.reporting.grouping import gather
from fedbench.reporting.options import printable
from fedbench.reporting.output import markup
from fedbench.reporting.output.folder import replace_report
from fedbench.reporting.report import remarks, report_files, summaries
from fedbench.reporting.runs import REPORT_FOLDER

#: The flags that list names. Each can be given several times.
_LISTS = ("rows", "rename", "columns", "metric")


class ReportOptions(Options):
    """The flags of `fedbench report`."""

    rows: Names = option((), "the rows to show, in order, as FedAvg,FedProx; by default all")
    rename: Names = option((), "new names for rows, settings or columns, as FedGRC=Ours")
    columns: Names = option(
        (), "the columns to show, in order, by title or by key in metrics.json, as Local,F@25"
    )
    decimals: int = option(2, "how many decimals an accuracy has, in percent", ge=0, le=6)
    baseline: str | None = option(
        None, f"the row that the others are compared with; by default {DEFAULT_BASELINE}"
    )
    metric: Names = option(
        (), "what is compared and drawn, as Global,F@25; by default Local and Unseen, or Accuracy"
    )
    target_accuracy: float = option(
        60.0, "count the rounds until the first metric reaches this percentage", gt=1, le=100
    )
    pool_partitions: bool = option(
        False, "average over federations that differ only in their seed, which is their runs' seed"
    )
    figures: bool = option(True, "draw the figures")
    out: AbsolutePath | None = option(None, f"where it goes; by default DIR/{REPORT_FOLDER}")

    @field_validator(*_LISTS, mode="before")
    @classmethod
    def _items(cls, value: Any) -> Any:
        """Split a flag's text at each comma without a backslash, and read a table as its pairs."""
        if isinstance(value, dict):
            return [f"{old}={new}" for old, new in value.items()]
        if not isinstance(value, str):
            return value
        return [s.strip().replace(r"\,", ",") for s in re.split(r"(?<!\\),", value) if s.strip()]

    @field_validator("rename")
    @classmethod
    def _pairs(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r".+=.*[^=\s]", pair, re.DOTALL) for pair in pairs):
            raise ValueError(r"must be OLD=NEW, as FedGRC=Ours; write a comma in a name as \,")
        return pairs

    @field_validator("target_accuracy", mode="before")
    @classmethod
    def _percentage(cls, value: Any) -> Any:
        value = value.strip().removesuffix("%") if isinstance(value, str) else value
        if str(value).startswith(("0.", ".")):
            raise ValueError("must be a percentage, such as 60")
        return value

    def flags(self) -> list[str]:
        """Return the command line that gives the options that were set."""
        values = self.model_dump(exclude_unset=True)
        for name in values.keys() & _LISTS:
            values[name] = ",".join(item.replace(",", r"\,") for item in values[name])
        return [f"--{name}={value}" for name, value in values.items()]


def main(argv: list[str]) -> None:
    """Write the report, and print its tables."""
    parser = Parser("fedbench report", "Make tables and figures of a folder of runs.")
    parser.add_argument("folder", metavar="DIR", help="holds run folders, at any depth")
    parser.add_options(ReportOptions.model_fields)
    parsed = parser.read(argv)
    given = dict(parsed.pairs)
    for name in given.keys() & _LISTS:
        given[name] = ",".join(value for flag, value in parsed.pairs if flag == name)
    options = ReportOptions.parse(given)
    root = expand(parsed.folder).absolute()
    out = options.out or root / REPORT_FOLDER
    nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
    results = gather(root, pool_partitions=options.pool_partitions)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{nearest} is not a writable folder. Choose another with --out.")
    target = options.target_accuracy / 100
    tables = chosen(results.tables, options.rows, options.columns, options.decimals)
    analyses = renamed(analyse(tables, options.metric, options.baseline, target), options.rename)
    run_notes = remarks(results, analyses)
    title = printable(root.resolve().name)
    replace_report(out, report_files(title, analyses, run_notes, figures=options.figures))
    for analysis in analyses:
        markup.print_sheet(sheets.results(analysis.table))
        if options.baseline and (sheet := sheets.comparisons(analysis)):
            markup.print_sheet(sheet)
        if "target_accuracy" in options.model_fields_set and (sheet := sheets.training(analysis)):
            markup.print_sheet(sheet)
    for sheet in summaries(analyses):
        markup.print_sheet(sheet)
    markup.print_lines(run_notes)
    markup.print_lines([printable(f"The report is {out / 'index.html'}")])
