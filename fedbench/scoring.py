"""Score one client's predictor on its three sets."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedbench.data.samples import ClientData, Samples
from fedbench.errors import RunError
from fedbench.heads import Head, Heads
from fedbench.messages import Array, Arrays
from fedbench.training.tensors import to_array, to_tensor
from fedbench.training.workspace import Extractor


def score(
    heads: Heads, extract: Extractor, data: ClientData, num_classes: int
) -> tuple[float, Arrays]:
    """Return the mean training loss, and this client's row of each table in `metrics.Counts`."""

    def logits(head: Head | None, samples: Samples) -> Tensor:
        values = extract.logits(head or heads.local, samples, remember=samples is data.global_test)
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

    labels = to_tensor(data.train.y).to(torch.int64)
    loss = cross_entropy(logits(heads.train_loss, data.train).double(), labels)
    local = tally(heads.local, data.test)
    shared = local
    if data.global_test is not None:
        shared = tally(heads.global_test, data.global_test)
    return float(loss), {
        "train": data.train.label_counts(num_classes),
        "local_correct": local[0],
        "local_total": local[1],
        "global_correct": shared[0],
        "global_total": shared[1],
    }
