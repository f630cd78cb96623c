"""FedGRC's client: consensus-guided representation learning. **A reconstruction.**

The consensus gives each valid class a direction p_c and a radius R_c. With r = ‖h‖ + ε, the offset
a_c = β ln((n_c + 1) / (n + C)) and a ramp ω:

    ℓ_cls = CE(A(h) + a, y)
    ℓ_dir = CE over the valid classes of (h·p_c / (r τ) + a_c)
    ℓ_rad = (ln r − ln(max(R_y, r_min) + ε))²
    L     = batch mean of  ℓ_cls + ω · [y is valid] · (λ_dir ℓ_dir + λ_rad ℓ_rad)
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedbench.clients.sasp import SASPClient, SASPOptions
from fedbench.config import Options, option
from fedbench.messages import Bundle
from fedbench.training.statistics import class_sums
from fedbench.training.tensors import to_array

__all__ = ["FedGRCClient"]


class NormGuard(Options):
    """What both halves of FedGRC read."""

    cgrl_eps_r: float = option(1e-6, "ε: added to norms", gt=0)


class CGRLOptions(NormGuard, SASPOptions):
    """Consensus-guided representation learning. The flags are the authors'; their roles, ours."""

    cgrl_lambda_dir: float = option(
        1.0, "λ_dir: the weight of the direction loss", ge=0, search=(0.1, 10)
    )
    cgrl_lambda_rad: float = option(
        1.0, "λ_rad: the weight of the radius loss", ge=0, search=(0.1, 10)
    )
    cgrl_beta: float = option(1.0, "β: the strength of the label-prior correction", ge=0)
    cgrl_temperature: float = option(0.1, "τ: the temperature of the cosines", gt=0)
    cgrl_warmup: int = option(50, "rounds over which ω ramps up to 1", ge=1)
    cgrl_rmin: float = option(0.001, "r_min: the floor of a target radius", ge=0)


class FedGRCClient(SASPClient):
    """Sends the model, and per class n_c, Σ h/(‖h‖ + ε) and Σ ‖h‖ under the trained model."""

    options: CGRLOptions

    def local_update(self, download: Bundle) -> Bundle:
        """Train toward the consensus, then measure."""
        o, consensus = self.options, download["consensus"]
        self.directions, self.valid = (
            self.tensor(consensus["directions"]),
            self.tensor(consensus["valid"]),
        )
        self.log_radii = (
            self.tensor(consensus["radii"]).clamp_min(o.cgrl_rmin) + o.cgrl_eps_r
        ).log()
        self.offset = o.cgrl_beta * ((self.counts + 1) / (self.counts + 1).sum()).log()
        self.ramp = min(1, (self.step + 1) / o.cgrl_warmup) if consensus["valid"].any() else 0
        super().local_update(download)

        h = self.features().double()
        norms = h.norm(dim=1)
        counts, units = class_sums(
            h / (norms[:, None] + o.cgrl_eps_r), self.labels, self.num_classes
        )
        lengths = class_sums(norms, self.labels, self.num_classes)[1]
        sums = {"counts": counts, "units": units, "lengths": lengths}
        return Bundle(geometry={name: to_array(tensor) for name, tensor in sums.items()})

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Return L."""
        o, h = self.options, self.model.base(x)
        classification = cross_entropy(self.model.head(h) + self.offset, y)
        if not self.ramp:
            return classification
        r, valid = h.norm(dim=1) + o.cgrl_eps_r, self.valid[y]
        cosines = h @ self.directions.T / (r[:, None] * o.cgrl_temperature)
        # log 0 = −∞ leaves the invalid classes out; the label −100 is ignored.
        logits, labels = cosines + self.offset + self.valid.log(), torch.where(valid > 0, y, -100)
        direction = cross_entropy(logits, labels, reduction="none")
        radius = valid * (r.log() - self.log_radii[y]).square()
        guidance: Tensor = o.cgrl_lambda_dir * direction + o.cgrl_lambda_rad * radius
        return classification + self.ramp * guidance.mean()
