"""FedAvg as the reference benchmark runs it: one process, eager PyTorch, all cores.

It shares no training or evaluation code with fedbench. One kindness to it: the data stays in
memory, where the reference reads its NPZ files again at each use.
"""

import copy
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

from benchmarks.simulators import eager
from benchmarks.simulators.eager import BATCH_SIZE, LEARNING_RATE
from fedbench.data.federation import Federation
from fedbench.data.samples import Samples
from fedbench.runtime.resources import usable_cores


def run(federation: Federation, rounds: int, device: str) -> dict[str, float]:
    """Train for `rounds`, evaluate once, and return the seconds and the Local accuracy."""
    ids = range(federation.manifest.num_clients)
    train = [_dataset(federation.shard(k, "train")) for k in ids]
    test = [_dataset(federation.shard(k, "test")) for k in ids]
    global_test = _dataset(federation.global_test())
    torch.manual_seed(1)
    server = resnet18(num_classes=federation.manifest.num_classes).to(device)
    models = [copy.deepcopy(server) for _ in ids]
    optimizers = [torch.optim.SGD(model.parameters(), LEARNING_RATE) for model in models]
    shares = np.array([len(data) for data in train]) / sum(len(data) for data in train)

    started = time.perf_counter()
    for _ in range(rounds):
        for model, optimizer, data in zip(models, optimizers, train, strict=True):
            model.load_state_dict(server.state_dict())
            model.train()
            for x, y in DataLoader(data, BATCH_SIZE, shuffle=True, drop_last=True):
                loss = cross_entropy(model(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        _average(server, models, shares.tolist())
    correct, trained = 0, time.perf_counter()
    for model, own_train, own_test in zip(models, train, test, strict=True):
        model.load_state_dict(server.state_dict())
        _score(model, DataLoader(own_train, BATCH_SIZE, shuffle=True, drop_last=True), device)
        correct += _score(model, DataLoader(own_test, BATCH_SIZE), device)[0]
        _score(model, DataLoader(global_test, BATCH_SIZE), device)
    return {
        "seconds": time.perf_counter() - started,
        "evaluation": time.perf_counter() - trained,
        "local_test_acc": correct / sum(len(data) for data in test),
    }


def _dataset(samples: Samples) -> TensorDataset:
    return TensorDataset((torch.tensor(samples.x) / 255 - 0.5) / 0.5, torch.tensor(samples.y))


def _average(server: nn.Module, models: list[nn.Module], shares: list[float]) -> None:
    states = [model.state_dict() for model in models]
    for name, tensor in server.state_dict().items():
        if tensor.is_floating_point():
            tensor.zero_()
            for state, share in zip(states, shares, strict=True):
                tensor.add_(state[name], alpha=share)


@torch.no_grad()
def _score(model: nn.Module, loader: DataLoader, device: str) -> tuple[int, float]:
    model.eval()
    correct, loss = 0, 0.0
    for x, y in loader:
        logits, labels = model(x.to(device)), y.to(device)
        correct += int((logits.argmax(1) == labels).sum())
        loss += float(cross_entropy(logits, labels, reduction="sum"))
    return correct, loss


if __name__ == "__main__":
    torch.set_num_threads(usable_cores())
    result = run(eager.federation(sys.argv[1]), eager.ROUNDS, sys.argv[2])
    Path(sys.argv[3]).write_text(json.dumps(result))
