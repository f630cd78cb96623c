"""FedROD: FedAvg on the server. The method lies in its client.

The reference benchmark reports its last evaluation inside the loop, one aggregation early. We
evaluate after the last aggregation, like every other method; that figure stays on the curve.
"""

from fedbench.clients.fedrod import FedRODClient
from fedbench.strategies.fedavg import FedAvg

__all__ = ["FedROD"]


class FedROD(FedAvg):
    """A shared, class-balanced model, plus a private residual head on each client."""

    client = FedRODClient
    citation = (
        "Chen and Chao, On Bridging Generic and Personalized Federated Learning for Image "
        "Classification, ICLR 2022"
    )
    scores_initial_model = True
