"""A run in this process that keeps everything in memory, and may be cut down to a few samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.common import FitIns, Parameters

import fedbench
from fedbench.clients.base import Client
from fedbench.core.messages import Array, Bundle, Key, Scalar
from fedbench.data.federation import Federation, Split
from fedbench.data.samples import Samples
from fedbench.experiment.experiment import Experiment
from fedbench.protocol.exchange import Exchange
from fedbench.protocol.parameters import ArrayParameters, arrays_of
from fedbench.runtime.transport import DirectTransport
from fedbench.runtime.worker import Answer, Kind, Worker

#: What a strategy's `run_id` is here. The tags in the clients' messages begin with it.
RUN_ID = "rehearsal"
#: Layers are seldom 7 wide, so a batch and a feature axis that are mixed up will not fit by chance.
_CLIENTS, _BATCH_SIZE, _TEST_SAMPLES = 3, 7, 9


@dataclass(frozen=True)
class Excerpt(Federation):
    """A few samples of a few of another federation's clients, which keep their ids."""

    whole: Federation
    clients: tuple[int, ...]
    train_samples: int
    #: Whether the training labels are replaced, so that these few samples have every class.
    every_class: bool

    def shard(self, client_id: int, split: Split) -> Samples:
        """Return evenly spaced samples of a client's set."""
        samples = self.whole.shard(client_id, split)
        if split == "test":
            return _spaced(samples, min(len(samples), _TEST_SAMPLES))
        if not self.every_class:
            return _spaced(samples, min(len(samples), self.train_samples))
        classes, position = self.manifest.num_classes, self.clients.index(client_id)
        count = max(self.train_samples, math.ceil(2 * classes / len(self.clients)))
        labels = (position * count + np.arange(count)) // 2 % classes
        return replace(_spaced(samples, count), y=labels)

    def global_test(self) -> Samples:
        """Return a few samples of the global test set."""
        samples = self.whole.global_test()
        return _spaced(samples, min(len(samples), _TEST_SAMPLES))

    def validation(self) -> Samples | None:
        """Return a few of the target's validation samples, if it has any."""
        samples = self.whole.validation()
        return samples and _spaced(samples, min(len(samples), _TEST_SAMPLES))

    def pooled(self, split: Split = "train") -> Samples:
        """Return the samples of all its clients."""
        return Samples.joined([self.shard(k, split) for k in self.clients])


