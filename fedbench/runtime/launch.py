"""Take a run from its options to its result, on the runtime that it asks for."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from fedbench.core.errors import InputError
from fedbench.core.references import held, holding, short_name
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.flags import read_options
from fedbench.experiment.identity import check_folder
from fedbench.experiment.job import Job, Pairs
from fedbench.experiment.model_inputs import store_features
from fedbench.experiment.objects.references import used, with_references
from fedbench.experiment.options import RunOptions
from fedbench.models.model import Model
from fedbench.runtime.capacity import count_workers
from fedbench.runtime.console import Console
from fedbench.runtime.flower.launch import run_on_flower
from fedbench.runtime.outcome import RunResult, report
from fedbench.runtime.processes.host_memory import store_bytes, within_memory
from fedbench.runtime.processes.resources import Allocation
from fedbench.runtime.processes.variables import gpu_queues
from fedbench.runtime.ray.cluster import joined_ray, own_modules, private_ray
from fedbench.runtime.rehearsal.verdict import rehearse
from fedbench.runtime.server import RunServer
from fedbench.runtime.tracking import require_tracker
from fedbench.runtime.transport import InlineTransport, Transport
from fedbench.training.determinism import repeatable


def run(file: str | Path | None = None, /, **options: Any) -> RunResult:
    """Run one experiment and write its run folder, as `fedbench run` does.

    Args:
        file: a TOML or JSON file of options.
        **options: the command's flags, without their dashes. They override the file. `algorithm`
            may be a strategy's class. `model` may be a class or a function that makes a module,
            or a module, whose present weights are then the initial ones. It is not changed.

    Raises:
        InputError: an option or a file is unusable. No run folder was made.
        RunError: the run failed. `resume=True` continues it.
    """
    pairs, objects = with_references([*options.items()])
    with holding(objects):
        result = launch([*(read_options(Path(file)) if file else []), *pairs])
    used.update({kept.structure: kept for kept in objects.values()})
    return result


def launch(pairs: Pairs, gpu_share: float = 1.0) -> RunResult:
    """Check everything that can be checked, then run what is left to run.

    `gpu_share` is the fraction of a GPU that an inline run may plan with.
    """
    warnings: list[str] = []
    job = Job.for_dataset(pairs, warnings.append)
    options = job.run
    if options.ray_address and options.runtime != "ray":
        raise InputError(f"--ray_address is for --runtime ray, not {options.runtime}")
    in_memory = [name for name in (options.algorithm, options.model) if name in held]
    if in_memory and options.runtime == "flower":
        raise InputError(
            f"--runtime flower imports all code, and {short_name(str(in_memory[0]))} was given as "
            "an object. Use the runtime ray or inline, or give a class or a function from a module."
        )
    with gpu_queues(), closing(Console(quiet=options.quiet)) as console:
        for warning in warnings:
            console.warn(warning)
        # A missing device is refused before any data is fetched. A cluster has its own devices.
        allocation = None if options.ray_address else Allocation.of(options)
        if (options.lanes or 1) > 1 and allocation and not _has_lanes(options, allocation):
            console.warn("--lanes has no effect: lanes need a GPU, and the runtime ray or inline")
        experiment = Experiment.of(job, console.say)
        if (model := ready(experiment, console)) is not None:
            if allocation and experiment.blueprint.stores_features:
                _store_features(experiment, allocation, console)
            if allocation and options.runtime == "flower":
                run_on_flower(experiment, model, allocation, console)
            else:
                with open_transport(experiment, allocation, model, gpu_share) as transport:
                    server = RunServer(experiment, model, transport, console)
                    server.fit(server.strategy.num_rounds, timeout=None)
    return report(experiment, console)


def _store_features(experiment: Experiment, allocation: Allocation, console: Console) -> None:
    """Run a frozen backbone on all cores, or on the first GPU, before any worker starts."""
    options = experiment.job.run
    workers = 1 if allocation.device != "cpu" else max(1, allocation.cores // options.threads)
    with repeatable(options.threads, allocation.device):
        device = allocation.inline_device(options)
        store_features(experiment, device, min(workers, options.workers or workers), console.say)
    torch.cuda.empty_cache()


def _has_lanes(options: RunOptions, allocation: Allocation) -> bool:
    return options.runtime != "flower" and (allocation.device == "cuda" or options.replay == "tape")


def ready(experiment: Experiment, console: Console) -> Model | None:
    """Check the folder and the run. Return the initial model, or None if the run has finished."""
    folder = experiment.folder
    check_folder(experiment)
    if folder.finished:
        console.say("This run is already finished.")
        folder.tidy()
        return None
    require_tracker(experiment.job.run.track)
    model = experiment.model(with_backbone=True)
    for warning in experiment.review(model):
        console.warn(warning)
    rehearse(experiment, console.warn)
    return model


@contextmanager
def open_transport(
    experiment: Experiment, allocation: Allocation | None, model: Model, gpu_share: float = 1.0
) -> Iterator[Transport]:
    """Start the workers: here, on a private Ray, or without `allocation` on a cluster."""
    say = Console(quiet=experiment.job.run.quiet).say
    if allocation is None:
        with joined_ray(str(experiment.job.run.ray_address), own_modules(experiment.job.run)):
            from fedbench.runtime.ray.cluster_transport import ClusterTransport

            with closing(ClusterTransport(experiment, model, say)) as cluster:
                yield cluster
        return
    options, device = experiment.job.run, allocation.device
    if options.runtime == "inline":
        with repeatable(options.threads, device):
            inline_device = allocation.inline_device(options)
            with closing(InlineTransport(experiment, inline_device, gpu_share)) as inline:
                yield inline
        return
    most = count_workers(experiment, model, allocation)
    workers = within_memory(most, experiment, allocation, say)
    store = store_bytes(experiment, model, workers)
    with private_ray(workers * options.threads, allocation.gpus, store):
        from fedbench.runtime.ray.transport import RayTransport

        with closing(RayTransport(experiment, model, allocation, workers)) as transport:
            yield transport
