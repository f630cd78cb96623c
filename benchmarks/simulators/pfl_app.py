"""pfl's own FedAvg, under `torchrun`. It needs `pip install pfl`.

pfl averages parameters alone, so each process keeps its own BatchNorm statistics.
"""

import sys
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.simulators import eager


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = eager.network()

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.inner.train()(x), y.long())

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, float]:
        """Spare it the evaluation that it makes in its first round."""
        return {}


def main(path: str) -> None:
    """Simulate."""
    torch.set_num_threads(1)
    clients = eager.federation(path).manifest.num_clients
    sizes = {k: len(eager.tensors(path, k, "train")[1]) for k in range(clients)}

    def shuffled(k: int) -> Dataset:
        order = torch.randperm(sizes[k])[: sizes[k] - sizes[k] % eager.BATCH_SIZE]
        return Dataset([column[order] for column in eager.tensors(path, k, "train")])

    network = _Network()
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    data = FederatedDataset(shuffled, get_user_sampler("minimize_reuse", [*sizes]), sizes)
    started = time.perf_counter()
    FederatedAveraging().run(
        NNAlgorithmParams(eager.ROUNDS, eager.ROUNDS, clients, 0),
        SimulatedBackend(data, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=eager.LEARNING_RATE,
            local_batch_size=eager.BATCH_SIZE,
        ),
        NNEvalHyperParams(local_batch_size=None),
    )
    if torch.distributed.get_rank() == 0:
        accuracy = eager.evaluate(network.inner, path)
        eager.report(time.perf_counter() - started, accuracy)


if __name__ == "__main__":
    main(sys.argv[1])
