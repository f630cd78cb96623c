"""Estimate how much of a GPU's memory one worker needs."""

from torch import Tensor

from fedbench.models.model import trace
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.resources import Allocation
from fedbench.training.workspace import FEATURE_BATCH

#: A process's CUDA context, and the workspaces of cuDNN and cuBLAS.
_CONTEXT = 3 * 2**29
#: Of the weights: the initial and the trained ones, gradients, moments, teachers, a folded copy.
_COPIES = 10


def footprint(experiment: Experiment, allocation: Allocation) -> int | None:
    """Return a generous number of bytes, from one blank input's way through the model."""
    if not allocation.gpu_memory:
        return None
    model, manifest = experiment.model(), experiment.federation.manifest
    x = model.head.weight.new_zeros(1, *manifest.input_shape)
    leaves = [layer for layer in model.modules() if not [*layer.children()]]
    outputs = [y for _, _, y in trace(model, manifest.input_shape, leaves)]
    maps = [y.nbytes for y in (x, *outputs) if isinstance(y, Tensor)]
    # A step keeps every map, of up to three views; evaluation keeps a few at a time.
    work = max(3 * experiment.job.client.batch_size * sum(maps), 4 * FEATURE_BATCH * max(maps))
    sizes = [sum(counts) for counts in manifest.train_counts]
    shard = (sum if experiment.job.method.client.pools_data else max)(sizes) * x.nbytes
    return _CONTEXT + _COPIES * sum(p.nbytes for p in model.parameters()) + work + shard
