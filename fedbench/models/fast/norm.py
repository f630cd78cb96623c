"""BatchNorm in training by our own C kernels, together with the sum and the ReLU that follow it."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedbench.models.fast import compiler

#: Maps are [row, channel]. Sums over rows are taken in double precision.
SOURCE = r"""
typedef long long size;
#define ROWS for (size i = 0; i < n * channels; i += channels)
#define CHANNELS for (size c = 0; c < channels; c++)
#define IN const real *restrict
#define OUT real *restrict

void forward(size n, size channels, size relu, double momentum, double eps, IN z, IN residual,
             IN weight, IN bias, OUT running_mean, OUT running_var, size *batches, OUT y,
             OUT moments) {
    double sums[channels], squares[channels];
    real scale[channels], *restrict mean = moments, *restrict inverse = moments + channels;
    /* Shifted by the first row, so that one pass gives the variance without cancellation. */
    CHANNELS sums[c] = squares[c] = 0;
    ROWS CHANNELS { double d = z[i + c] - z[c]; sums[c] += d; squares[c] += d * d; }
    CHANNELS {
        double shift = sums[c] / n, variance = squares[c] / n - shift * shift;
        mean[c] = z[c] + shift;
        inverse[c] = 1 / __builtin_sqrt(variance + eps);
        scale[c] = inverse[c] * weight[c];
        running_mean[c] += momentum * (mean[c] - running_mean[c]);
        running_var[c] += momentum * (variance * n / (n - 1) - running_var[c]);
    }
    *batches += 1;
    ROWS CHANNELS {
        real v = (z[i + c] - mean[c]) * scale[c] + bias[c] + (residual ? residual[i + c] : 0);
        y[i + c] = relu && v < 0 ? 0 : v;
    }
}

/* `y` is given if there was a ReLU, and `passed` if there was a residual. */
void backward(size n, size channels, IN g, IN z, IN y, IN weight, IN moments, OUT dz, OUT passed,
              OUT dweight, OUT dbias) {
    double sums[channels], products[channels];
    real scale[channels], level[channels], slope[channels];
    IN mean = moments; IN inverse = moments + channels;
    CHANNELS sums[c] = products[c] = 0;
    ROWS CHANNELS {
        real given = g[i + c], v = dz[i + c] = y && y[i + c] <= 0 ? 0 : given;
        sums[c] += v;
        products[c] += v * (z[i + c] - mean[c]);
    }
    if (passed) ROWS CHANNELS passed[i + c] = dz[i + c];
    CHANNELS {
        dbias[c] = sums[c];
        dweight[c] = products[c] * inverse[c];
        scale[c] = inverse[c] * weight[c];
        level[c] = sums[c] / n;
        slope[c] = products[c] * inverse[c] * inverse[c] / n;
    }
    ROWS CHANNELS dz[i + c] = (dz[i + c] - level[c] - (z[i + c] - mean[c]) * slope[c]) * scale[c];
}
"""
_LAST = torch.channels_last
_MOST_CHANNELS = 2**14  # The kernels keep their sums on the stack.


@cache
def library(dtype: torch.dtype) -> Any:
    """Return the kernels for this type, or None where they cannot be built."""
    if built := compiler.load_for(dtype, SOURCE):
        size, pointer = ctypes.c_int64, ctypes.c_void_p
        built.forward.argtypes = [*[size] * 3, *[ctypes.c_double] * 2, *[pointer] * 9]
        built.backward.argtypes = [*[size] * 2, *[pointer] * 9]
        built.forward.restype = built.backward.restype = None
    return built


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
            x.ndim == 4 and x.shape[1] == len(weight) <= _MOST_CHANNELS and x.numel() > len(weight)
        )
        laid_out = fits and x.dtype == weight.dtype and x.is_contiguous(memory_format=_LAST)
        return laid_out and torch.get_num_threads() == 1 and library(x.dtype) is not None


def _alike(x: Tensor, other: Tensor) -> bool:
    same = (other.shape, other.dtype, other.device) == (x.shape, x.dtype, x.device)
    return same and other.is_contiguous(memory_format=_LAST)


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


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
        places = _addresses(z, residual, weight, bias, *running, y, moments)
        ctx.sizes = z.numel() // channels, channels
        library(z.dtype).forward(*ctx.sizes, relu, layer.momentum, layer.eps, *places)
        ctx.save_for_backward(z, y if relu else None, weight, moments)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, y, weight, moments = ctx.saved_tensors
        grad, passed = grad.contiguous(memory_format=_LAST), ctx.needs_input_grad[1]
        results = (
            torch.empty_like(z),
            torch.empty_like(z) if passed else None,
            torch.empty_like(weight),
            torch.empty_like(weight),
        )
        library(z.dtype).backward(*ctx.sizes, *_addresses(grad, z, y, weight, moments, *results))
        return *results, None, None
