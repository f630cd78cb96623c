"""The client side of a process: one resident model, on which any client can be built."""

import traceback
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from flwr.client import NumPyClient

from fedbench.clients.base import Client
from fedbench.data.samples import ClientData, Samples
from fedbench.errors import InputError, RunError
from fedbench.messages import Array, Scalar
from fedbench.runtime.capacity import Share
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.notices import Notice, WarningCollector
from fedbench.runtime.own_code import require_code
from fedbench.runtime.resources import check_gpu
from fedbench.runtime.supervisor import SpoiledError, Supervisor
from fedbench.state import StateStore
from fedbench.training.workspace import Workspace

#: Enough for 32 clients; it bounds the memory of NPZ data, which cannot be mapped.
_CACHED_SHARDS = 64


class Worker:
    """Keeps what is slow to build. Nothing that it keeps depends on which clients it has run.

    Args:
        experiment: the run.
        device: where it computes.
        share: what falls to it of a round and of its GPU, which sets its lanes. None if it gets
            one message at a time.
        failure: why the worker that it replaces gave up replay.
    """

    def __init__(
        self, experiment: Experiment, device: str, share: Share | None = None, failure: str = ""
    ) -> None:
        if device.startswith("cuda"):
            check_gpu(torch.device(device))
        require_code(experiment.job, experiment.code)
        self._job, self._federation = experiment.job, experiment.federation
        self._workspace = Workspace(experiment.model().to(device), fast=experiment.folds)
        self._supervisor = Supervisor(experiment, self._workspace, share, failure)
        self._warnings = WarningCollector()
        self._build = experiment.model
        self._shard = lru_cache(_CACHED_SHARDS)(self._federation.shard)
        self._validation = cache(self._federation.validation)
        self._pooled = cache(self._federation.pooled)

    def start(self) -> int:
        """Take the self-test, if it is still due. Return how many clients it serves at once."""
        with self._warnings.collecting():
            return self._supervisor.start()

    def answer(
        self,
        method: str,
        client_id: int,
        store: StateStore,
        arrays: list[Array],
        config: dict[str, Scalar],
    ) -> Any:
        """Return what the client's `get_properties`, `fit` or `evaluate` returns.

        The scalars of the last two also carry the worker's `Notice`. Threads may call it at once.
        """

        def work(workspace: Workspace) -> Any:
            client = self.client(client_id, store, workspace)
            if method == "get_properties":
                return client.get_properties(config)
            return getattr(client, method)(arrays, config)

        try:
            with self._warnings.collecting():
                if method == "fit":
                    self._supervisor.start()
                reply = self._supervisor.run(work)
        except SpoiledError:
            raise
        except Exception as error:  # As text, any failure can cross to another process.
            hints = self._warnings.take()
            raise RunError("\nwarning: ".join([cause_of(error), *hints])) from error
        if method != "get_properties":
            self.notice().put_into(reply[-1])
        return reply

    def notice(self) -> Notice:
        """Say how it takes steps, with the warnings that it has not yet passed on."""
        return self._supervisor.notice().model_copy(update={"warnings": self._warnings.take()})

    def close(self) -> None:
        """End its lanes."""
        self._supervisor.close()

    @cached_property
    def _global_test(self) -> Samples | None:
        if self._job.run.global_test == "pooled":
            return self._federation.pooled("test")
        return self._federation.global_test() if self._job.run.global_test == "file" else None

    def client(
        self, client_id: int, store: StateStore, workspace: Workspace | None = None
    ) -> Client:
        """Build a client, for one message."""
        train, test = self._shard(client_id, "train"), self._shard(client_id, "test")
        is_target = client_id == self._federation.manifest.target
        validation = self._validation() if is_target else None
        data = ClientData(train, test, self._global_test, is_target, validation)
        options, workspace = dict(self._job.client), workspace or self._workspace
        client = self._job.method.client(client_id, workspace, data, store=store, **options)
        client.build = self._build
        if client.pools_data:
            client.pooled = self._pooled
        return client


class WorkerClient(NumPyClient):
    """One client as Flower sees it, whose messages a worker answers."""

    def __init__(self, worker: Worker, client_id: int, store: StateStore) -> None:
        self._worker, self._who = worker, (client_id, store)

    def get_properties(self, config: dict[str, Scalar]) -> Any:
        """Pass the message on."""
        return self._worker.answer("get_properties", *self._who, [], config)

    def fit(self, parameters: list[Array], config: dict[str, Scalar]) -> Any:
        """Pass the message on."""
        return self._worker.answer("fit", *self._who, parameters, config)

    def evaluate(self, parameters: list[Array], config: dict[str, Scalar]) -> Any:
        """Pass the message on."""
        return self._worker.answer("evaluate", *self._who, parameters, config)


def cause_of(error: BaseException) -> str:
    """Say what went wrong: in a line if it is the run's circumstances, else with the traceback."""
    if isinstance(error, InputError | RunError) or (isinstance(error, OSError) and error.errno):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return (
            "out of memory; lower --workers or --lanes, or start anew with a lower --batch_size. "
            f"{error}"
        )
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error)).rstrip()}"
