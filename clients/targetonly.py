"""TargetOnly's client: the target trains a model of its own, and sends nothing."""

from fedbench.clients.adapting import AdaptingOptions
from fedbench.clients.local import LocalClient

__all__ = ["TargetOnlyClient"]


class TargetOnlyClient(LocalClient):
    """Local's client, with the defaults of domain adaptation."""

    options: AdaptingOptions
