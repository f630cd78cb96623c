"""SGD and Adam, in the form that the training loop and a client's state take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from fedbench.messages import Arrays
from fedbench.training.tensors import arrays_from, moved, view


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
        self.update([p for p in self.parameters if p.grad is not None])

    def update(self, parameters: list[Tensor]) -> None:
        """Update these parameters, each of which has a gradient."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        with torch.no_grad():
            if parameters and self.adjust:
                self.adjust(parameters, gradients)
            self._update(parameters, gradients)

    @abstractmethod
    def memory(self) -> Arrays:
        """Return a copy of what it has accumulated."""

    @abstractmethod
    def recall(self, memory: Arrays) -> None:
        """Go on from `memory`."""

    def _near(self, memory: Arrays) -> dict[str, Tensor]:
        device = self.parameters[0].device if self.parameters else "cpu"
        return moved({name: view(array) for name, array in memory.items()}, device)

    @abstractmethod
    def _update(self, parameters: Sequence[Tensor], gradients: list[Tensor]) -> None: ...


class SGD(Optimizer):
    """`torch.optim.SGD` without dampening or Nesterov's momentum, to the bit."""

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, momentum: float = 0, decay: float = 0
    ) -> None:
        super().__init__(parameters, rate)
        self.momentum, self.decay = momentum, decay
        #: The momentum of each parameter, from its first step on.
        self.buffers: dict[Tensor, Tensor] = {}

    def velocity(self, parameter: Tensor) -> Tensor:
        """Return the momentum of a parameter, laid out in memory as that is. At first it is 0."""
        known = self.buffers.get(parameter)
        if known is None or known.stride() != parameter.stride():
            fresh = self.buffers[parameter] = torch.zeros_like(parameter)
            return fresh if known is None else fresh.copy_(known)
        return known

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
        # The fused kernel is the same either way. PyTorch refuses to capture a step without
        # `capturable`, and warns of an eager step with it.
        group, on_gpu = self._adam.param_groups[0], self.parameters[0].is_cuda
        group["capturable"] = on_gpu and torch.cuda.is_current_stream_capturing()
        self._adam.step()
        group["capturable"] = False
