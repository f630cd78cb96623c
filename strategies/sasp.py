"""SASP's server: FedGRC's multilayer metric synthesis (MMS), as a head method for any backbone.

"Is High Local Accuracy Enough? Geometric Consensus with Support-Adaptive Statistical
Personalization for Federated Learning", Lin, Qi, Shi and Li. https://arxiv.org/abs/2610.31133

**A reconstruction**: see `fedgrc`. The D features h of each of the n samples come in blocks, one
for each layer. A block's scale is the root of its mean squared length.

    scatter = (Σ h hᵀ − Σ_c counts_c means_c means_cᵀ) / n, with each block divided by its scale
    metric  = scatter + ridge_factor · (tr scatter / D) I
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedbench import Arrays, Options, option
from fedbench.clients.sasp import SASPClient
from fedbench.strategies import HeadOptions, HeadStrategy, Reply, pooled_means, total


def synthesise_metric(replies: Sequence[Reply], ridge_factor: float) -> Arrays:
    """Return the class means, the blocks' widths and scales, and the metric's Cholesky factor."""
    moments, widths = total(replies, "statistics"), replies[0].upload["blocks"]["widths"].copy()
    counts, means = moments["counts"], pooled_means(moments["counts"], moments["sums"])
    scatter = (moments["gram"] - (counts * means.T) @ means) / counts.sum()
    blocks = np.split(moments["gram"].diagonal() / counts.sum(), widths.cumsum()[:-1])
    scales = np.sqrt(np.maximum([block.sum() for block in blocks], 1e-12))
    scatter /= np.outer(scales.repeat(widths), scales.repeat(widths))
    metric = scatter + ridge_factor * max(scatter.diagonal().mean(), 1e-12) * np.eye(len(scatter))
    cholesky = np.linalg.cholesky(metric)
    return {"means": means, "widths": widths, "scales": scales, "cholesky": cholesky}


class MetricOptions(Options):
    """The option of multilayer metric synthesis, which FedGRC and SASP share."""

    mms_ridge_factor: float = option(
        0.1,
        "the metric's ridge, relative to the features' mean variance",
        gt=0,
        search=(0.001, 1),
        affects_backbone=False,
    )


class MetricHeadOptions(MetricOptions, HeadOptions):
    """The server's options in SASP."""


class SASP(HeadStrategy):
    """FedGRC's MMS + SASP heads on a frozen backbone: one metric, and each client's own means."""

    client = SASPClient
    citation: ClassVar[str] = (
        "Lin, Qi, Shi and Li, Is High Local Accuracy Enough? Geometric Consensus with "
        "Support-Adaptive Statistical Personalization for Federated Learning, arXiv:2610.31133"
    )
    family = "head"
    ignores = ("grc_feature_batch_size", "head_seed")
    caveat: ClassVar[str] = (
        "a reconstruction from FedGRC's abstract and README: we could obtain neither the paper's"
        " full text nor its code, so this is not the authors' result. Its design was chosen on"
        " validation data (Fashion-MNIST), whereas the baselines' defaults are their"
        " published settings"
    )
    needs_every_class = True
    options: MetricHeadOptions

    def after_statistics(self, replies: Sequence[Reply]) -> None:
        """Build the shared metric, from which each client computes its own head."""
        self.state["metric"] = synthesise_metric(replies, self.options.mms_ridge_factor)
