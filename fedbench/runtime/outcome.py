"""Read a finished run's results from its folder, and show them."""

import math
from dataclasses import dataclass
from pathlib import Path

from fedbench.core.errors import InputError
from fedbench.evaluation.metrics import NEW_METRICS, TAIL_METRICS
from fedbench.experiment.checks import SEEDED_NOISE
from fedbench.experiment.experiment import Experiment
from fedbench.runtime.console import Console, percent
from fedbench.storage.damage import damage
from fedbench.storage.run_folder import read_json


@dataclass(frozen=True)
class RunResult:
    """A finished run: its folder, and its metrics.json (fractions; None where undefined).

    `caveat` is what must be said wherever these figures stand beside the method's name.
    """

    path: Path
    metrics: dict[str, float | None]
    caveat: str = ""


def report(experiment: Experiment, console: Console) -> RunResult:
    """Print a finished run's metrics and warnings, and return its result."""
    folder, job = experiment.folder, experiment.job
    if cause := damage(folder):
        raise InputError(f"in {folder.path}, {cause}. Delete the folder to make the run again.")
    result = RunResult(folder.path, read_json(folder.metrics), experiment.caveat)
    target, chosen = experiment.federation.manifest.target, result.metrics.get("selected_round")
    unscored, everyone = job.strategy.attackers + job.strategy.new_clients, job.run.num_clients or 0
    who = f"{everyone - unscored} of {everyone} clients" if unscored else f"All {everyone} clients"
    who = who if target is None else f"The target, client {target}"
    when = "the last exchange"
    if chosen is not None:
        when = f"{chosen:g} rounds (chosen on validation samples)"
    console.say(f"\n{who}, scored after {when} with {job.predictor}:")
    console.table(result.metrics)
    _report_harder_settings(experiment, result.metrics, console)
    if experiment.caveat:
        console.say(f"{experiment.algorithm} here is {experiment.caveat}.")
    if missed := result.metrics.get("missed_replies"):
        console.warn(f"the run went without {missed:g} replies: see {folder.absences}")
    console.say(f"Results are in {folder.path}")
    return result


def _report_harder_settings(
    experiment: Experiment, metrics: dict[str, float | None], console: Console
) -> None:
    options = experiment.job.strategy
    if thirds := [f"{n} {percent(metrics[k], 1)}" for k, n in TAIL_METRICS.items() if k in metrics]:
        console.say(f"Global, on each third of the classes: {', '.join(thirds)}")
    if options.new_clients:
        console.say(f"The {options.new_clients} new clients:")
        console.table({key.removeprefix("new_"): metrics[key] for key in NEW_METRICS})
    if (spent := metrics.get("dp_epsilon")) is not None:
        shown = math.ceil(1000 * spent) / 1000  # A bound must not be rounded down.
        seeded = f" But {SEEDED_NOISE}" if experiment.is_simulated else ""
        console.say(
            f"The shared model has ε = {shown:g} at δ = {options.dp_delta:g}, from a noise "
            f"multiplier of {metrics['dp_noise_multiplier']:.4g}.{seeded}"
        )
        if spent > (options.dp_epsilon or math.inf):
            console.warn("ε exceeds --dp_epsilon, because rounds were redone after a crash")
    if rejected := metrics.get("rejected_replies"):
        console.warn(
            f"{rejected:g} replies were left out because they were not finite, or malformed"
        )
