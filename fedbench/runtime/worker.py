"""The client side of a process: one resident model, on which any client can be built."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache

import torch

from fedbench.clients.base import Client
from fedbench.data.samples import ClientData, Samples
from fedbench.errors import InputError, RunError
from fedbench.runtime.experiment import Experiment
from fedbench.state import StateStore
from fedbench.training.workspace import Workspace

#: Enough for 32 clients; it bounds the memory of NPZ data, which cannot be mapped.
_CACHED_SHARDS = 64


class Worker:
    """Keeps what is slow to build. Nothing that it keeps depends on which clients it has run."""

    def __init__(self, experiment: Experiment, device: str) -> None:
        self._job, self._federation = experiment.job, experiment.federation
        self._workspace = Workspace(experiment.model().to(device), fast=self._job.run.fast_path)
        self._build = experiment.model
        self._shard = lru_cache(_CACHED_SHARDS)(self._federation.shard)
        self._validation = cache(self._federation.validation)
        self._pooled = cache(self._federation.pooled)

    @cached_property
    def _global_test(self) -> Samples | None:
        if self._job.run.global_test == "pooled":
            return self._federation.pooled("test")
        return self._federation.global_test() if self._job.run.global_test == "file" else None

    def client(self, client_id: int, store: StateStore) -> Client:
        """Build a client, for one message."""
        train, test = self._shard(client_id, "train"), self._shard(client_id, "test")
        is_target = client_id == self._federation.manifest.target
        validation = self._validation() if is_target else None
        data = ClientData(train, test, self._global_test, is_target, validation)
        options = dict(self._job.client)
        client = self._job.method.client(client_id, self._workspace, data, store=store, **options)
        client.build = self._build
        if client.pools_data:
            client.pooled = self._pooled
        return client


def cause_of(error: BaseException) -> str:
    """Say what went wrong: in a line if it is the run's circumstances, else with the traceback."""
    if isinstance(error, InputError | RunError) or (isinstance(error, OSError) and error.errno):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return f"out of memory; lower --workers, or start anew with a lower --batch_size. {error}"
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error)).rstrip()}"


@contextmanager
def explained() -> Iterator[None]:
    """Turn any failure into a `RunError` whose text can cross to another process."""
    try:
        yield
    except Exception as error:
        raise RunError(cause_of(error)) from error
