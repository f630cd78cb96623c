"""The one local training loop."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fedbench.errors import RunError
from fedbench.training.batches import Resident
from fedbench.training.sgd import SGD

Loss = Callable[[Tensor, Tensor], Tensor]


def descend(loss: Loss, optimizer: SGD, data: Resident, passes: Iterable[Sequence[Tensor]]) -> None:
    """Take one step on `loss(x, y)` for each batch of indices in each pass."""
    optimizer.zero_grad()
    with optimizer.during_backward():
        for batches in passes:
            losses = []
            for index in batches:
                value = loss(*data[index])
                value.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                optimizer.zero_grad()
                losses.append(value.detach())
            # Once a pass: reading a loss at every step would make a GPU wait for the host.
            if losses and not torch.stack(losses).isfinite().all():
                raise RunError("the training loss is not finite; try a lower --local_learning_rate")