def _spaced(samples: Samples, count: int) -> Samples:
    return samples.take(np.arange(count) * len(samples) // max(count, 1))


def cut_down(experiment: Experiment) -> Experiment:
    """Return the experiment with its three largest clients, each of which takes two steps."""
    job, whole = experiment.job, experiment.federation
    manifest, batch_size = whole.manifest, min(job.client.batch_size, _BATCH_SIZE)
    sizes = [sum(counts) for counts in manifest.train_counts]
    training = range(len(sizes) - job.strategy.new_clients)
    order = sorted(training, key=lambda k: (k != manifest.target, -sizes[k]))
    smaller: dict[str, Any] = {
        "batch_size": batch_size,
        "local_epochs": min(job.client.local_epochs, 1),
    }
    smaller["target_batch_size"] = min(job.client.target_batch_size or batch_size, batch_size)
    smaller["new_client_epochs"] = min(job.strategy.new_client_epochs, 1)
    if job.strategy.is_private:  # No round may be empty, and no accountant is needed.
        smaller |= {"join_ratio": 1.0, "dp_noise": 0.0, "dp_epsilon": None}
    one_new = range(len(training), len(sizes))[:1]
    clients, samples = (*sorted(order[:_CLIENTS]), *one_new), 2 * _BATCH_SIZE
    excerpt = Excerpt(whole.path, manifest, whole, clients, samples, job.method.needs_every_class)
    return replace(experiment, job=job.with_values(smaller), federation=excerpt)


def read_only(array: Array) -> Array:
    """Return a view that NumPy refuses to change, like an array in Ray's object store."""
    view = array.view()
    view.flags.writeable = False
    return view


class _MemoryStore(dict[tuple[int, str], Bundle]):
    def load(self, client_id: int, tag: str) -> Bundle:
        return self[client_id, tag]

    def save(self, client_id: int, tag: str, state: Bundle, keep: set[str]) -> None:
        for old in [key for key in self if key[0] == client_id and key[1] not in keep]:
            del self[old]
        self[client_id, tag] = state


class Miniature(DirectTransport):
    """A strategy and its clients, on the CPU. Their errors arrive as they were raised."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.federation.manifest.num_clients, concurrency=1)
        self.experiment, self.model = experiment, experiment.model(with_backbone=True)
        self.strategy = experiment.strategy(self.model)
        self.method = self.strategy.strategy
        self.method.run_id = RUN_ID
        self._worker, self._store = Worker(experiment, "cpu"), _MemoryStore()
        self.parameters = self.strategy.initialize_parameters(self.manager)
        if isinstance(excerpt := experiment.federation, Excerpt):
            self._confine([k for k in excerpt.clients if k < self.method.num_clients])

    def _confine(self, clients: Sequence[int]) -> None:
        """Let the same few clients stand in for whichever ones the strategy chooses."""
        choose, target = self.method.participants, self.experiment.federation.manifest.target

        def participants(exchange: Exchange) -> Sequence[int]:
            chosen = [*choose(exchange)]
            sources = [k for k in clients if k != target][: len({*chosen} - {target})]
            return sorted(sources + [k for k in chosen if k == target])

        vars(self.method)["participants"] = participants
        harder = self.method.harder
        harder.new_clients = harder.new_clients[:1]
        if harder.attackers:
            harder.attackers = {*[k for k in clients if k != target][1:2]}

    def train(self, server_round: int) -> None:
        """Carry out the exchange of Flower's round `server_round`."""
        if calls := self.strategy.configure_fit(server_round, self.parameters, self.manager):
            results = [(node, node.fit(ins, None, server_round)) for node, ins in calls]
            self.aggregate(server_round, results)

    def aggregate(self, server_round: int, results: list[Any]) -> None:
        """Pass the clients' replies to the strategy."""
        self.parameters, _ = self.strategy.aggregate_fit(server_round, results, [])

    def evaluate(self, server_round: int) -> None:
        """Carry out the evaluation that is due after this round, and ask for one predictor."""
        calls = self.strategy.configure_evaluate(server_round, self.parameters, self.manager)
        results = [(node, node.evaluate(ins, None, server_round)) for node, ins in calls]
        self.strategy.aggregate_evaluate(server_round, results, [])
        if self.experiment.job.run.save_predictors:
            node, ins = calls[0]
            node.fit(FitIns(ins.parameters, ins.config), None, server_round)

    def call(
        self, kind: Kind, client_id: int, parameters: Parameters, config: dict[str, Scalar]
    ) -> tuple[Answer, Parameters]:
        """Answer one message. Only a client that takes part is built."""
        if kind == "get_properties":
            answer = Answer([], 0, self._properties(client_id))
        else:
            arrays = [read_only(array.copy()) for array in arrays_of(parameters)]
            answer = self.answer(kind, client_id, arrays, config)
        return answer, ArrayParameters.of(answer.arrays)

    def answer(
        self, kind: Kind, client_id: int, arrays: list[Array], config: dict[str, Scalar]
    ) -> Answer:
        """Let a new client fit or evaluate."""
        client = self.client(client_id)
        if kind == "fit":
            return Answer(*client.fit(arrays, config))
        loss, num_samples, scalars = client.evaluate(arrays, config)
        return Answer([], num_samples, scalars, loss)

    def client(self, client_id: int) -> Client:
        """Build a client, for one message."""
        return self._worker.client(client_id, self._store)

    def _properties(self, client_id: int) -> dict[str, Scalar]:
        manifest = self.experiment.federation.manifest
        return {
            Key.VERSION: fedbench.__version__,
            Key.FROZEN: self.model.frozen_checksum or 0.0,
            "client_id": client_id,
            "num_samples": sum(manifest.train_counts[client_id]),
            "is_target": client_id == manifest.target,
        }
