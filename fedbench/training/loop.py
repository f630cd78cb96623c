"""The one local training loop."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fedbench.errors import RunError
from fedbench.training.batches import Resident

Loss = Callable[[Tensor, Tensor], Tensor]


def descend(
    loss: Loss, optimizer: torch.optim.Optimizer, data: Resident, passes: Iterable[Sequence[Tensor]]
) -> None:
    """Take one step on `loss(x, y)` for each batch of indices in each pass."""
    for batches in passes:
        losses = []
        for index in batches:
            optimizer.zero_grad()
            value = loss(*data[index])
            value.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(value.detach())
        # Once a pass: reading a loss at every step would make a GPU wait for the host.
        if losses and not torch.stack(losses).isfinite().all():
            raise RunError("the training loss is not finite; try a lower --local_learning_rate")
    optimizer.zero_grad()
