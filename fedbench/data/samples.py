"""Labelled samples, and the sets of them that one client holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbench.errors import InputError


@dataclass(frozen=True)
class Normalisation:
    """A model sees (pixel / scale − mean) / std, with one mean and one std per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float = 255.0


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs `x` [n, ...] and labels `y` [n].

    Integer inputs are raw, and get `normalisation`. Floating ones are used as they are; for them
    it says how they were made.
    """

    x: NDArray[Any]
    y: NDArray[np.int64]
    normalisation: Normalisation | None = None

    def __post_init__(self) -> None:
        if self.y.ndim != 1 or len(self.x) != len(self.y):
            raise InputError(f"inputs of shape {self.x.shape} have labels of shape {self.y.shape}")

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: NDArray[Any]) -> "Samples":
        """Return the samples at these positions, or under this mask."""
        return Samples(self.x[index], self.y[index], self.normalisation)

    def label_counts(self, num_classes: int) -> NDArray[np.int64]:
        """Return the number of samples of each class."""
        if len(self) and not 0 <= self.y.min() <= self.y.max() < num_classes:
            raise InputError(
                f"expected labels 0 to {num_classes - 1}, found {self.y.min()} to {self.y.max()}"
            )
        return np.bincount(self.y, minlength=num_classes).astype(np.int64)


@dataclass(frozen=True)
class ClientData:
    """All that one client reads. Without `global_test`, its own test set stands in."""

    train: Samples
    test: Samples
    global_test: Samples | None
