"""MOON: FedAvg, with a model-contrastive term in the clients' loss."""

from fedbench.clients.moon import MOONClient
from fedbench.strategies.stepping import AveragingOptions, SteppingStrategy

__all__ = ["MOON"]


class MOON(SteppingStrategy):
    """Features are drawn to the global model's, and away from the client's last model's."""

    client = MOONClient
    citation = "Li, He and Song, Model-Contrastive Federated Learning, CVPR 2021"
    options: AveragingOptions
