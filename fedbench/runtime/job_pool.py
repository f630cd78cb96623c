"""Run many jobs: each whole on a persistent Ray worker, or over several once some are spare."""

import gc
import os
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch

from fedbench.config import RunOptions
from fedbench.errors import InputError, RunError
from fedbench.files import write_bytes
from fedbench.job import Pairs
from fedbench.runtime import host_memory
from fedbench.runtime.console import Silent
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.launch import launch
from fedbench.runtime.ray_cluster import joined_ray, private_ray
from fedbench.runtime.resources import Allocation
from fedbench.runtime.supervisor import SPOILED
from fedbench.runtime.worker import cause_of
from fedbench.storage.run_folder import RunFolder

RETRIES = 2
#: Seconds after which a job counts as long enough to be worth starting more workers for.
LONG_JOB = 60.0
#: Seconds of its work that moving it may throw away.
_MOST_LOST = 30.0
_POLL = 0.2  # seconds
_FILE_PATIENCE = 60.0  # seconds until a network file system shows what another machine wrote
_STORE_BYTES = 4 * 2**30
Say = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Task:
    """A run to start or resume. `pairs` have long names, and its output goes to `log`."""

    name: str
    pairs: Pairs
    folder: RunFolder
    log: Path


class JobPool:
    """Runs jobs one after another from this process, each on the runtime that it asks for."""

    def __init__(self, say: Say) -> None:
        self._say, self._waiting = say, deque[Task]()

    def submit(self, task: Task, *, first: bool = False) -> None:
        """Queue a job."""
        self._waiting.insert(0 if first else len(self._waiting), task)

    def next_outcome(self) -> tuple[Task, str | None]:
        """Wait for a job to end. Return it, and the cause if it failed."""
        task = self._waiting.popleft()
        self._say(f"starting {task.name}")
        return task, _execute(task, {})


@contextmanager
def job_pool(options: RunOptions, data: Collection[Path], say: Say) -> Iterator[JobPool]:
    """Make the pool for this runtime. Other machines get whole jobs only if they see `data`."""
    if options.ray_address:
        with joined_ray(options.ray_address):
            from fedbench.runtime.cluster_transport import cluster_allocation

            allocation = cluster_allocation(options)
            if _all_nodes_see(options.output_root, [Path.cwd(), *data]):
                with closing(RayPool(options, allocation, say)) as pool:
                    yield pool
                return
        say("Not every node sees these files: jobs take turns, with their clients on the cluster.")
    if options.ray_address or options.runtime != "ray":
        yield JobPool(say)
        return
    allocation = Allocation.of(options)
    cpus = allocation.workers(options, num_clients=2**31) * options.threads
    with (
        private_ray(cpus, allocation.gpus, _STORE_BYTES),
        closing(RayPool(options, allocation, say)) as pool,
    ):
        yield pool


