"""Estimate how much of a GPU's memory one worker needs."""

import torch
from torch import Tensor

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
    model, manifest = experiment.model().eval(), experiment.federation.manifest
    x = model.head.weight.new_zeros(1, *manifest.input_shape)
    maps = [x.nbytes]
    for layer in model.modules():
        if not [*layer.children()]:
            layer.register_forward_hook(
                lambda _, __, y: maps.append(y.nbytes) if isinstance(y, Tensor) else None
            )
    with torch.no_grad():
        model(x)
    # A step keeps every map, of up to three views; evaluation keeps a few at a time.
    work = max(3 * experiment.job.client.batch_size * sum(maps), 4 * FEATURE_BATCH * max(maps))
    sizes = [sum(counts) for counts in manifest.train_counts]
    shard = (sum if experiment.job.method.client.pools_data else max)(sizes) * x.nbytes
    return _CONTEXT + _COPIES * sum(p.nbytes for p in model.parameters()) + work + shard
