"""FedETF's client: a projection W, b and a scale s in front of a fixed frame V.

    z = s · unit(W f + b)ᵀ V        L = CE(z + log max(n, 1), y)

At the end it trains one more round, then alternates between V and the projection on CE(z, y).
BatchNorm stays in training mode throughout, so each client ends with a backbone of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize

from fedbench.clients.backbone import BackboneClient
from fedbench.clients.base import private
from fedbench.clients.options import ClientOptions, default
from fedbench.config import option
from fedbench.heads import Head, Heads
from fedbench.messages import Bundle
from fedbench.training.sgd import SGD

__all__ = ["FedETFClient"]


@dataclass(frozen=True, eq=False)
class ProjectedFrame(Head):
    """z. The frame [C, C] has one column a class."""

    projection: Tensor
    bias: Tensor
    scale: Tensor
    frame: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits."""
        return self.scale * normalize(linear(features, self.projection, self.bias)) @ self.frame


class FedETFOptions(ClientOptions):
    """FedETF's final personalisation, and its defaults for SGD."""

    etf_personalization_rounds: int = option(20, "alternations in the personalisation", ge=0)
    etf_personalization_inner_steps: int = option(3, "passes in each half of one", ge=0)
    etf_proto_lr: float = option(0.1, "the rate for the frame", ge=0)
    etf_proj_lr: float = option(0.05, "the rate for the projection", ge=0)
    momentum: float = default("momentum", 0.9)
    weight_decay: float = default("weight_decay", 5e-4)


class FedETFClient(BackboneClient):
    """Predicts with the global model until it has personalised."""

    predicts_with = "the client's own fine-tuned model"
    options: FedETFOptions

    @private
    def personalised(self) -> nn.Module:
        """The backbone and the head, as the last phase leaves them."""
        return self.shared

    def trainable(self) -> Iterable[Tensor]:
        """Leave the frame out."""
        return [p for p in self.shared.parameters() if p is not self.head["frame"]]

    def logits(self, x: Tensor) -> Tensor:
        """Return z."""
        return ProjectedFrame(**self.head)(self.model.base(x))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the balanced softmax loss."""
        return cross_entropy(self.logits(x) + self.counts.clamp_min(1).log(), y)

    def on_personalise(self, download: Bundle) -> Bundle:
        """Fine-tune the last global model, and keep it."""
        self.receive(download)
        self.shared, options, head = self.personalised, self.options, self.head
        self.local_update(download)
        for _ in range(options.etf_personalization_rounds):
            for optimizer in (
                SGD([head["frame"]], options.etf_proto_lr),
                SGD(
                    [head["projection"], head["bias"]],
                    options.etf_proj_lr,
                    momentum=0.9,
                    decay=5e-4,
                ),
            ):
                self.train(
                    lambda x, y: cross_entropy(self.logits(x), y),
                    optimizer,
                    options.etf_personalization_inner_steps,
                )
        return Bundle()

    def predictor(self, download: Bundle) -> Heads:
        """Use the same model on both test sets, without the offset."""
        self.receive(download)
        if download.scalars["personalised"]:
            self.shared = self.personalised
        return Heads(ProjectedFrame(**self.head))
