"""GH-LDA's client: report the first two moments of the features, once."""

from fedbench.clients.fedavg import FedAvgClient
from fedbench.messages import Bundle
from fedbench.training.statistics import feature_moments
from fedbench.training.tensors import load_weights, to_tensor

__all__ = ["GHLDAClient"]


class GHLDAClient(FedAvgClient):
    """Sends n_kc, s_kc = Σ h per class, and Q_k = Σ h hᵀ, over all its training samples."""

    predicts_with = "the global backbone, at the end with the fitted head"

    def on_statistics(self, download: Bundle) -> Bundle:
        """Sum the features of the frozen backbone."""
        load_weights(self.model, download["model"])
        train = self.data.train
        moments = feature_moments(self.features(train), to_tensor(train.y), self.num_classes)
        return Bundle(statistics=moments)
