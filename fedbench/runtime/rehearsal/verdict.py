"""Rehearse a user's method, and decide whether a failure is a mistake that refuses the run.

A sound method can fail merely because the rehearsal is small. So a failure is tried again on the
run's own clients and samples. Where that would take long, only an error that no data could explain
refuses the run. The run itself reports any other, if it meets it.
"""

import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fedbench.core.errors import InputError, RoundError, RunError, has_diverged
from fedbench.core.messages import Array, MistakeError, Scalar
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.job import Tell
from fedbench.experiment.lineage import has_own_code, original, own_classes
from fedbench.experiment.mistakes import definition, in_one_line, own_line
from fedbench.experiment.registry import is_shipped
from fedbench.models.architectures import is_factory
from fedbench.protocol.exchange import Exchange
from fedbench.runtime.console import Console
from fedbench.runtime.rehearsal.attributes import PlacedError
from fedbench.runtime.rehearsal.miniature import cut_down
from fedbench.runtime.rehearsal.traces import leaving_no_trace
from fedbench.runtime.rehearsal.watching import DECLARE_INPUTS, Findings, Watched
from fedbench.runtime.worker import Answer, Kind
from fedbench.training.determinism import repeatable

#: Trying a failure again may take this many samples, and this many samples × weights.
_MOST_SAMPLES, _MOST_WORK = 5000, 2e10
#: About how often a hub's model uses a weight for one sample: once for each token or patch.
_HUB_USES = 100
#: The options that make another run of a study, and not another method.
_REPEATING = {"seed", "goal", "output_root", "dataset", "backbone", "backbone_ckpt", "resume"}
_REPEATING |= {"quiet", "runtime", "workers", "device_id", "device"}
#: The findings of the rehearsals that this process has passed.
_passed: dict[tuple[Any, ...], Findings] = {}


class _Failure(NamedTuple):
    """An error, the line that describes it, and the round of Flower's in which it arose."""

    error: Exception
    line: str
    server_round: int
    #: Whether rounds had been left out before it.
    after_a_gap: bool


def rehearse(experiment: Experiment, warn: Tell | None = None) -> None:
    """Raise an `InputError` for a mistake in a user's method, and warn of what looks like one."""
    job = experiment.job
    # Only training shows whether a user's model has a buffer that rules differential privacy out.
    has_own_part = job.strategy.is_private and is_factory(job.run.model)
    if not experiment.is_simulated or (is_shipped(original(job.method)) and not has_own_part):
        return
    # A study's runs differ in numbers such as the learning rate, which matter here only if 0.
    options = {k: bool(v) if type(v) is float else v for k, v in job.values().items()}
    options = {name: value for name, value in options.items() if name not in _REPEATING}
    key = job.method, experiment.setting, repr(options), *experiment.code.values()
    if key not in _passed:
        _passed[key] = findings_of(experiment)
    warnings, against_resuming = _passed[key]
    if against_resuming and experiment.folder.resume_point.exists():
        raise InputError(f"{against_resuming[0]} Delete {experiment.folder.path} to start anew.")
    for warning in warnings:
        (warn or Console(quiet=job.run.quiet).warn)(warning)


def findings_of(experiment: Experiment) -> Findings:
    """Rehearse any method, and return what looks wrong. Raise an `InputError` for a mistake."""
    job = experiment.job
    with tempfile.TemporaryDirectory(prefix="fedbench") as folder, repeatable(job.run.threads):
        # A frozen backbone's features go there, since the run may compute them on another device.
        experiment = replace(experiment, job=job.with_values({"data_root": Path(folder)}))
        with leaving_no_trace(job.method):
            small = _Rehearsal(cut_down(experiment))
            failure = small.perform(_chosen_rounds(small.method.exchanges))
        if failure and (line := _confirmed(experiment, failure, small)):
            raise InputError(line) from failure.error
    found = small.findings()
    return Findings(found.against_resuming, found.against_resuming) if failure else found


def _chosen_rounds(plan: Sequence[Exchange]) -> list[int]:
    """Choose the first two training rounds, the last one, and each in which a phase begins."""
    steps = [*dict.fromkeys(exchange.step for exchange in plan)]
    begins = {exchange.phase: exchange.step for exchange in reversed(plan)}
    chosen = {*steps[:2], steps[-1], *begins.values()}
    return [number for number, exchange in enumerate(plan, 1) if exchange.step in chosen]


