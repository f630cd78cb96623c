"""FedAvg's client: train the whole model on local data, and send it back."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedbench.clients.base import Client
from fedbench.messages import Bundle
from fedbench.predictor import Heads
from fedbench.training.tensors import load_weights, weights_of

__all__ = ["FedAvgClient"]


class FedAvgClient(Client):
    """Local SGD from the global model. Most methods override `loss` and little else."""

    predicts_with = "the global model"

    def on_train(self, download: Bundle) -> Bundle:
        """Run `local_epochs` passes of SGD."""
        load_weights(self.model, download["model"])
        self.train(self.loss, self.sgd("model", self.trainable()), self.options.local_epochs)
        return Bundle(model=weights_of(self.model))

    def trainable(self) -> nn.Module:
        """Return what the optimizer updates."""
        return self.model

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the mean cross-entropy of a batch."""
        return cross_entropy(self.model(x), y)

    def predictor(self, download: Bundle) -> Heads:
        """Predict with the global model."""
        load_weights(self.model, download["model"])
        return Heads(self.model.head)
