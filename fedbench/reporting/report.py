"""Put a report together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedbench import __version__
from fedbench.core.errors import listing
from fedbench.reporting import sheets
from fedbench.reporting.across.harder import Series, all_series, summary
from fedbench.reporting.across.main_table import main_tables, rankings
from fedbench.reporting.across.ranking import Ranking
from fedbench.reporting.analysis import Analysis
from fedbench.reporting.choices import in_words
from fedbench.reporting.figures import Picture, across_tables, of_series, of_table
from fedbench.reporting.grouping import Results
from fedbench.reporting.output import markup
from fedbench.reporting.output.folder import unused_name
from fedbench.reporting.output.spreadsheets import comparisons_csv, results_csv
from fedbench.reporting.paper import latex
from fedbench.reporting.paper.setup import describe
from fedbench.reporting.sheets import Sheet


@dataclass(frozen=True)
class Section:
    """A part of the page. Its `name` is its anchor, and begins the names of its figures."""

    name: str
    title: str
    #: The tables, by the names of their LaTeX files.
    sheets: dict[str, Sheet]
    pictures: list[Picture]


def remarks(results: Results, analyses: Sequence[Analysis]) -> list[str]:
    """Return the notes that concern the whole folder rather than one table."""
    found = [str(problem) for problem in results.problems]
    runs = [run for table in results.tables for row in table.rows for run in row.runs]
    if len({"method_revision" in run.config for run in runs if not run.is_reference}) > 1:
        found.append(
            "Some runs are from a release that had other defaults, and recorded no fingerprint of "
            "your code or of a source's data. Where that puts seeds into separate rows or tables, "
            "delete the older runs' folders, and a sweep makes them again."
        )
    if results.could_pool:
        found.append(
            "Some seeds have a partition of their own, and so a table of their own. "
            "--pool_partitions averages over them."
        )
    if several := [analysis.table.title for analysis in analyses if len(analysis.candidates) > 1]:
        found.append(
            f"Several rows could be the baseline of {listing(several, 3)}. "
            "For comparisons, give --baseline one row's whole label."
        )
    return found


def report_files(
    title: str, analyses: Sequence[Analysis], run_notes: list[str], *, figures: bool
) -> dict[str, bytes]:
    """Return the content of every file, by its path within the report."""
    # The page gives options as flags do. What goes into a paper gives them in words.
    worded = in_words(analyses)
    paper = _sections(worded, draws=figures)
    pairs = zip(_sections(analyses, draws=False), paper, strict=True)
    sections = [replace(own, pictures=theirs.pictures) for own, theirs in pairs]
    sections = [section for section in sections if section.sheets or section.pictures]
    floats = {name: latex.table(sheet, name) for s in paper for name, sheet in s.sheets.items()}
    all_sheets = [sheet for section in sections for sheet in section.sheets.values()]
    setup = describe([analysis.table for analysis in worded])
    files = {
        "tables.md": markup.markdown(all_sheets, run_notes).encode(),
        "tables.tex": latex.joined([*floats.values()]).encode(),
        "tables.csv": results_csv(analyses),
        "comparisons.csv": comparisons_csv(analyses),
        "setup.txt": f"{setup.text}\n".encode(),
        "setup.tex": f"{setup.latex}\n".encode(),
        "references.bib": setup.bibtex.encode(),
    }
    page = markup.html(
        title=title,
        version=__version__,
        runs=sum(len(row.runs) for analysis in analyses for row in analysis.table.rows),
        sections=sections,
        setup=setup.text,
        remarks=run_notes,
        files=list(files),
    )
    files |= {f"tables/{name}.tex": text.encode() for name, text in floats.items()}
    for section in sections:
        for picture in section.pictures:
            files |= _figure_files(f"{section.name}-{picture.name}", picture)
    return files | {"index.html": page.encode()}


def summaries(analyses: Sequence[Analysis]) -> list[Sheet]:
    """Return the tables that join several others: the main one, and those of harder settings."""
    series, ranked = _across(analyses)
    return [*main_tables(ranked), *map(summary, series)]


def _across(analyses: Sequence[Analysis]) -> tuple[list[Series], list[Ranking]]:
    """Return the harder settings' series, and the rankings of the tables that are in none."""
    series = all_series([analysis.table for analysis in analyses])
    joined = {t.original_title for own in series if len(own.every) > 1 for t in own.tables}
    alone = [a for a in analyses if a.table.original_title not in joined]
    # Validation scores are ranked only where there are no test scores.
    tested = [a for a in alone if not a.table.first.conditions["holdout"]]
    return series, rankings(tested or alone)


def _sections(analyses: Sequence[Analysis], *, draws: bool) -> list[Section]:
    taken = {"overview", "notes", "main", "setup"}
    names = [unused_name(analysis.table.original_title, taken) for analysis in analyses]
    series, ranked = _across(analyses)
    main = {f"main-{n}" if n > 1 else "main": s for n, s in enumerate(main_tables(ranked), 1)}
    pictures = across_tables(analyses, ranked) if draws else []
    sections = [Section("overview", "Overview", main, pictures)]
    for each in series:
        data = each.tables[0].original_title.partition(",")[0]
        name = unused_name(f"{data} {each.setting} summary", taken)
        pictures = of_series(each) if draws else []
        sections.append(Section(name, each.title, {name: summary(each)}, pictures))
    for name, analysis in zip(names, analyses, strict=True):
        made = {
            name: sheets.results(analysis.table),
            f"{name}-comparisons": sheets.comparisons(analysis),
            f"{name}-training": sheets.training(analysis),
        }
        own = {file: sheet for file, sheet in made.items() if sheet}
        pictures = of_table(analysis) if draws else []
        sections.append(Section(name, analysis.table.title, own, pictures))
    return sections


def _figure_files(name: str, picture: Picture) -> dict[str, bytes]:
    caption = f"{picture.title}. {picture.caption}"
    return {
        f"figures/{name}.pdf": picture.pdf,
        f"figures/{name}.png": picture.png,
        f"figures/{name}.txt": f"{caption}\n".encode(),
        f"figures/{name}.tex": latex.figure(name, caption).encode(),
    }
