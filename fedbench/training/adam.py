"""PyTorch's Adam, in the form that the training loop takes."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


class Adam(torch.optim.Adam):
    """Adam at its defaults. It has no weight decay, under which dead taps would not stay exact."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.parameters = list(parameters)
        fused = all(parameter.is_cpu or parameter.is_cuda for parameter in self.parameters)
        super().__init__(self.parameters, rate, fused=fused)

    def during_backward(self) -> AbstractContextManager[None]:
        """Do nothing early: `step` updates every parameter."""
        return nullcontext()
