"""BatchNorm in training by our own C kernels, together with the sum and the ReLU that follow it."""

from typing import Any

import torch
from torch import Tensor, nn

from fedbench.models.fast.first_order import first_order
from fedbench.models.fast.native import addresses, library

_LAST = torch.channels_last
MOST_CHANNELS = 2**14  # The kernels keep their sums on the stack.


class FusedNorm(nn.BatchNorm2d):
    """An affine `nn.BatchNorm2d` with running statistics, which can also add and rectify."""

    def forward(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False) -> Tensor:
        """Return the normalised x, plus any `residual`, and rectified on request."""
        if self._is_native(x) and (residual is None or _alike(x, residual)):
            fused: Tensor = _Normalise.apply(x, residual, self.weight, self.bias, self, relu)
            return fused
        y = super().forward(x)
        y = y if residual is None else y + residual
        return y.relu() if relu else y

    def _is_native(self, x: Tensor) -> bool:
        weight, counting = self.weight, self.training and self.track_running_stats
        if not (counting and self.momentum is not None and x.is_cpu and weight.is_cpu):
            return False
        fits = (
            x.ndim == 4 and x.shape[1] == len(weight) <= MOST_CHANNELS and x.numel() > len(weight)
        )
        laid_out = fits and x.dtype == weight.dtype and x.is_contiguous(memory_format=_LAST)
        return laid_out and torch.get_num_threads() == 1 and library(x.dtype) is not None


def _alike(x: Tensor, other: Tensor) -> bool:
    same = (other.shape, other.dtype, other.device) == (x.shape, x.dtype, x.device)
    return same and other.is_contiguous(memory_format=_LAST)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        layer: FusedNorm,
        relu: bool,
    ) -> Tensor:
        channels = z.shape[1]
        y, moments = torch.empty_like(z), z.new_empty(2 * channels)
        running = layer.running_mean, layer.running_var, layer.num_batches_tracked
        places = addresses(z, residual, weight, bias, *running, y, moments)
        ctx.sizes = z.numel() // channels, channels
        library(z.dtype).normalise(*ctx.sizes, relu, layer.momentum, layer.eps, *places)
        ctx.save_for_backward(z, y if relu else None, weight, moments)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, y, weight, moments = ctx.saved_tensors
        grad, passed = grad.contiguous(memory_format=_LAST), ctx.needs_input_grad[1]
        results = (
            torch.empty_like(z),
            torch.empty_like(z) if passed else None,
            torch.empty_like(weight),
            torch.empty_like(weight),
        )
        library(z.dtype).normalise_back(
            *ctx.sizes, *addresses(grad, z, y, weight, moments, *results)
        )
        return *results, None, None
