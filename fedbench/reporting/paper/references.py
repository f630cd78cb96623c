"""The papers behind a report's methods and data sets, as BibTeX."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from fedbench.core.files import shipped_table
from fedbench.reporting.options import printable
from fedbench.reporting.paper.latex import escape
from fedbench.reporting.runs import StoredRun

_CITATIONS = "citations.toml"
_NAME = r"[^\s,]+"
#: A citation reads "Authors, Title, Venue Year", or ends in an arXiv identifier.
_FORM = re.compile(
    rf"(?P<authors>{_NAME}(?:(?:, {_NAME})*(?:,? and {_NAME}| et al\.)"
    # In "Li, He, A Title, ...", "He" could be an author or the title's first word.
    rf"|(?!, {_NAME}, .*,))), "
    r"(?P<title>(?![A-Z]\.).+), "
    r"(?:arXiv[: ](?P<arxiv>\d{4}\.\d{4,5})(?:v\d+)?|(?P<venue>[^,]+) (?P<year>\d{4}))\.?"
)
_JOURNAL = re.compile(
    r"[JT]MLR|TPAMI|Journal|Transactions|IEEE T[A-Z]+|of the IEEE$|^Nature|^Science|Kybernetika"
)
_UNPUBLISHED = re.compile(r"arXiv|report|[Ss]oftware")


@dataclass(frozen=True)
class Reference:
    """One entry of a bibliography."""

    kind: str
    #: The first author, the year and the first long word of the title, as in "li2020federated".
    stem: str
    #: How running text cites it, as in "Li et al., 2020".
    short: str
    fields: tuple[tuple[str, str], ...]


def parse(citation: str) -> Reference | None:
    """Read a method's `citation`. One in another form is kept whole, unless it has no year."""
    text = printable(citation).removeprefix("A baseline in ").strip()
    if not (found := _FORM.fullmatch(text)):
        is_dated = re.search(r"\b(19|20)\d\d\b|arXiv", text)
        stem = _plain("".join(text.split()[:3])) or "reference"
        return Reference("misc", stem, text, (("key", stem), ("note", text))) if is_dated else None
    authors, title = found["authors"], found["title"]
    year = found["year"] or f"20{found['arxiv'][:2]}"
    venue = found["venue"] or f"arXiv:{found['arxiv']}"
    kind, place = "inproceedings", "booktitle"
    if _UNPUBLISHED.search(venue):
        kind, place = "misc", "howpublished"
    elif _JOURNAL.search(venue):
        kind, place = "article", "journal"
    names = re.sub(",? and |, ", " and ", authors).replace(" et al.", " and others")
    word = max(re.split(r"[ -]", title)[:3], key=lambda word: len(word) > 3)
    fields = (("author", names), ("title", title), (place, venue), ("year", year))
    stem = _plain(f"{names.split()[0]}{year}{word}")
    return Reference(kind, stem, f"{authors}, {year}", fields)


def of_method(run: StoredRun) -> Reference | None:
    """Return the paper of a run's method. An older run of a built-in method recorded none."""
    is_ours = str(run.config.get("algorithm_class", "fedbench.")).startswith("fedbench.")
    known = shipped_table(_CITATIONS)["methods"].get(run.method, "") if is_ours else ""
    return parse(str(run.config.get("citation") or known))


def of_data(run: StoredRun) -> tuple[str, Reference | None]:
    """Return the name of the data set that a run's federation was made from, and its paper."""
    source = run.config.get("data_source")
    for name, setting in shipped_table("settings.toml").items():
        if not source and run.config.get("dataset") in (name, setting.get("reference_name", name)):
            source = setting["source"]
    spelt = re.sub(r"[-_ ]|(?<=^synthetic)[:(].*", "", str(source).lower())
    for entry in shipped_table(_CITATIONS)["data"]:
        if spelt in entry["sources"]:
            return entry["name"], parse(entry["citation"])
    return printable(str(source or "")), None


def of_software(name: str) -> Reference | None:
    """Return the reference for fedbench, for Flower, or for the benchmark's metrics."""
    return parse(shipped_table(_CITATIONS)["software"][name])


def keys_of(references: Iterable[Reference]) -> dict[Reference, str]:
    """Give each reference a key of its own."""
    keys: dict[Reference, str] = {}
    for reference in dict.fromkeys(references):
        namesakes = sum(other.stem == reference.stem for other in keys)
        keys[reference] = reference.stem + (f"-{namesakes + 1}" if namesakes else "")
    return keys


def bibtex(keys: dict[Reference, str]) -> str:
    """Return a .bib file."""

    def value(name: str, text: str) -> str:
        # BibTeX counts even escaped braces, and would change the case of a title outside them.
        safe = escape(text).replace(r"\{", r"\textbraceleft{}").replace(r"\}", r"\textbraceright{}")
        return f"{{{{{safe}}}}}" if name == "title" else f"{{{safe}}}"

    entries = []
    for reference, key in keys.items():
        lines = "".join(f"  {name} = {value(name, text)},\n" for name, text in reference.fields)
        entries.append(f"@{reference.kind}{{{key},\n{lines}}}\n")
    return "\n".join(entries)


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFD", text).lower())
