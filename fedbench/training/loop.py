"""The one local training loop."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fedbench.errors import RunError
from fedbench.training.batches import Rows, on_device
from fedbench.training.optimizers import Optimizer

#: Takes a batch of each column, usually (x, y).
Loss = Callable[..., Tensor]


def descend(
    loss: Loss,
    optimizer: Optimizer,
    rows: Rows,
    passes: Iterable[Sequence[Tensor]],
    after_step: Callable[[], None] = lambda: None,
) -> int:
    """Take one step on `loss` for each batch of indices in each pass, and return their number.

    Only the optimizer's parameters get gradients, so whatever else `loss` uses is frozen.
    """
    trained = [parameter for parameter in optimizer.parameters if parameter.requires_grad]
    steps = 0
    optimizer.zero_grad()
    with optimizer.during_backward():
        for batches in passes:
            losses = []
            for index in on_device(batches, rows.device):
                value = loss(*rows[index])
                optimizer.minimise(value, trained)
                after_step()
                losses.append(value.detach())
            steps += len(losses)
            # Once a pass: reading a loss at every step would make a GPU wait for the host.
            if losses and not torch.stack(losses).isfinite().all():
                raise RunError(
                    "the training loss is not finite; start anew (another --goal) with a lower rate"
                )
    return steps
