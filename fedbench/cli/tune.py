"""`fedbench tune [STUDY]`."""

import shlex
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import field_validator

from fedbench import presets
from fedbench.config import AbsolutePath, Options, option
from fedbench.errors import InputError, listing
from fedbench.files import expand, write_bytes
from fedbench.metrics import METRICS, TARGET_METRICS
from fedbench.registry import builtin_methods
from fedbench.runtime.console import Console, percent
from fedbench.study.flags import read_command
from fedbench.study.plan import plan
from fedbench.study.search import Search, import_optuna, tunable
from fedbench.study.tuning import HOLDOUT, tune

_METRICS = METRICS | TARGET_METRICS
_FIRST_WORDS = "# Written by `fedbench tune`"


class TuneOptions(Options):
    """The flags that `tune` adds."""

    trials: int = option(20, "trials for each method, the first at its defaults", ge=1)
    metric: str = option("Local", f"what to maximise: {listing(_METRICS.values())}")
    out: AbsolutePath | None = option(None, "the preset; by default <output_root>/tuned.toml")

    @field_validator("metric")
    @classmethod
    def _by_its_key(cls, text: str) -> str:
        keys = {name.lower(): key for key, title in _METRICS.items() for name in (key, title)}
        if text.lower() not in keys:
            raise ValueError(f"must be one of {listing(_METRICS.values())}")
        return keys[text.lower()]


def main(argv: list[str]) -> None:
    """Search, and write the preset."""
    description = (
        "Search each method's declared ranges on samples held out of the clients' training data "
        f"(--holdout, by default {HOLDOUT}), and write a preset. The same command continues it. "
        "Without a STUDY, give --dataset and --methods."
    )
    study, options = read_command("tune", description, argv, TuneOptions)
    import_optuna()
    machine = study.machine()
    console, out = Console(quiet=machine.quiet), options.out or machine.output_root / "tuned.toml"
    bases = {run.job.run.preset for run in plan(study, lambda _: None)}
    if len(bases) > 1:
        raise InputError("these runs have different presets, and the new one can extend only one")
    _check_destination(out, base := bases.pop())
    searches = tune(study, options.metric, options.trials, console)
    write_bytes(out, _preset(searches, base, options).encode())
    console.say(f"\n{_METRICS[options.metric]} on the held-out samples, in %:")
    console.say("\n".join(_summary(searches, options.trials)))
    console.say(f"To use these values, give `run` or `sweep` --preset {shlex.quote(str(out))}")


def _check_destination(out: Path, base: str | None) -> None:
    if not presets.is_file(out.name):
        raise InputError(f"--out {out}: a preset's name ends in .toml")
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(_FIRST_WORDS.encode())):
        raise InputError(f"--out {out} exists, and `tune` did not write it")
    if base and out.resolve() in dict(presets.preset_chain(base)):
        raise InputError(f"{out} is the preset that this search starts from: give another --out")


def _summary(searches: list[Search], budget: int) -> list[str]:
    rows = [("Method", "Defaults", "Chosen")]
    for search in searches:
        scores = (trial.score for trial in (search.trials[0], search.best(budget)))
        first, best = ("diverged" if score is None else percent(score, 2) for score in scores)
        rows.append((search.name, first, best))
    width = max(len(name) for name, *_ in rows)
    return [f"{name:<{width}}{first:>10}{best:>10}" for name, first, best in rows]


def _preset(searches: list[Search], base: str | None, options: TuneOptions) -> str:
    """Hold each method's choice, with the tunable options that were given instead of searched."""
    methods: dict[str, Any] = {}
    for search in searches:
        run = search.runs[0]
        method, values = run.job.method, run.job.values() | search.best(options.trials).values
        own = {name: values[name] for name in tunable(run) if values[name] is not None}
        if run.backbone:
            own["backbone"] = run.backbone.job.run.algorithm
        module = "" if method in builtin_methods().values() else f"{method.__module__}:"
        methods[f"{module}{method.__name__}"] = own
    if base and presets.is_file(base):
        base = str(expand(base).absolute())
    content = {"format_version": presets.FORMAT_VERSION, **({"extends": base} if base else {})}
    runs = searches[0].runs
    notes = [
        f"{_FIRST_WORDS}: the best of {options.trials} trials for each method, by "
        f"{_METRICS[options.metric]} on a held-out",
        f"share {runs[0].job.run.holdout} of the training samples of {runs[0].data.name!r}, with "
        f"seed {listing((run.job.strategy.seed for run in runs), 100)}. The scores there, in %:",
        *_summary(searches, options.trials),
    ]
    return "\n# ".join(notes) + "\n\n" + tomli_w.dumps(content | {"methods": methods})
