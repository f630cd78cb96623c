"""SGD and Adam, in the form that the training loop and a client's state take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from fedbench.messages import Arrays
from fedbench.models.fast.chain import Backward, postponed
from fedbench.training.tensors import arrays_from, moved, view

#: Below this many weights, a call of its own costs a kernel more than the cache saves.
_LARGE = 2**15


class Optimizer(ABC):
    """Updates `parameters` from their gradients."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.parameters, self.rate = list(parameters), rate
        #: Sees the parameters that are about to be updated, and may change their gradients.
        self.adjust: Callable[[list[Tensor], list[Tensor]], None] | None = None

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        self._apply([p for p in self.parameters if p.grad is not None])

    def minimise(self, loss: Tensor, trained: list[Tensor]) -> None:
        """Take one step on `loss`, in those of the parameters that are `trained`."""
        loss.backward(inputs=trained)  # type: ignore[no-untyped-call]
        self.step()
        self.zero_grad()

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Do what can be done early. The block must make one backward pass for each step."""
        yield

    @abstractmethod
    def memory(self) -> Arrays:
        """Return a copy of what it has accumulated."""

    @abstractmethod
    def recall(self, memory: Arrays) -> None:
        """Go on from `memory`."""

    def _near(self, memory: Arrays) -> dict[str, Tensor]:
        device = self.parameters[0].device if self.parameters else "cpu"
        return moved({name: view(array) for name, array in memory.items()}, device)

    def _apply(self, parameters: list[Tensor]) -> None:
        gradients = [p.grad for p in parameters if p.grad is not None]
        with torch.no_grad():
            if parameters and self.adjust:
                self.adjust(parameters, gradients)
            self._update(parameters, gradients)

    @abstractmethod
    def _update(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> None: ...


class SGD(Optimizer):
    """`torch.optim.SGD` without dampening or Nesterov's momentum; to the bit, but for chains."""

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, momentum: float = 0, decay: float = 0
    ) -> None:
        super().__init__(parameters, rate)
        self.momentum, self.decay = momentum, decay
        #: The momentum of each parameter, from its first step on.
        self.buffers: dict[Tensor, Tensor] = {}
        self._postponed: list[Backward] = []
        #: Whether somebody else's hook waits for the gradients.
        self._watched = False

    def minimise(self, loss: Tensor, trained: list[Tensor]) -> None:
        """Let a chain take its own step, if its gradient is all there is to its parameters'."""
        if self._watched:
            super().minimise(loss, trained)
            return
        try:
            with postponed(self._postponed):
                loss.backward(inputs=trained)  # type: ignore[no-untyped-call]
            ours, alone = {*map(id, trained)}, len(self._postponed) == 1 and not self.adjust
            for chain in self._postponed:
                if alone and all(p.grad is None and id(p) in ours for p in chain.parameters):
                    velocities = [*map(self._velocity, chain.parameters)] if self.momentum else None
                    chain.descend(self.rate, self.momentum, self.decay, velocities)
                    continue
                for p, gradient in zip(chain.parameters, chain.gradients(), strict=True):
                    if id(p) in ours:
                        p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        finally:
            self._postponed.clear()
        self.step()
        self.zero_grad()

    def _velocity(self, parameter: Tensor) -> Tensor:
        known = self.buffers.get(parameter)
        if known is None or known.stride() != parameter.stride():
            fresh = self.buffers[parameter] = torch.zeros_like(parameter)
            return fresh if known is None else fresh.copy_(known)
        return known

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Update large CPU kernels while backward has them in the cache; `step` does the rest."""

        def update(kernel: Tensor) -> None:
            if not self._postponed:  # Otherwise a part of its gradient may be still to come.
                self._apply([kernel])
                kernel.grad = None

        self._watched = any(p._post_accumulate_grad_hooks for p in self.parameters)
        with ExitStack() as hooks:
            for p in self.parameters:
                if p.requires_grad and p.is_cpu and p.ndim == 4 and p.numel() >= _LARGE:
                    hooks.enter_context(p.register_post_accumulate_grad_hook(update))  # type: ignore[no-untyped-call]
            yield

    def memory(self) -> Arrays:
        """Return the momentum, by the parameters' positions."""
        buffers = map(self.buffers.get, self.parameters)
        return arrays_from({str(i): v for i, v in enumerate(buffers) if v is not None})

    def recall(self, memory: Arrays) -> None:
        """Go on from `memory`."""
        for position, value in self._near(memory).items():
            parameter = self.parameters[int(position)]
            self.buffers[parameter] = torch.empty_like(parameter).copy_(value)

    def _update(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> None:
        buffers = [self.buffers.get(parameter) for parameter in parameters]
        sgd(
            list(parameters),
            gradients,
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


class Adam(Optimizer):
    """PyTorch's Adam, at its default β and ε. With `decay`, dead taps need their full shapes."""

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, decay: float = 0, *, amsgrad: bool = False
    ) -> None:
        super().__init__(parameters, rate)
        self._fused = all(parameter.is_cpu or parameter.is_cuda for parameter in self.parameters)
        self._adam = torch.optim.Adam(
            self.parameters, rate, weight_decay=decay, amsgrad=amsgrad, fused=self._fused
        )

    def memory(self) -> Arrays:
        """Return the moments and step counts, by the parameters' positions."""
        states = enumerate(self._adam.state.get(p, {}) for p in self.parameters)
        return arrays_from({f"{i}.{k}": v for i, state in states for k, v in state.items()})

    def recall(self, memory: Arrays) -> None:
        """Go on from `memory`."""
        for name, stored in self._near(memory).items():
            position, key = name.split(".")
            parameter = self.parameters[int(position)]
            if key == "step":
                value = stored.to(parameter.device if self._fused else "cpu", copy=True)
            else:
                value = torch.empty_like(parameter).copy_(stored)
            self._adam.state[parameter][key] = value

    def _update(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> None:
        self._adam.step()
