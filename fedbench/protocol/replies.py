"""Clients' replies, and the sums that a server takes over them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from flwr.common import FitRes

from fedbench.core.errors import RoundError, RunError, listing, suggestion
from fedbench.core.messages import Array, Arrays, Bundle, MistakeError
from fedbench.protocol.parameters import arrays_of, placeholders
from fedbench.training.tensors import view


@dataclass(frozen=True)
class Reply:
    """One client's answer. Its arrays are fetched at each use, so that only one set is held."""

    client_id: int
    result: FitRes
    #: Whether all replies weigh the same, rather than as their sample counts.
    uniform: bool = False
    #: The model's names for the arrays of a plain `NumPyClient`, which sends none.
    names: tuple[str, ...] | None = None
    #: What stands in for the model that the client sent, such as an attack.
    model: Arrays | None = None
    #: Whether its model is already the round's aggregate, and so the same in every reply.
    is_combined: bool = False

    @property
    def weight(self) -> int:
        """The reply's weight in a mean."""
        return 1 if self.uniform else self.num_samples

    @property
    def num_samples(self) -> int:
        """n_k, the size of the client's training set."""
        return self.result.num_examples

    @property
    def upload(self) -> Bundle:
        """What the client sent."""
        upload = self._named(arrays_of(self.result.parameters))
        if self.model is not None:
            upload["model"] = dict(self.model)
        return upload

    def _named(self, arrays: list[Array]) -> Bundle:
        scalars = self.result.metrics
        if self.names is None:
            return Bundle.unpack(arrays, scalars)
        if len(arrays) != len(self.names):
            raise ValueError(f"it sent {len(arrays)} arrays, and the model has {len(self.names)}")
        return Bundle(scalars, model=dict(zip(self.names, arrays, strict=True)))


def check_shapes(replies: Sequence[Reply], state: Bundle, when: object) -> None:
    """Refuse an array that the server has in another shape. A sum would broadcast it."""
    faults = [(reply, fault) for reply in replies if (fault := _misfit(reply, state))]
    if faults:
        reply, fault = faults[0]
        # If all clients agree with each other, the fault lies in the method's code.
        alike = sum(other == fault for _, other in faults) == len(replies) > 1
        raise RoundError(when, "every client" if alike else f"client {reply.client_id}", fault)


def _misfit(reply: Reply, state: Bundle) -> str | None:
    try:
        upload = reply._named(placeholders(reply.result.parameters))
    except ValueError as error:
        return str(error)
    for group, arrays in upload.groups.items():
        known = state.groups.get(group, {})
        for name, array in arrays.items():
            if name in known and array.shape != known[name].shape:
                theirs, ours = list(array.shape), list(known[name].shape)
                return f"its {group}[{name}] has the shape {theirs}, not {ours}"
    return None


def not_finite(bundle: Bundle) -> str | None:
    """Name the first array or scalar that holds NaN or infinity."""
    groups = bundle.groups.items()
    arrays = ((f"{g}[{name}]", a) for g, group in groups for name, a in group.items())
    floats = (item for item in bundle.scalars.items() if isinstance(item[1], float))
    return next((name for name, x in chain(arrays, floats) if not np.isfinite(x).all()), None)


def checked_groups(
    replies: Sequence[Reply], group: str, *, gaps: bool = False, ragged: str | None = None
) -> Iterator[Arrays]:
    """Yield each reply's group, which must have the names and shapes of those before it.

    With `gaps`, a reply may lack arrays. The array called `ragged` may have any number of rows.
    """
    known: dict[str, tuple[int, ...]] = {}
    for reply in replies:
        arrays = reply.upload.groups.get(group)
        if arrays is None:
            if group not in (sent := {name for each in replies for name in each.upload.groups}):
                raise MistakeError(
                    f"the clients send no group {group!r}: they send "
                    f"{listing(sorted(sent)) or 'none'}.{suggestion(group, sent)}"
                )
            raise RunError(f"client {reply.client_id} sent no {group}")
        shapes = {name: a.shape[1:] if name == ragged else a.shape for name, a in arrays.items()}
        known = shapes | known if gaps or reply is replies[0] else known
        mismatched = shapes.items() - known.items() if gaps else shapes.items() ^ known.items()
        if mismatched:
            raise RunError(
                f"clients {replies[0].client_id} and {reply.client_id} differ in their {group}: "
                f"the shape or presence of {listing(sorted({name for name, _ in mismatched}))}"
            )
        yield arrays


def average(
    replies: Sequence[Reply], group: str, *, weights: Sequence[float] | None = None
) -> Arrays:
    """Return the mean of a group, by the replies' own weights unless others are given.

    It is taken in the arrays' own type, one reply at a time.
    Integer arrays (BatchNorm's batch counters) are taken from the first reply.
    """
    if group == "model" and replies and replies[0].is_combined:
        return replies[0].upload["model"]
    mean: Arrays = {}
    weights = [reply.weight for reply in replies] if weights is None else [*map(float, weights)]
    total_weight = sum(weights)
    for arrays, weight in zip(checked_groups(replies, group), weights, strict=True):
        for name, array in arrays.items():
            floating = np.issubdtype(array.dtype, np.floating)
            if name not in mean:
                mean[name] = np.zeros_like(array) if floating else array.copy()
            if floating:  # PyTorch adds a multiple in one pass; NumPy would build it first.
                torch.from_numpy(mean[name]).add_(view(array), alpha=weight / total_weight)
    return mean


def total(replies: Sequence[Reply], group: str, *, gaps: bool = False) -> Arrays:
    """Return the plain sum of a group, one reply at a time. With `gaps`, an absent array is 0."""
    sums: Arrays = {}
    for arrays in checked_groups(replies, group, gaps=gaps):
        for name, array in arrays.items():
            sums[name] = np.asarray(sums.get(name, 0) + array)
    return sums


def squared_distance(a: Arrays, b: Arrays, names: Iterable[str]) -> float:
    """Return ‖a − b‖² over these arrays."""
    return float(sum(np.square(a[name] - b[name]).sum(dtype=np.float64) for name in names))
