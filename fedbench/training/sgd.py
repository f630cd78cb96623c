"""PyTorch's SGD update, applied to each large kernel while backward still has it in the cache."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim.sgd import sgd

#: Below this many weights, a call of its own costs a kernel more than the cache saves.
_LARGE = 2**15


class SGD:
    """Gives the same bits as `torch.optim.SGD`, without dampening or Nesterov's momentum."""

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, momentum: float = 0, decay: float = 0
    ) -> None:
        self.parameters = list(parameters)
        self.rate, self.momentum, self.decay = rate, momentum, decay
        #: The momentum of each parameter, from its first step on.
        self.buffers: dict[Tensor, Tensor] = {}

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        self._update([p for p in self.parameters if p.grad is not None])

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Update large CPU kernels as soon as their gradients are complete, and drop those.

        `step` then does the rest. The block must make one backward pass for each step.
        """

        def update(kernel: Tensor) -> None:
            self._update([kernel])
            kernel.grad = None

        with ExitStack() as hooks:
            for p in self.parameters:
                if p.requires_grad and p.is_cpu and p.ndim == 4 and p.numel() >= _LARGE:
                    hooks.enter_context(p.register_post_accumulate_grad_hook(update))  # type: ignore[no-untyped-call]
            yield

    def _update(self, parameters: Sequence[Tensor]) -> None:
        buffers = [self.buffers.get(parameter) for parameter in parameters]
        with torch.no_grad():
            sgd(
                list(parameters),
                [parameter.grad for parameter in parameters if parameter.grad is not None],
                buffers,
                foreach=len(parameters) > 1,
                fused=False,
                lr=self.rate,
                momentum=self.momentum,
                weight_decay=self.decay,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        if self.momentum:
            pairs = zip(parameters, buffers, strict=True)
            self.buffers.update((p, buffer) for p, buffer in pairs if buffer is not None)
