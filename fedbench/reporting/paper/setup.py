"""The paragraph that describes a report's experiments, from what its runs recorded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedbench.evaluation.metrics import METRICS
from fedbench.reporting import notes, wording
from fedbench.reporting.options import HARDER, printable, show
from fedbench.reporting.paper import references
from fedbench.reporting.paper.latex import escape
from fedbench.reporting.paper.references import Reference
from fedbench.reporting.runs import StoredRun
from fedbench.reporting.tables import Row, Table, group_by
from fedbench.reporting.wording import phrase, series

#: Text, and the references that are cited within it. None is a reference that is not known.
_Parts = list[str | Reference | None]
#: The options of training that a reader needs, in the order in which they are given.
_TRAINING = (
    *("rounds", "local_epochs", "optimizer", "local_learning_rate", "learning_rate_decay_gamma"),
    *("momentum", "weight_decay", "batch_size", "join_ratio", "client_drop_rate"),
)
#: Further options of training. A run in which one of these is 0 or "none" does without it.
_OPTIONAL = (
    *("clients_per_round", "target_learning_rate", "target_batch_size", "augment", "lora"),
    "assumed_attackers",
)
_MEANINGS = {
    "local_test_acc": "the accuracy on the clients' own test sets",
    "global_balanced_test_acc": "the class-balanced accuracy on the global test set",
    "client_unseen_class_acc": "the global accuracy on the classes that a client never trained on",
    "rare_class_acc": "the global accuracy on each client's least frequent classes",
    "l25": "the mean local accuracy of the worst quarter of the clients",
    "u25": "the mean unseen-class accuracy of the worst quarter",
    "r25": "the mean rare-class accuracy of the worst quarter",
    "f25": "the worst quarter's mean of each client's lowest local, unseen or rare accuracy",
}
_EVERY_HARDER = {name for names in HARDER.values() for name in names}


@dataclass(frozen=True)
class Setup:
    """The paragraph as plain text and as LaTeX, and the bibliography that the LaTeX cites."""

    text: str
    latex: str
    bibtex: str


def describe(tables: Sequence[Table]) -> Setup:
    """Describe the methods, the data, the training and the scores of these tables."""
    rows = [row for table in tables for row in table.rows if row.runs]
    parts = [*_methods(rows), *_data(tables), *_training(tables), *_scoring(tables, rows)]
    known = [part for part in parts if part]
    keys = references.keys_of(part for part in known if isinstance(part, Reference))
    text = "".join(p if isinstance(p, str) else f" ({p.short})" for p in known)
    latex = "".join(escape(p) if isinstance(p, str) else rf"~\cite{{{keys[p]}}}" for p in known)
    return Setup(text.strip(), latex.strip(), references.bibtex(keys))


def _methods(rows: list[Row]) -> _Parts:
    """Name each method once, with its paper. A head's backbone is a method too."""
    # A method keeps its own name here, unless the user has replaced that name as a whole.
    renamed = [r for r in rows if r.variation is None and r.name != r.first.name and not r.implied]
    new_names = {row.first.name: row.name for row in renamed}
    cited: dict[str, Reference | None] = {}
    for row in rows:
        run = row.runs[0]
        name = row.name if row in renamed else run.method
        if run.backbone:
            source = new_names.get(run.backbone.name, run.backbone.method)
            cited.setdefault(source, references.of_method(run.backbone))
            name = name.removeprefix(f"{source} + ")
        cited.setdefault(name, references.of_method(run))
    parts: _Parts = ["We compare " if len(rows) > 1 else "We run "]
    for number, (name, reference) in enumerate(cited.items()):
        parts += [
            " and " if 0 < number == len(cited) - 1 else ", " if number else "",
            name,
            reference,
        ]
    caveats = [note[2:] for note in notes.footnotes(rows) if note.startswith(notes.CAVEAT)]
    aliases = (f"{r.name} is {r.spell(r.first.name, r.implied)}." for r in rows if r.implied)
    sentences = dict.fromkeys((*aliases, *notes.variants(rows), *caveats))
    return [*parts, ". ", *(f"{text} " for text in sentences)]


