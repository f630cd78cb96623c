"""A client's predictor, as heads over its backbone's features, and how it is scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedbench.data.samples import ClientData, Samples
from fedbench.errors import RunError
from fedbench.messages import Array, Arrays
from fedbench.training.tensors import to_array, to_tensor
from fedbench.training.workspace import Extractor

#: Maps the features [n, d] of a whole set, in stored order, to logits [n, C]. It sees the set at
#: once, so it may depend on the order or on batches.
Head = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Heads:
    """The head for the local test set, and those for the other sets if they differ from it."""

    local: Head
    global_test: Head | None = None
    train_loss: Head | None = None


@torch.no_grad()
def score(
    heads: Heads, extract: Extractor, data: ClientData, num_classes: int
) -> tuple[float, Arrays]:
    """Return the mean training loss, and this client's row of each table in `metrics.Counts`."""

    def logits(head: Head | None, samples: Samples) -> Tensor:
        values = (head or heads.local)(extract(samples)).cpu()
        # −∞ is how a head rules a class out, so only the winning logit must be finite.
        if not values.amax(1).isfinite().all():
            raise RunError("the predictor's logits are not finite")
        return values

    def tally(head: Head | None, samples: Samples) -> tuple[Array, Array]:
        total = samples.label_counts(num_classes)
        if not len(samples):
            return total, total
        hits = to_array(logits(head, samples).argmax(1)) == samples.y
        return np.bincount(samples.y[hits], minlength=num_classes), total

    local = tally(heads.local, data.test)
    shared = local if data.global_test is None else tally(heads.global_test, data.global_test)
    labels = to_tensor(data.train.y).long()
    loss = cross_entropy(logits(heads.train_loss, data.train).double(), labels)
    return float(loss), {
        "train": data.train.label_counts(num_classes),
        "local_correct": local[0],
        "local_total": local[1],
        "global_correct": shared[0],
        "global_total": shared[1],
    }
