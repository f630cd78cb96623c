"""What one process keeps between messages: a resident model, and features already computed."""

import copy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedbench.data.samples import Samples
from fedbench.heads import Head
from fedbench.models.fast.folding import fold
from fedbench.models.model import Model, Multilayer
from fedbench.training.batches import Resident

#: Fixed, because the batch size can change the rounding of features.
FEATURE_BATCH = 256


class Extractor:
    """The backbone of `model` in evaluation mode. It runs once on each set of samples."""

    def __init__(
        self, model: Model, *, fast: bool, multilayer: bool, batch_size: int = FEATURE_BATCH
    ) -> None:
        backbone = fold(model.base) if fast else model.base.eval()
        self._backbone = Multilayer(backbone, model.stages) if multilayer else backbone
        self._weight, self._batch_size = model.head.weight, batch_size
        self._features: WeakKeyDictionary[Samples, Tensor] = WeakKeyDictionary()
        self._scored: tuple[Samples, Head, Tensor] | None = None

    @torch.no_grad()
    def __call__(self, samples: Samples) -> Tensor:
        """Return the features [n, d] of a non-empty set, on the CPU. Do not change them."""
        if samples not in self._features:
            data = Resident(samples, self._weight.device, self._weight.dtype)
            starts = range(0, len(samples), self._batch_size)
            batches = (data[start : start + self._batch_size][0] for start in starts)
            self._features[samples] = torch.cat([self._backbone(x) for x in batches]).cpu()
        return self._features[samples]

    @torch.no_grad()
    def logits(self, head: Head, samples: Samples, *, remember: bool = False) -> Tensor:
        """Return a head's logits. With `remember`, an equal head next time costs nothing."""
        head = head.frozen()
        if remember and self._scored is not None and self._scored[:2] == (samples, head):
            return self._scored[2]
        logits = head(self(samples))
        if remember:
            self._scored = samples, head, logits
        return logits


class Workspace:
    """A model that the clients of one process take turns to use. It holds no client's state."""

    def __init__(self, model: Model, *, fast: bool = False) -> None:
        #: The model as it was given, before any training.
        self.initial = model
        self.model = copy.deepcopy(model)
        weight = next(model.parameters())
        self.device, self.dtype = weight.device, weight.dtype
        self._fast = fast
        self._last: tuple[bool, list[Tensor], Extractor] | None = None

    def extractor(self, *, multilayer: bool = False) -> Extractor:
        """Return an extractor for the backbone as it is now, good until that changes.

        On the fast path, clients whose backbones are equal get the same one, so the global test
        set goes through a shared backbone once.
        """
        if not self._fast:
            return Extractor(self.model, fast=False, multilayer=multilayer)
        weights, last = list(self.model.base.state_dict().values()), self._last
        if last is None or last[0] != multilayer or not all(map(torch.equal, weights, last[1])):
            extractor = Extractor(self.model, fast=True, multilayer=multilayer)
            last = self._last = multilayer, [tensor.clone() for tensor in weights], extractor
        return last[2]
