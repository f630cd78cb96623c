"""Other readings of FedGRC. Each differs from ours in the one choice that it names."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from fedbench.clients.fedgrc import CGRLOptions, FedGRCClient
from fedbench.clients.sasp import SASPClient, SASPOptions
from fedbench.config import option
from fedbench.messages import Arrays, Bundle
from fedbench.strategies.fedgrc import FedGRC
from fedbench.strategies.replies import Reply, total
from fedbench.strategies.sasp import SASP, MetricHeadOptions
from fedbench.training.loop import Loss
from fedbench.training.statistics import class_sums
from fedbench.training.tensors import to_array

Reading = Literal[
    "ours",
    "prior-in-classifier",
    "prior-in-direction",
    "beta-threshold",
    "beta-weight",
    "plus-cosine",
    "cosine",
    "contrastive",
    "one-radius",
    "relative-radius",
    "equal-clients",
    "received-features",
    "training-features",
]


class _TrainingOptions(CGRLOptions):
    reading: Reading = option("ours", "what differs in CGRL")


class _TrainingClient(FedGRCClient):
    options: _TrainingOptions

    def local_update(self, download: Bundle) -> Bundle:
        reading, consensus = self.options.reading, download["consensus"]
        if reading == "one-radius" and (valid := consensus["valid"]).any():
            radii = np.full(len(valid), consensus["radii"][valid].mean())
            download = Bundle(download.scalars, consensus=consensus | {"radii": radii})
        self._seen = [(self.features(), self.labels)] if reading == "received-features" else []
        upload = super().local_update(download)
        if self._seen:  # The study has one local epoch, so these are the last epoch's.
            h, y = (torch.cat(column).cpu() for column in zip(*self._seen, strict=True))
            norms, c = h.double().norm(dim=1), self.num_classes
            n, units = class_sums(h / (norms[:, None] + self.options.cgrl_eps_r), y, c)
            sums = {"counts": n, "units": units, "lengths": class_sums(norms, y, c)[1]}
            upload["geometry"] = {name: to_array(tensor) for name, tensor in sums.items()}
        if reading == "equal-clients":
            own = upload["geometry"]
            upload["geometry"] = {k: (a.T / own["counts"].clip(1)).T for k, a in own.items()}
        return upload

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        o, h = self.options, self.model.base(x)
        if o.reading == "training-features":
            self._seen.append((h.detach(), y))
        no_prior = o.reading in ("beta-threshold", "beta-weight")  # β is 1 in the study.
        in_classifier = not no_prior and o.reading != "prior-in-direction"
        in_direction = not no_prior and o.reading != "prior-in-classifier"
        classification = cross_entropy(self.model.head(h) + in_classifier * self.offset, y)
        if not self.ramp:
            return classification
        r = h.norm(dim=1) + o.cgrl_eps_r
        direction = self._direction(h / r[:, None], y, in_direction * self.offset)
        gap = r.log() - self.log_radii[y]
        losses: dict[str, Loss] = {
            "beta-threshold": lambda: smooth_l1_loss(gap, 0 * gap.detach(), reduction="none"),
            "relative-radius": lambda: gap.expm1().square(),
        }
        radius = losses.get(o.reading, gap.square)()
        guidance = o.cgrl_lambda_dir * direction + o.cgrl_lambda_rad * radius
        return classification + self.ramp * (self.valid[y] * guidance).mean()

    def _direction(self, unit: Tensor, y: Tensor, offset: Tensor) -> Tensor:
        o, cosines = self.options, unit @ self.directions.T
        pull = 1 - cosines.gather(1, y[:, None])[:, 0]
        logits = cosines / o.cgrl_temperature + offset - 1e9 * (1 - self.valid)
        if o.reading == "contrastive":  # The batch's other samples stand beside the anchors.
            itself = torch.eye(len(y), device=y.device)
            others = unit @ unit.T / o.cgrl_temperature - 1e9 * itself
            classes = torch.arange(self.num_classes, device=y.device)
            like = torch.cat([y[:, None] == classes, (y[:, None] == y) * (1 - itself)], 1)
            shares = like / like.sum(1, keepdim=True)
            return cross_entropy(torch.cat([logits, others], 1), shares, reduction="none")
        softmax = cross_entropy(logits, y, reduction="none")
        return {"cosine": pull, "plus-cosine": softmax + pull}.get(o.reading, softmax)


class Training(FedGRC):
    """Another CGRL."""

    client = _TrainingClient


class _HeadOptions(SASPOptions):
    prior: Literal["ours", "light", "federation"] = option("ours", "∝ n + m₀, n + m₀/C, or N_c")
    leave_out: bool = option(False, "the shared mean leaves the client's own samples out")


class _HeadClient(SASPClient):
    options: _HeadOptions

    def means(self, n: Tensor, sums: Tensor, shared: dict[str, Tensor]) -> Tensor:
        if self.options.leave_out:
            rest = (shared["counts"] - n)[:, None]
            theirs = (shared["counts"][:, None] * shared["means"] - sums) / rest
            shared = shared | {"means": torch.where(rest > 0, theirs, shared["means"])}
        return super().means(n, sums, shared)

    def support(self, n: Tensor, shared: dict[str, Tensor]) -> Tensor:
        kinds = {"light": n + self.options.sasp_m0 / len(n), "federation": shared["counts"]}
        return kinds.get(self.options.prior, super().support(n, shared))


class _ScaleOptions(MetricHeadOptions):
    scales: Literal["ours", "rms", "dimension", "none"] = option("ours", "what MMS divides by")


class Head(SASP):
    """Another MMS or SASP."""

    client = _HeadClient
    options: _ScaleOptions

    def after_statistics(self, replies: Sequence[Reply]) -> None:
        """Build the metric, and add the federation's counts."""
        super().after_statistics(replies)
        moments, metric = total(replies, "statistics"), self.state["metric"]
        if self.options.scales != "ours":
            metric = self._rescaled(metric, moments)
        self.state["metric"] = metric | {"counts": moments["counts"]}

    def _rescaled(self, metric: Arrays, moments: Arrays) -> Arrays:
        counts, means, widths = moments["counts"], metric["means"], metric["widths"]
        scatter = (moments["gram"] - (counts * means.T) @ means) / counts.sum()
        blocks = np.split(moments["gram"].diagonal() / counts.sum(), widths.cumsum()[:-1])
        variances = {
            "rms": np.repeat([block.sum() for block in blocks], widths),
            "dimension": scatter.diagonal(),
            "none": np.ones(len(scatter)),
        }
        scales = np.sqrt(variances[self.options.scales].clip(1e-12))
        scatter = scatter / np.outer(scales, scales)
        ridge = self.options.mms_ridge_factor * scatter.diagonal().mean() * np.eye(len(scatter))
        return {
            "means": means,
            "widths": np.ones(len(scales), int),
            "scales": scales,
            "cholesky": np.linalg.cholesky(scatter + ridge),
        }
