"""Carry out planned runs: skip, resume or start each one, and fit heads after their backbone."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple

from fedbench.core.errors import InputError, within
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.lineage import original
from fedbench.experiment.options import RunOptions
from fedbench.experiment.registry import is_shipped
from fedbench.runtime.console import Console
from fedbench.runtime.jobs import JobPool, Task
from fedbench.runtime.processes.resources import Allocation
from fedbench.runtime.ray.job_pool import job_pool
from fedbench.runtime.rehearsal.verdict import rehearse
from fedbench.runtime.tracking import require_tracker
from fedbench.storage.damage import damage
from fedbench.study.folders import load, load_without_backbone, settle, state
from fedbench.study.plan import PlannedRun, backbones_of


class Outcome(NamedTuple):
    """How a run ended: "kept" if it was finished already. `cause` explains a failure."""

    run: PlannedRun
    kind: Literal["kept", "finished", "failed", "blocked"]
    cause: str = ""


def preflight(runs: Sequence[PlannedRun], machine: RunOptions, console: Console) -> None:
    """Prepare the data, and refuse now what would otherwise fail hours later."""
    if not machine.ray_address:
        Allocation.of(machine)
    elif machine.runtime != "ray":
        raise InputError(f"--ray_address is for --runtime ray, not {machine.runtime}")
    for run in runs:
        if not damage(run.folder):
            run.folder.check({}, {}, resume=True)
        require_tracker(run.job.run.track)
    for data in dict.fromkeys(run.data for run in runs):
        data.provide(machine.output_root, console)
    reviewed, backbones = set(), backbones_of(runs)
    for run in runs:
        with within(run.name):
            kind = run.data.name, run.folder.path.name  # Checking one seed is enough.
            if kind in reviewed:
                continue
            if run.backbone:
                reviewed.add(kind)
                if not (is_shipped(original(run.job.method)) or run.folder.finished):
                    _review(load_without_backbone(run), console, warns=False)
                continue
            experiment = load(run)
            if state(run, backbones) == "finished":
                if note := experiment.former_note:
                    console.warn(note)
            else:
                reviewed.add(kind)
                _review(experiment, console)


def _review(experiment: Experiment, console: Console, *, warns: bool = True) -> None:
    for warning in experiment.review(experiment.model()):
        if warns:
            console.warn(warning)
    rehearse(experiment, console.warn)


class Runner:
    """Executes runs, which may be added at any time. Workers start only when they are needed."""

    def __init__(self, machine: RunOptions, console: Console) -> None:
        self._machine, self._console = machine, console
        self._stack = ExitStack()
        self._pool: JobPool | None = None
        self._ready: deque[PlannedRun] = deque()
        self._running: dict[Task, PlannedRun] = {}
        self._heads: dict[PlannedRun, list[PlannedRun]] = defaultdict(list)
        self._backbones: set[PlannedRun] = set()
        self._ended: deque[Outcome] = deque()
        #: Whether each added run has succeeded, or None while it has not ended.
        self._succeeded: dict[PlannedRun, bool | None] = {}

    def add(self, runs: Sequence[PlannedRun]) -> None:
        """Queue runs and their backbones, and set aside any other run found in their folders."""
        self._backbones |= backbones_of(runs)
        for run in (each for head in runs for each in (head.backbone, head) if each):
            if run not in self._succeeded:
                self._succeeded[run] = None
                self._schedule(run)

    def outcomes(self) -> Iterator[Outcome]:
        """Yield each run as it ends, until none is left."""
        while self._ended or self._ready or self._running:
            if self._ended:
                yield self._ended.popleft()
                continue
            pool = self._pool = self._pool or self._open()
            while self._ready:
                run = self._ready.popleft()
                self._running[task := Task(run.name, run.pairs, run.folder, run.log)] = run
                pool.submit(task, first=run.backbone is not None)
            task, cause = pool.next_outcome()
            self._review(self._running.pop(task), cause)

    def close(self) -> None:
        """Stop the workers. What they were running can be resumed."""
        self._stack.close()

    def _open(self) -> JobPool:
        data = {run.data.opened[1].path for run in self._succeeded}
        return self._stack.enter_context(job_pool(self._machine, data, self._console.say))

    def _schedule(self, run: PlannedRun) -> None:
        backbone = run.backbone
        try:
            settle(run, self._console.say, is_backbone=run in self._backbones)
        except (InputError, OSError) as error:
            self._end(Outcome(run, "failed", str(error)))
            return
        if backbone and self._succeeded[backbone] is None:
            self._heads[backbone].append(run)
        elif backbone and not self._succeeded[backbone]:
            self._end(Outcome(run, "blocked", f"its backbone {backbone.name} failed"))
        elif run.folder.finished:
            self._end(Outcome(run, "kept"))
        else:
            self._ready.append(run)

    def _review(self, run: PlannedRun, cause: str | None) -> None:
        """Pass on the run's warnings, and make sure that it is the run that was planned."""
        try:
            for line in run.log.read_text("utf-8", "replace").splitlines():
                if line.startswith("warning: "):
                    self._console.warn(line.removeprefix("warning: "))
            if cause is None and state(run) != "finished":
                cause = (
                    "its data, its preset or your code changed on the way, or differ on its node"
                )
        except (InputError, OSError) as error:
            cause = cause or str(error)
        self._end(Outcome(run, "finished") if cause is None else Outcome(run, "failed", cause))

    def _end(self, outcome: Outcome) -> None:
        self._succeeded[outcome.run] = not outcome.cause
        self._ended.append(outcome)
        for head in self._heads.pop(outcome.run, []):
            self._schedule(head)
