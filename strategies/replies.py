"""Clients' replies, and the sums that a server takes over them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.common import FitRes

from fedbench.messages import Arrays, Bundle
from fedbench.parameters import arrays_of


@dataclass(frozen=True)
class Reply:
    """One client's answer. Its arrays are fetched at each use, so that only one set is held."""

    client_id: int
    result: FitRes

    @property
    def num_samples(self) -> int:
        """n_k, the size of the client's training set."""
        return self.result.num_examples

    @property
    def upload(self) -> Bundle:
        """What the client sent."""
        return Bundle.unpack(arrays_of(self.result.parameters), self.result.metrics)


def average(replies: Sequence[Reply], group: str, weights: Sequence[float]) -> Arrays:
    """Return the weighted mean of a group, in its own dtype, adding one reply at a time.

    Integer arrays (BatchNorm's batch counters) are taken from the first reply.
    """
    mean: Arrays = {}
    total_weight = sum(weights)
    for reply, weight in zip(replies, weights, strict=True):
        share = float(weight / total_weight)
        for name, array in reply.upload[group].items():
            if not np.issubdtype(array.dtype, np.floating):
                mean.setdefault(name, array.copy())
            elif name in mean:
                mean[name] += array * array.dtype.type(share)
            else:
                mean[name] = np.asarray(array * array.dtype.type(share))
    return mean


def total(replies: Sequence[Reply], group: str) -> Arrays:
    """Return the plain sum of a group, adding one reply at a time."""
    sums: Arrays = {}
    for reply in replies:
        for name, array in reply.upload[group].items():
            sums[name] = np.asarray(sums.get(name, 0) + array)
    return sums
