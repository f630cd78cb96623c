"""A convolution over a tiny map as one matrix product per tap, so padding is never multiplied.

Activations are held as [position, sample, channel]. Each tap gathers the positions that it
really reads, multiplies them by its [out, in] slice of the kernel, and adds the result to the
positions that it writes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedbench.models.fast.taps import Taps


@dataclass(frozen=True)
class Routes:
    """Every (input, output) pair of positions that a kernel joins, grouped by tap."""

    sources: Tensor
    targets: Tensor
    per_tap: tuple[int, ...]
    input_size: tuple[int, int]
    output_size: tuple[int, int]

    @classmethod
    def of(cls, taps: Taps) -> "Routes":
        """List the routes of the live taps."""
        reads = taps.reads()
        pairs = [pair for tap in reads for pair in tap]
        return cls(
            sources=torch.tensor([pixel for _, pixel in pairs], dtype=torch.int64),
            targets=torch.tensor([out for out, _ in pairs], dtype=torch.int64),
            per_tap=tuple(len(tap) for tap in reads),
            input_size=(taps.rows.size, taps.columns.size),
            output_size=(taps.rows.outputs, taps.columns.outputs),
        )

    def by_tap(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Cut [route, sample, channel] into one matrix [route × sample, channel] per tap."""
        return rows.flatten(0, 1).split_with_sizes([n * rows.shape[1] for n in self.per_tap])


def convolve(x: Tensor, kernel: Tensor, routes: Routes) -> Tensor:
    """Convolve x [n, in, H, W] with the live taps [out, in, rows, columns]."""
    output: Tensor = _Convolve.apply(x, kernel, routes)
    return output


def _gather(maps: Tensor, positions: Tensor) -> Tensor:
    """[n, channel, H, W] -> [route, n, channel]."""
    return maps.flatten(2).permute(2, 0, 1).index_select(0, positions)


def _scatter(rows: Tensor, positions: Tensor, size: tuple[int, int]) -> Tensor:
    """[route, n, channel] -> [n, channel, H, W] in channels-last order, summing over routes."""
    _, n, channels = rows.shape
    total = rows.new_zeros(size[0] * size[1], n, channels).index_add_(0, positions, rows)
    return total.transpose(0, 1).contiguous().view(n, *size, channels).permute(0, 3, 1, 2)


def _slices(kernel: Tensor) -> tuple[Tensor, ...]:
    """Return each tap's [out, in] matrix: views, because kernels are channels-last."""
    return kernel.permute(0, 2, 3, 1).flatten(1, 2).unbind(1)


class _Convolve(torch.autograd.Function):
    """Written as one node: autograd's own bookkeeping per tap costs more than the products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, routes: Routes) -> Tensor:
        inputs = _gather(x, routes.sources)
        outputs = inputs.new_empty(*inputs.shape[:2], len(kernel))
        for weight, read, written in zip(
            _slices(kernel), routes.by_tap(inputs), routes.by_tap(outputs), strict=True
        ):
            torch.mm(read, weight.T, out=written)
        ctx.save_for_backward(inputs, kernel)
        ctx.routes = routes
        return _scatter(outputs, routes.targets, routes.output_size)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, kernel = ctx.saved_tensors
        routes: Routes = ctx.routes
        grads = routes.by_tap(_gather(grad, routes.targets))
        grad_x = grad_kernel = None
        if ctx.needs_input_grad[0]:
            rows = torch.empty_like(inputs)
            for g, weight, out in zip(grads, _slices(kernel), routes.by_tap(rows), strict=True):
                torch.mm(g, weight, out=out)
            grad_x = _scatter(rows, routes.sources, routes.input_size)
        if ctx.needs_input_grad[1]:
            grad_kernel = torch.empty_like(kernel, memory_format=torch.channels_last)
            for g, read, out in zip(
                grads, routes.by_tap(inputs), _slices(grad_kernel), strict=True
            ):
                torch.mm(g.T, read, out=out)
        return grad_x, grad_kernel, None
