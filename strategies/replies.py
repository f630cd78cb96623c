"""Clients' replies, and the sums that a server takes over them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from flwr.common import FitRes

from fedbench.messages import Arrays, Bundle
from fedbench.parameters import arrays_of
from fedbench.training.tensors import view


@dataclass(frozen=True)
class Reply:
    """One client's answer. Its arrays are fetched at each use, so that only one set is held."""

    client_id: int
    result: FitRes
    #: Whether all replies weigh the same, rather than as their sample counts.
    uniform: bool = False

    @property
    def weight(self) -> int:
        """Its weight in a mean."""
        return 1 if self.uniform else self.num_samples

    @property
    def num_samples(self) -> int:
        """n_k, the size of the client's training set."""
        return self.result.num_examples

    @property
    def upload(self) -> Bundle:
        """What the client sent."""
        return Bundle.unpack(arrays_of(self.result.parameters), self.result.metrics)


def average(
    replies: Sequence[Reply], group: str, *, weights: Sequence[float] | None = None
) -> Arrays:
    """Return the mean of a group, by the replies' own weights unless others are given.

    It is taken in the arrays' own type, one reply at a time.
    Integer arrays (BatchNorm's batch counters) are taken from the first reply.
    """
    mean: Arrays = {}
    weights = weights or [reply.weight for reply in replies]
    total_weight = sum(weights)
    for reply, weight in zip(replies, weights, strict=True):
        for name, array in reply.upload[group].items():
            floating = np.issubdtype(array.dtype, np.floating)
            if name not in mean:
                mean[name] = np.zeros_like(array) if floating else array.copy()
            if floating:  # PyTorch adds a multiple in one pass; NumPy would build it first.
                torch.from_numpy(mean[name]).add_(view(array), alpha=weight / total_weight)
    return mean


def total(replies: Sequence[Reply], group: str) -> Arrays:
    """Return the plain sum of a group, adding one reply at a time."""
    sums: Arrays = {}
    for reply in replies:
        for name, array in reply.upload[group].items():
            sums[name] = np.asarray(sums.get(name, 0) + array)
    return sums


def squared_distance(a: Arrays, b: Arrays, names: Iterable[str]) -> float:
    """Return ‖a − b‖² over these arrays."""
    return float(sum(np.square(a[name] - b[name]).sum(dtype=np.float64) for name in names))
