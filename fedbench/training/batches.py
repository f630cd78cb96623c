"""Sets of rows on a device, served by index."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedbench.data.samples import Samples
from fedbench.training.tensors import to_tensor


class Rows:
    """Tensors of equal length, such as features and labels, that are indexed together."""

    def __init__(self, *columns: Tensor) -> None:
        self.columns, self.device = columns, columns[0].device

    def __getitem__(self, index: Tensor | slice) -> tuple[Tensor, ...]:
        return tuple(column[index] for column in self.columns)


class Resident(Rows):
    """Samples, and any more columns, on a device. Raw inputs are normalised a batch at a time."""

    def __init__(
        self, samples: Samples, device: torch.device, dtype: torch.dtype, *more: Tensor
    ) -> None:
        x, y = to_tensor(samples.x), to_tensor(samples.y).long()
        super().__init__(*(column.to(device) for column in (x, y, *more)))
        self._dtype = dtype
        self._normalisation: tuple[float, Tensor, Tensor] | None = None
        if (given := samples.normalisation) is not None and not x.is_floating_point():
            moments = torch.tensor([given.mean, given.std], dtype=dtype).to(device)
            self._normalisation = given.scale, moments[0, :, None, None], moments[1, :, None, None]

    def __getitem__(self, index: Tensor | slice) -> tuple[Tensor, ...]:
        x, *rest = super().__getitem__(index)
        x = x.to(self._dtype)
        if self._normalisation is not None:
            scale, mean, std = self._normalisation
            x = (x / scale - mean) / std
        return x, *rest


def cut(order: Tensor, batch_size: int, shortest: int = 1) -> Sequence[Tensor]:
    """Cut `order` into batches, leaving out a last one of fewer than `shortest` samples."""
    return [batch for batch in torch.split(order, batch_size) if len(batch) >= shortest]


def on_device(batches: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Move a whole pass of indices at once: each copy makes the host wait for a GPU."""
    sizes = [len(batch) for batch in batches]
    return torch.split(torch.cat(list(batches)).to(device), sizes) if batches else []
