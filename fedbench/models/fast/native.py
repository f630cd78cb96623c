"""A convolution by our own C kernels, which never multiply padding and copy no patch or weight."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedbench.models.fast import compiler
from fedbench.models.fast.kernels import SOURCE
from fedbench.models.fast.taps import Taps

_LAST = torch.channels_last


class _Shape(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("pixels", "outputs", "taps", "in", "out"))


class _Links(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("pairs", ctypes.c_void_p))


class _Plan(NamedTuple):
    shape: _Shape
    by_output: _Links
    by_pixel: _Links
    by_tap: _Links


@cache
def library(dtype: torch.dtype = torch.float32) -> Any:
    """Return the kernels for this type, or None where they cannot be built."""
    if built := compiler.load_for(dtype, SOURCE):
        for kernel in (built.forward, built.input_gradient, built.kernel_gradient):
            kernel.argtypes = [ctypes.c_int64, _Shape, _Links, *[ctypes.c_void_p] * 3]
            kernel.restype = None
    return built


def fits(kernel: Tensor) -> bool:
    """Whether the channels fill the kernels' tiles on any processor."""
    return kernel.shape[0] % 4 == 0 and kernel.shape[1] % 64 == 0


def serves(x: Tensor, kernel: Tensor) -> bool:
    """Whether `convolve` takes these tensors. It uses one thread, so it steps back for more."""
    same = x.is_cpu and kernel.is_cpu and x.dtype == kernel.dtype and x.shape[1] == kernel.shape[1]
    wanted = same and len(x) > 0 and fits(kernel) and torch.get_num_threads() == 1
    return wanted and library(x.dtype) is not None


def convolve(x: Tensor, kernel: Tensor, taps: Taps) -> Tensor:
    """Convolve x [n, in, H, W] with the live taps [out, in, rows, columns]."""
    output: Tensor = _Convolve.apply(x, kernel, taps)
    return output


@cache
def _plan(taps: Taps, outputs: int, inputs: int) -> _Plan:
    reads = taps.reads()
    triples = [(q, p, t) for t, tap in enumerate(reads) for q, p in tap]
    q, p, t = torch.tensor(triples, dtype=torch.int64, device="cpu").view(-1, 3).T
    pixels, positions = taps.rows.size * taps.columns.size, taps.positions
    shape = _Shape(pixels, positions, len(reads), inputs, outputs)
    return _Plan(
        shape, _links(q, positions, p, t), _links(p, pixels, q, t), _links(t, len(reads), q, p)
    )


def _links(targets: Tensor, size: int, left: Tensor, right: Tensor) -> _Links:
    ordered, order = targets.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(size + 1, device="cpu"))
    pairs = torch.stack([left[order], right[order]], dim=1)
    links = _Links(starts.data_ptr(), pairs.data_ptr())
    links.memory = starts, pairs
    return links


def _call(kernel: Any, plan: _Plan, links: _Links, a: Tensor, b: Tensor, *shape: int) -> Tensor:
    result = torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=_LAST)
    kernel(len(a), plan.shape, links, a.data_ptr(), b.data_ptr(), result.data_ptr())
    return result


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, taps: Taps) -> Tensor:
        x, kernel = x.contiguous(memory_format=_LAST), kernel.contiguous(memory_format=_LAST)
        ctx.save_for_backward(x, kernel)
        plan = ctx.plan = _plan(taps, *kernel.shape[:2])
        shape = len(x), len(kernel), taps.rows.outputs, taps.columns.outputs
        return _call(library(x.dtype).forward, plan, plan.by_output, x, kernel, *shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, kernel), plan = ctx.saved_tensors, ctx.plan
        grad, kernels = grad.contiguous(memory_format=_LAST), library(x.dtype)
        grad_x = grad_kernel = None
        if ctx.needs_input_grad[0]:
            grad_x = _call(kernels.input_gradient, plan, plan.by_pixel, grad, kernel, *x.shape)
        if ctx.needs_input_grad[1]:
            grad_kernel = _call(kernels.kernel_gradient, plan, plan.by_tap, grad, x, *kernel.shape)
        return grad_x, grad_kernel, None