def _data(tables: Sequence[Table]) -> Iterator[str | Reference | None]:
    """Yield a sentence for each setting, and one for its harder forms."""
    cited = set[Reference | None]()
    for same in group_by(tables, lambda table: (table.title_without(_EVERY_HARDER), _model(table))):
        table = same[0]
        source, reference = references.of_data(table.first)
        yield f"In the setting {table.title_without(_EVERY_HARDER)}, {source or 'the data'}"
        yield None if reference in cited else reference
        cited.add(reference)
        count = table.first.conditions["num_clients"]
        yield f" is split among {phrase('num_clients', count) if count else 'the clients'}"
        yield f" (partition {wording.partition(table.partition)})" if table.partition else ""
        yield f", and the model is {_model(table)}. "
        if noise := table.first.config.get("data_noise"):
            has_target = table.first.conditions["target"] is not None
            whose, bound = ("the target's", "") if has_target else ("the", "up to ")
            yield f"Gaussian noise with a standard deviation of {bound}{show(noise)} is added to "
            yield f"{whose} images. "
        also = "also " if any(not own.harder for own in same) else ""
        for alike in group_by((own for own in same if own.harder), lambda own: (*own.harder,)):
            names = [name for kind in alike[0].harder for name in HARDER[kind]]
            values = {n: _distinct(own.first.conditions[n] for own in alike) for n in names}
            words = [phrase(name, *own) for name, own in values.items() if own]
            if "privacy" in alike[0].harder:
                runs = [run for own in alike for row in own.rows for run in row.runs]
                clipping = phrase("dp_clip", *_values(runs, "dp_clip"))
                words = ["client-level differential privacy (DP-FedAvg)", clipping, *words]
            yield f"It is {also}run with {'; '.join(words)}. "
            also = "also "


def _model(table: Table) -> str:
    conditions = table.first.conditions
    frozen = all(row.options.get("freeze") for row in table.rows)
    kinds = ["pretrained"] * bool(conditions["pretrained_sha256"]) + ["frozen backbone"] * frozen
    return show(conditions["model"]) + (f" ({', '.join(kinds)})" if kinds else "")


def _training(tables: Sequence[Table]) -> Iterator[str]:
    """Yield what all settings share, and then what each has of its own."""
    groups = group_by(tables, lambda table: table.title_without(_EVERY_HARDER))
    facts = {own[0].title_without(_EVERY_HARDER): _training_facts(own) for own in groups}
    if not (facts := {title: own for title, own in facts.items() if own}):
        return
    shared = [fact for fact in next(iter(facts.values())) if all(fact in f for f in facts.values())]
    if shared:
        yield f"Training uses {series(shared)}. "
    rest = {title: tuple(f for f in own if f not in shared) for title, own in facts.items()}
    for same in group_by((title for title in rest if rest[title]), rest.get):
        yield f"In {series(same)}, training uses {series(rest[same[0]])}. "
    if any(" or " in fact for own in facts.values() for fact in own):
        yield "Where several values are given, the runs differ in them. "
    rows = (row for table in tables for row in table.rows if row.runs)
    apart = (row.name for row in rows if row.reads("rounds") and not row.reads("optimizer"))
    for name in dict.fromkeys(apart):
        yield f"{name} has an optimizer and a learning rate of its own. "


def _training_facts(tables: list[Table]) -> list[str]:
    runs = [run.backbone or run for table in tables for row in table.rows for run in row.runs]
    trained = [run for run in runs if "rounds" not in run.unused]
    found = {name: _values(trained, name) for name in _TRAINING}
    facts = [phrase(name, *values) for name, values in found.items() if any(values)]
    for name in _OPTIONAL:
        values = _values(trained, name)
        if given := [value for value in values if value not in (0, "none")]:
            facts.append(phrase(name, *given) + (" in some runs" if given != values else ""))
    if {*(rules := _values(trained, "aggregator"))} - {"mean"}:
        facts.append(f"aggregation by {phrase('aggregator', *rules)}")
    return facts


def _values(runs: list[StoredRun], name: str) -> list[Any]:
    """Return the distinct values of an option, in the runs on which it has an effect."""
    return _distinct(
        run.config[name] or 0 for run in runs if name in run.config.keys() - run.unused
    )


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Return each value other than None once, in ascending order."""
    found = [same[0] for same in group_by(values, show) if same[0] is not None]
    return sorted(found, key=lambda v: (v, "") if isinstance(v, int | float) else (0, show(v)))


def _scoring(tables: Sequence[Table], rows: list[Row]) -> _Parts:
    seeds = notes.over_seeds(rows, recorded=False)
    parts: _Parts = []
    titles = {key: table.heading(key) for table in tables for key in table.keys}
    if meanings := [
        f"{title} is {_MEANINGS[key]}" for key, title in titles.items() if key in METRICS
    ]:
        parts += ["We use the benchmark's metrics", references.of_software("metrics"), ": "]
        parts.append(f"{'; '.join(meanings)}. ")
    if seeds == "1 seed":
        parts.append("Each result is that of one seed. ")
    else:
        parts.append(f"Each result is the mean ± the sample standard deviation over {seeds}. ")
    parts += [f"{text} " for text in notes.warnings(tables)]
    ours = [run for row in rows for run in row.runs if not run.is_reference]
    if ours:
        versions = sorted({printable(str(run.config.get("fedbench_version", ""))) for run in ours})
        which = "The" if len(ours) == sum(len(row.runs) for row in rows) else "Some of the"
        parts += [f"{which} runs were made with fedbench {series(versions)}".rstrip()]
        parts += [references.of_software("fedbench"), ", which is built on Flower"]
        parts += [references.of_software("flower"), "."]
    return parts
