"""A federation: one shard a client, a global test set, and a manifest that describes them."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedbench.data.samples import Normalisation, Samples

Split = Literal["train", "test"]
SPLITS: tuple[Split, ...] = ("train", "test")
FORMAT_VERSION = 1


class Description(BaseModel):
    """What a federation holds, and how it was made."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    #: The setting whose default options apply.
    setting: str | None = None
    #: Where the split into clients comes from. Every run records it.
    partition: str
    recipe: dict[str, str | int | float | bool] = {}
    class_names: list[str]
    normalisation: Normalisation | None


class Manifest(Description):
    """The description, and what was counted in the data."""

    input_shape: tuple[int, ...]
    #: SHA-256 over every input and label, in order.
    digest: str
    train_counts: list[list[int]]
    test_counts: list[list[int]]
    global_counts: list[int] | None

    @property
    def num_clients(self) -> int:
        """K."""
        return len(self.train_counts)

    @property
    def num_classes(self) -> int:
        """C."""
        return len(self.class_names)


@dataclass(frozen=True)
class Federation(ABC):
    """A federation on disk. It holds no samples itself, so it is cheap to send to a worker."""

    path: Path
    manifest: Manifest

    @abstractmethod
    def shard(self, client_id: int, split: Split) -> Samples:
        """Read one client's training or test samples."""

    @abstractmethod
    def global_test(self) -> Samples:
        """Read the test set that all clients share."""

    def pooled(self) -> Samples:
        """Read all clients' training samples, in client order."""
        shards = [self.shard(k, "train") for k in range(self.manifest.num_clients)]
        x, y = np.concatenate([s.x for s in shards]), np.concatenate([s.y for s in shards])
        return Samples(x, y, self.manifest.normalisation)


class Digest:
    """The content digest of a federation, fed one set of samples at a time."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, samples: Samples) -> None:
        """Take in the next set."""
        self._hash.update(f"{samples.x.shape}{samples.x.dtype}".encode())
        for array in (samples.x, samples.y):
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def __str__(self) -> str:
        return self._hash.hexdigest()
