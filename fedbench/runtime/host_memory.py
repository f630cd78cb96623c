"""How many workers the host's memory holds. Their number never changes a run's result."""

import math
from collections.abc import Callable

import torch

from fedbench.data.prepared import PreparedFederation
from fedbench.models.model import Model
from fedbench.runtime.capacity import clients_per_round, working_bytes
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.resources import Allocation

#: A worker before it has a model or data: Python, PyTorch and, on a GPU, CUDA's libraries.
_CPU_PROCESS, _GPU_PROCESS = 2**29, 2**31
#: Ray's own processes.
RAY_BYTES = 2**29
#: The shards that a worker keeps, where it cannot map them: enough for 32 clients.
_KEPT_CLIENTS = 32


def within_memory(
    workers: int, experiment: Experiment, allocation: Allocation, say: Callable[[str], None]
) -> int:
    """Lower a number of workers to what the memory holds, unless `--workers` has set it."""
    if experiment.job.run.workers or allocation.memory is None or workers == 1:
        return workers
    each, server = footprint(experiment, allocation.device)
    if experiment.job.run.runtime == "flower":  # Its server and its SuperLink are new processes.
        server += 2 * _CPU_PROCESS
    fit = max(1, (allocation.memory - RAY_BYTES - server) // each)
    if fit < workers:
        say(too_little_memory(fit, workers, each))
    return min(fit, workers)


def too_little_memory(fit: int, workers: int, each: int) -> str:
    """Tell the user why cores stay idle, and how to decide otherwise."""
    return (
        f"The free memory holds {fit} of {workers} workers, at about {each / 2**30:.1f} GiB each. "
        "--workers sets another number."
    )


def process_bytes(device: str) -> int:
    """Estimate the host memory of a worker that has no model or data yet."""
    return _GPU_PROCESS if device == "cuda" else _CPU_PROCESS


def footprint(experiment: Experiment, device: str) -> tuple[int, int]:
    """Estimate the host memory of one worker, and what the server adds to its own process."""
    # A model of its own is measured, because a forward pass may change a model of the user's.
    weights, step, evaluation = working_bytes(experiment, experiment.model())
    # On a GPU, only the weights that are on their way pass through the host.
    work = weights // 2 if device == "cuda" else weights + max(step, evaluation)
    return process_bytes(device) + work + _sample_bytes(experiment), weights


def store_bytes(experiment: Experiment, model: Model, workers: int) -> int:
    """Return the room for a round's replies, and for each sender's state before and after."""
    in_flight = clients_per_round(experiment) + workers
    return 3 * in_flight * sum(tensor.nbytes for tensor in model.state_dict().values())


def _sample_bytes(experiment: Experiment) -> int:
    """Estimate the samples that a worker holds. Mapped files are shared, and do not count."""
    federation, manifest = experiment.federation, experiment.federation.manifest
    if manifest.sparse:
        return 0
    sizes = sorted(map(sum, manifest.train_counts), reverse=True)
    held = sum(sizes) if experiment.job.method.client.pools_data else sizes[0]
    if not isinstance(federation, PreparedFederation):
        tests = sorted(map(sum, manifest.test_counts), reverse=True)
        held += sum(sizes[:_KEPT_CLIENTS] + tests[:_KEPT_CLIENTS] + (manifest.global_counts or []))
    return held * math.prod(manifest.input_shape) * torch.float32.itemsize