def _confirmed(experiment: Experiment, failure: _Failure, small: "_Rehearsal") -> str | None:
    """Return the line that refuses the run, or None if the run might not meet such an error."""
    if not _is_programming_error(failure.error):
        return None
    manifest, blueprint = experiment.federation.manifest, experiment.blueprint
    weights = sum(map(torch.numel, small.model.parameters())) + blueprint.frozen_weights
    uses = _HUB_USES if blueprint.hub else 1
    allowance = min(_MOST_SAMPLES, _MOST_WORK / max(weights * uses, 1))
    samples = np.sum(manifest.train_counts) * experiment.job.client.local_epochs
    # A message cannot be cut short, so a single one must not take far more than the allowance.
    tested = sum(manifest.global_counts or ()) if small.evaluating or blueprint.hub else 0
    can_begin = samples / manifest.num_clients + tested <= 5 * allowance
    is_certain = _needs_no_data(failure)
    is_short = samples * failure.server_round <= allowance
    if can_begin and (is_short or not (is_certain or failure.after_a_gap)):
        try:
            with leaving_no_trace(experiment.job.method):
                real = _Rehearsal(experiment, allowance)
                again = real.perform(range(1, failure.server_round + 1), evaluates=small.evaluating)
            return again.line if again and _is_programming_error(again.error) else None
        except _ExhaustedError:
            pass
    return failure.line if is_certain else None


def _is_programming_error(error: Exception) -> bool:
    """Whether an error lies neither in the numbers, nor in the machine or the use of its CPU."""
    text = in_one_line(error)
    if isinstance(error, OSError | MemoryError) or has_diverged(text):
        return False
    return isinstance(error, MistakeError) or not re.search("cuda|device", text, re.IGNORECASE)


def _needs_no_data(failure: _Failure) -> bool:
    """Whether more clients, samples or rounds would not prevent an error of this kind."""
    error, text = failure.error, str(failure.error)
    if isinstance(error, KeyError):  # A key with a digit may name a class or a client.
        is_name = isinstance(error, MistakeError) or re.fullmatch(r"'\D+'", text)
        return bool(is_name) and (not failure.after_a_gap or "Did you mean" in text)
    if isinstance(error, UnboundLocalError) or "NoneType" in text:  # As after an empty loop.
        return False
    kinds = (
        MistakeError | NameError | AttributeError | TypeError | ImportError | NotImplementedError
    )
    return isinstance(error, kinds) or "read-only" in text


class _ExhaustedError(BaseException):
    """A rehearsal has used up its samples."""


class _Rehearsal(Watched):
    """Performs some of a run's rounds, until the clients have used `allowance` samples."""

    def __init__(self, experiment: Experiment, allowance: float = math.inf) -> None:
        super().__init__(experiment)
        self._allowance, self.evaluating = allowance, False
        strategy = self.strategy
        if any(map(strategy.due, range(1, strategy.num_rounds))):  # Then try one at once.
            strategy.options = strategy.options.model_copy(update={"eval_gap": 1})

    def perform(self, rounds: Sequence[int], *, evaluates: bool = True) -> _Failure | None:
        """Carry out these of Flower's rounds, the first evaluation, and the last."""
        for done, number in enumerate(rounds, 1):
            try:
                self.evaluating = False
                self.train(number)
                wanted = number == rounds[-1] or not self.strategy.evaluations
                if evaluates and wanted and self.strategy.due(number):
                    self.evaluating = True
                    self.at_work = (type(self.method), ("readings", "download"))
                    self.evaluate(number)
            except Exception as error:  # A user's code can raise anything.
                return _Failure(error, self._describe(error), number, number > done)
        return None

    def answer(
        self, kind: Kind, client_id: int, arrays: list[Array], config: dict[str, Scalar]
    ) -> Answer:
        """Let a client answer, unless the allowance is used up."""
        if self._allowance <= 0:
            raise _ExhaustedError
        answer = super().answer(kind, client_id, arrays, config)
        passes = self.experiment.job.client.local_epochs if kind == "fit" else 1
        self._allowance -= answer.num_samples * passes
        return answer

    def _describe(self, error: Exception) -> str:
        """Say in one line what went wrong, and in which of the user's classes."""
        method, text = self.experiment.job.method, in_one_line(error)
        half, names = self.at_work
        if isinstance(error, PlacedError):
            return text
        if isinstance(error, RoundError):  # The server has found fault with a reply.
            text = str(error.args[2])
            if error.args[1] != "the server":
                half, names = method.client, ("on_train", "local_update")
        place = own_line(method, error)
        if place is None and not has_own_code(half):
            ours, half = half, method.client if half is method else method
            names = ("download", "after_train", "initial_state", "on_train", "local_update")
            text = f"{ours.__name__} cannot use what this class sends: {text}"
        if "read-only" in text:
            text += ". The arrays of a message are shared: make new ones, as in `a = a + b`."
        on_features = self.experiment.blueprint.stores_features and half is method.client
        if on_features and not isinstance(error, RunError) and re.search("dim|shape|size", text):
            text += f". {DECLARE_INPUTS}"
        return f"{place or definition(half if own_classes(half) else method, *names)}: {text}"