def _execute(task: Task, changes: dict[str, Any], gpu_share: float = 1.0) -> str | None:
    """Run a job here. An option that `changes` sets to None is taken back."""
    pairs = [pair for pair in task.pairs if pair[0] not in changes]
    try:
        task.log.parent.mkdir(parents=True, exist_ok=True)
        mode = "a" if task.folder.config.exists() else "w"
        with (
            task.log.open(mode, encoding="utf-8") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            launch([*pairs, *changes.items(), ("resume", True), ("quiet", False)], gpu_share)
    except Exception as error:
        return cause_of(error)
    return None


class _Worker:
    def __init__(self, folder: Path) -> None:
        os.chdir(folder)  # Relative paths, and modules of the user's, are as for the command.

    def ready(self) -> None:
        pass

    def run(self, task: Task, changes: dict[str, Any], gpu_share: float) -> str | None:
        cause = _execute(task, changes, gpu_share)
        gc.collect()
        if cause is None:  # After an error of CUDA's, this would raise another.
            torch.cuda.empty_cache()
        return cause


@dataclass
class _Running:
    task: Task
    actor: Any
    #: How many workers' room it takes.
    width: int
    started: float
    #: When its resume point was last seen to change, and that file's own time.
    saved: float
    stamp: int = 0

    def can_move(self) -> bool:
        """Whether it is long, and has little work that a resume would have to repeat."""
        now = time.monotonic()
        with suppress(OSError):
            if (stamp := self.task.folder.resume_point.stat().st_mtime_ns) != self.stamp:
                self.saved, self.stamp = now, stamp
        return now - self.started >= LONG_JOB and now - self.saved <= _MOST_LOST


class RayPool(JobPool):
    """A whole job on each worker has no messages to pass and no client to wait for.

    When workers are left over, a long job is stopped and resumed with its clients spread over them.
    Unless `--workers` is given, a job also waits until the host's memory has room for it.
    """

    def __init__(self, options: RunOptions, allocation: Allocation, say: Say) -> None:
        import ray

        super().__init__(say)
        self._ray: Any = ray
        self._options, self._allocation = options, allocation
        room = int(self._ray.cluster_resources().get("CPU", 0)) // options.threads
        if not room:
            raise InputError(f"Ray has too few CPUs for --threads {options.threads}")
        self._size = allocation.workers(options, num_clients=room)
        self._actor = self._ray.remote(_Worker)
        self._idle: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, _Running] = {}
        #: By the job that a worker had; None counts those in a row that died while starting.
        self._deaths: Counter[Task | None] = Counter()
        #: The jobs whose replayed steps have broken a worker's GPU.
        self._spoiling: set[Task] = set()
        #: The bytes of the host's memory that jobs may take together, and those that each needs.
        known = allocation.memory is not None and not options.workers
        self._memory = (allocation.memory or 0) - host_memory.RAY_BYTES if known else None
        self._needs: dict[Task, int] = {}
        self._has_explained = False

    def next_outcome(self) -> tuple[Task, str | None]:
        """Keep the workers busy until a job ends. A job whose worker dies is resumed on another."""
        deadline = time.monotonic() + self._options.node_timeout
        while True:
            self._assign()
            self._spread()
            if self._running:
                deadline = time.monotonic() + self._options.node_timeout
            elif time.monotonic() > deadline:
                raise RunError(
                    f"Ray has had no room for a worker for {self._options.node_timeout:g} s"
                )
            for answer in self._ray.wait([*self._running, *self._starting], timeout=_POLL)[0]:
                if answer in self._starting:
                    self._welcome(answer)
                elif outcome := self._collect(answer):
                    return outcome

    def close(self) -> None:
        """End the workers, and note in their jobs' folders why."""
        self._dismiss_spare()
        for job in self._running.values():
            self._ray.kill(job.actor)
            if job.task.folder.config.exists():
                job.task.folder.mark("interrupted", "the sweep was stopped")

    @property
    def _free(self) -> int:
        return self._size - sum(job.width for job in self._running.values())

    def _assign(self) -> None:
        """Give jobs only to workers that have started: a busy cluster may never start the rest."""
        while self._idle and self._startable():
            self._say(f"starting {(task := self._waiting.popleft()).name}")
            self._start(task, self._idle.pop(), width=1)
        if self._waiting and self._idle:  # The next job waits for memory, some of which they hold.
            self._dismiss_spare()
        share = self._allocation.gpu_share(self._size)
        for _ in range(self._startable() - len(self._starting)):
            kind = self._actor.options(num_cpus=self._options.threads, num_gpus=share)
            actor = kind.remote(Path.cwd())
            self._starting[actor.ready.remote()] = actor

    def _startable(self) -> int:
        """Count the waiting jobs, from the first on, for which there are cores and memory now."""
        most = min(len(self._waiting), self._free)
        if self._memory is None or self._size == 1:
            return most
        # Looking further than `most` measures the next jobs while the workers are busy.
        needs = [self._need(task) for task in islice(self._waiting, self._size)]
        room = self._memory - self._taken()
        fit = sum(total <= room for total in accumulate(needs[:most]))
        fit = max(fit, min(most, 0 if self._running else 1))  # Alone, any job may try.
        if fit < most and not self._has_explained:
            self._has_explained = True
            self._say(
                host_memory.too_little_memory(len(self._running) + fit, self._size, needs[fit])
            )
        return fit

    def _need(self, task: Task) -> int:
        """Estimate the host memory of a job on one worker."""
        if task not in self._needs:
            self._needs[task] = host_memory.process_bytes(self._allocation.device)
            with suppress(Exception):  # The job's own run then fails too, and gives the cause.
                experiment = Experiment.load(task.pairs, Silent())
                self._needs[task] = sum(host_memory.footprint(experiment, self._allocation.device))
        return self._needs[task]

    def _taken(self) -> int:
        """Estimate the running jobs' memory. One that is spread has a process for its server."""
        jobs = self._running.values()
        return sum((job.width + (job.width > 1)) * self._need(job.task) for job in jobs)

    def _widest(self, job: _Running) -> int:
        """Return the most workers that a running job can be spread over."""
        width = min(self._size // len(self._running), self._free + job.width)
        if self._memory is None or width == job.width:
            return width
        more = (self._memory - self._taken()) // self._need(job.task)
        return min(width, job.width + more - (job.width == 1))

    def _spread(self) -> None:
        # On GPUs a run takes its shares of all of them, so it has to be alone.
        may = not self._waiting and (len(self._running) == 1 or not self._allocation.gpus)
        for answer, job in list(self._running.items()):
            if job.can_move() and may and (width := self._widest(job)) >= 2 * job.width:
                self._say(f"spreading {job.task.name} over {width} workers")
                self._ray.kill(self._running.pop(answer).actor)
                self._dismiss_spare()
                self._start(job.task, self._actor.options(num_cpus=0).remote(Path.cwd()), width)

    def _start(self, task: Task, actor: Any, width: int) -> None:
        changes: dict[str, Any] = {"device": self._allocation.device, "device_id": None}
        if width == 1:
            changes |= {"runtime": "inline", "ray_address": None, "workers": None}
        else:
            changes |= {"runtime": "ray", "workers": width}
        # An error of CUDA's can also end a process outright, so a last attempt is without replay.
        if task in self._spoiling or self._deaths[task] == RETRIES:
            changes |= {"replay": False, "lanes": 1}
        now, share = time.monotonic(), self._allocation.gpu_share(self._size)
        answer = actor.run.remote(task, changes, share)
        self._running[answer] = _Running(task, actor, width, now, now)

    def _welcome(self, answer: Any) -> None:
        actor = self._starting.pop(answer)
        try:
            self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            self._deaths[None] += 1
            if self._deaths[None] > RETRIES * self._size:
                raise RunError(f"a Ray worker could not start: {error}") from error
        else:
            self._deaths[None] = 0
            self._idle.append(actor)

    def _collect(self, answer: Any) -> tuple[Task, str | None] | None:
        job = self._running.pop(answer)
        try:
            cause: str | None = self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            self._ray.kill(job.actor)
            return self._after_a_death(job.task, str(error).strip().splitlines()[0])
        if cause is not None and SPOILED in cause:
            self._say(f"replay broke the worker of {job.task.name}; it goes on without replay")
            self._ray.kill(job.actor)
            self._spoiling.add(job.task)
            self.submit(job.task, first=True)
            return None
        # After a failure, such as one of CUDA's, the process may be of no more use.
        if job.width == 1 and (cause is None or not self._allocation.gpus):
            self._idle.append(job.actor)
        else:
            self._ray.kill(job.actor)
        if cause is None and self._options.ray_address:
            _soon(lambda: job.task.folder.finished)
        return job.task, cause

    def _after_a_death(self, task: Task, reason: str) -> tuple[Task, str] | None:
        self._deaths[task] += 1
        if (deaths := self._deaths[task]) <= RETRIES:
            self._say(f"the worker of {task.name} died")
            self._dismiss_spare()  # Those of a lost machine are gone too.
            self.submit(task, first=True)
            return None
        cause = f"its worker died {deaths} times; if memory ran out, lower --workers. Ray: {reason}"
        if task.folder.config.exists():
            task.folder.mark("failed", cause)
        return task, cause

    def _dismiss_spare(self) -> None:
        for actor in (*self._idle, *self._starting.values()):
            self._ray.kill(actor)
        self._idle, self._starting = [], {}


def _soon(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _FILE_PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL)


def _all_nodes_see(output_root: Path, paths: list[Path]) -> bool:
    """Whether every node has these paths, and finds a file that is new in `output_root`."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    write_bytes(marker := output_root / f".{uuid.uuid4().hex}.probe", b"")
    names = [*map(str, (marker, *paths))]
    look: Any = ray.remote(num_cpus=0)(lambda: all(map(os.path.exists, names)))
    nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    try:
        return all(
            ray.get([look.options(scheduling_strategy=p).remote() for p in places], timeout=120)
        )
    except ray.exceptions.RayError:
        return False
    finally:
        marker.unlink()
