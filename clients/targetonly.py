"""TargetOnly's client: the target trains a model of its own, and sends nothing."""

from fedbench.clients.adapting import AdaptingOptions
from fedbench.clients.local import LocalClient
from fedbench.clients.options import default

__all__ = ["TargetOnlyClient"]


class TargetOnlyOptions(AdaptingOptions):
    """No source trains, so there is no use in searching their rate."""

    local_learning_rate: float = default("local_learning_rate", 0.01, search=None)


class TargetOnlyClient(LocalClient):
    """Local's client, with the defaults of domain adaptation."""

    options: TargetOnlyOptions
