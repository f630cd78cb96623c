"""A set of samples on the device, served by index."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedbench.data.samples import Samples
from fedbench.training.tensors import to_tensor


class Resident:
    """Samples held on a device as they are stored, and normalised a batch at a time."""

    def __init__(self, samples: Samples, device: torch.device, dtype: torch.dtype) -> None:
        self.x = to_tensor(samples.x).to(device)
        self.y = to_tensor(samples.y).to(device, torch.int64)
        self._dtype = dtype
        self._normalisation: tuple[float, Tensor, Tensor] | None = None
        if (given := samples.normalisation) is not None:
            mean, std = torch.tensor([given.mean, given.std], dtype=dtype).to(device)[
                ..., None, None
            ]
            self._normalisation = given.scale, mean, std

    def __getitem__(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        x = self.x[index].to(self._dtype)
        if self._normalisation is not None:
            scale, mean, std = self._normalisation
            x = (x / scale - mean) / std
        return x, self.y[index]


def cut(order: Tensor, batch_size: int, shortest: int) -> Sequence[Tensor]:
    """Cut `order` into batches, leaving out a last one of fewer than `shortest` samples."""
    return [batch for batch in torch.split(order, batch_size) if len(batch) >= shortest]
