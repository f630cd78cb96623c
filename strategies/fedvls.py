"""FedVLS: FedAvg on the server. The method lies in its client."""

from fedbench.clients.fedvls import FedVLSClient
from fedbench.strategies.fedavg import FedAvg

__all__ = ["FedVLS"]


class FedVLS(FedAvg):
    """One shared model, which each client distils on the classes that it lacks."""

    client = FedVLSClient
    citation = "Guo et al., Exploring Vacant Classes in Label-Skewed Federated Learning, AAAI 2025"
    scores_initial_model = True
