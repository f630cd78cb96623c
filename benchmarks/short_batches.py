"""Measure what a short last batch does to a model with BatchNorm, on validation samples.

    python -m benchmarks.short_batches [FEDERATION]

Every client ends each pass with a batch of one given size, and 0 stands for no such batch.
FEDERATION adds a row for ResNet18 on those images. `--min_batch_size` was chosen from this table.
"""

import statistics
import sys
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import fedbench
from fedbench.clients import ClientOptions, FedAvgClient
from fedbench.strategies import FedAvg

SIZES = (0, 2, 3, 4, 5, 6, 8)


class ShortOptions(ClientOptions):
    """The size under test."""

    last: int = fedbench.option(0, "the samples in every pass's last batch", ge=0)


class ShortClient(FedAvgClient):
    """Takes the usual full batches, and then a short one."""

    options: ShortOptions

    def batches(self, purpose: str = "shuffle") -> Sequence[Tensor]:
        """Draw the short batch apart, so that the full ones are the same for every size."""
        short = torch.split(self.shuffled("short"), self.options.last or 1)[0]
        return [*super().batches(purpose), short] if self.options.last else super().batches(purpose)


class Short(FedAvg):
    """FedAvg with that client."""

    client = ShortClient


def normalised_mlp(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    """Return an MLP with BatchNorm after each of three layers, as is usual for tables."""
    widths = (torch.Size(input_shape).numel(), 64, 64, 64)
    blocks = (
        nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU()) for inputs in widths[:3]
    )
    return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(widths[-1], num_classes))


def main(federations: list[str]) -> None:
    """Print the mean and the deviation of Local accuracy over the seeds, as rows of Markdown."""
    cases = [
        ("digits", "ResNet18", 0.005, 10),
        ("digits", "benchmarks.short_batches:normalised_mlp", 0.05, 10),
        ("digits", "small-cnn", 0.05, 10),
        *((federation, "ResNet18", 0.005, 3) for federation in federations),
    ]
    print("| Data | Model | Rate | Seeds |", " | ".join(map(str, SIZES)), "|")
    for dataset, model, rate, seeds in cases:
        cells = []
        for size in SIZES:
            scores = [_score(dataset, model, rate, size, seed + 1) for seed in range(seeds)]
            cells.append(f"{statistics.fmean(scores):.1f} ± {statistics.stdev(scores):.1f}")
        print(f"| {dataset} | {model} | {rate} | {seeds} |", " | ".join(cells), "|", flush=True)


def _score(dataset: str, model: str, rate: float, size: int, seed: int) -> float:
    given = {"dataset": dataset, "model": model, "local_learning_rate": rate, "seed": seed}
    given |= {"holdout": 0.2, "rounds": 6, "eval_gap": 100, "runtime": "inline", "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        given |= {"output_root": folder, "data_root": folder, "save_predictors": False}
        result = fedbench.run(**given, algorithm="benchmarks.short_batches:Short", last=size)
    return 100 * (result.metrics["local_test_acc"] or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
