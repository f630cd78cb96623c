"""Deal samples to clients. Every function takes labels and returns positions in them."""

import numpy as np
from numpy.typing import NDArray

from fedbench.errors import InputError

Index = NDArray[np.int64]
#: `RandomState`, because NumPy promises never to change its streams.
Random = np.random.RandomState

#: Draws allowed are this over (clients × classes), so a hopeless request fails in about a second.
_EFFORT = 4_000_000


def hold_out(labels: Index, share: float, random: Random) -> tuple[Index, Index]:
    """Return (the rest, a random `share` of each class), both in shuffled order."""
    classes = [random.permutation(np.flatnonzero(labels == c)) for c in np.unique(labels)]
    cuts = [np.split(members, [round(share * len(members))]) for members in classes]
    held, rest = (random.permutation(np.concatenate(part)) for part in zip(*cuts, strict=True))
    return rest, held


def dirichlet(
    labels: Index, num_clients: int, alpha: float, least: int, random: Random
) -> list[Index]:
    """Split each class by shares from Dirichlet(α), until every client has `least` samples.

    As in PFLlib, a client that already holds its even part of the pool gets no later class.
    """
    if len(labels) < least * num_clients:
        raise InputError(
            f"{len(labels)} samples cannot give {num_clients} clients {least} each: "
            "use more data or a lower --num_clients"
        )
    classes = [np.flatnonzero(labels == c) for c in np.unique(labels)]
    attempts = max(1, _EFFORT // ((num_clients + 50) * len(classes)))
    for _ in range(attempts):
        sizes = _draw_sizes([len(members) for members in classes], num_clients, alpha, random)
        if sizes is not None and sizes.sum(0).min() >= least:
            pieces = [
                np.split(random.permutation(members), np.cumsum(row)[:-1])
                for members, row in zip(classes, sizes, strict=True)
            ]
            return [np.concatenate(client) for client in zip(*pieces, strict=True)]
    raise InputError(
        f"none of {attempts} draws from Dirichlet({alpha}) gave all {num_clients} clients "
        f"{least} samples: use more data or a lower --num_clients"
    )


def _draw_sizes(class_sizes: list[int], clients: int, alpha: float, random: Random) -> Index | None:
    """Return a table [class, client], or None if a class fell wholly to clients that are full."""
    sizes = np.zeros((len(class_sizes), clients), dtype=np.int64)
    held, even_part = np.zeros(clients, dtype=np.int64), sum(class_sizes) / clients
    for row, n in zip(sizes, class_sizes, strict=True):
        shares = random.dirichlet(np.full(clients, alpha)) * (held < even_part)
        if not shares.sum() > 0:
            return None
        cuts = (np.cumsum(shares / shares.sum()) * n).astype(np.int64)
        cuts[-1] = n
        row[:] = np.diff(cuts, prepend=0)
        held += row
    return sizes


def train_test(members: Index, train_share: float, random: Random) -> tuple[Index, Index]:
    """Split at random, not by class: ⌊share · n⌋ to train on, the rest to test on."""
    train, test = np.split(random.permutation(members), [int(train_share * len(members))])
    return train, test
