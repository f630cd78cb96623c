"""What one process keeps between messages: a resident model, and features already computed."""

import copy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedbench.data.samples import Samples
from fedbench.models.fast.folding import fold
from fedbench.models.model import Model
from fedbench.training.batches import Resident

#: Fixed, because the batch size can change the rounding of features.
FEATURE_BATCH = 256


class Extractor:
    """One backbone in evaluation mode. It runs once on each set of samples."""

    def __init__(self, backbone: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._backbone, self._device, self._dtype = backbone, device, dtype
        self._features: WeakKeyDictionary[Samples, Tensor] = WeakKeyDictionary()

    @torch.no_grad()
    def __call__(self, samples: Samples) -> Tensor:
        """Return the features [n, d] of a non-empty set, in stored order. Do not change them."""
        if samples not in self._features:
            data = Resident(samples, self._device, self._dtype)
            starts = range(0, len(samples), FEATURE_BATCH)
            batches = (data[start : start + FEATURE_BATCH][0] for start in starts)
            self._features[samples] = torch.cat([self._backbone(x) for x in batches])
        return self._features[samples]


class Workspace:
    """A model that the clients of one process take turns to use. It holds no client's state."""

    def __init__(self, model: Model, *, fast: bool = False) -> None:
        #: The model as it was given, before any training.
        self.initial = model
        self.model = copy.deepcopy(model)
        weight = next(model.parameters())
        self.device, self.dtype = weight.device, weight.dtype
        self._fast = fast
        self._last: tuple[list[Tensor], Extractor] | None = None

    def extractor(self) -> Extractor:
        """Return an extractor for the backbone as it is now, good until that changes.

        On the fast path, clients whose backbones are equal get the same one, so the global test
        set goes through a shared backbone once.
        """
        if not self._fast:
            return Extractor(self.model.base.eval(), self.device, self.dtype)
        weights = list(self.model.base.state_dict().values())
        if self._last is None or not all(map(torch.equal, weights, self._last[0])):
            extractor = Extractor(fold(self.model.base), self.device, self.dtype)
            self._last = [tensor.clone() for tensor in weights], extractor
        return self._last[1]
