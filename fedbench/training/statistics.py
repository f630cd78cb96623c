"""Sums of features, from which a server can fit a head without seeing a sample."""

import torch
from torch import Tensor

from fedbench.messages import Arrays
from fedbench.training.tensors import to_array


def feature_moments(features: Tensor, labels: Tensor, num_classes: int) -> Arrays:
    """Return per class `counts` [C] and `sums` Σh [C, d], and `gram` Σhhᵀ [d, d], in float64."""
    # On the CPU, because some accelerators have no float64.
    h, y = features.cpu().double(), labels.cpu()
    return {
        "counts": to_array(torch.bincount(y, minlength=num_classes)),
        "sums": to_array(h.new_zeros(num_classes, h.shape[1]).index_add_(0, y, h)),
        "gram": to_array(h.T @ h),
    }
