"""TargetOnly, a yardstick for domain adaptation: what the target reaches without the sources."""

from fedbench.clients.targetonly import TargetOnlyClient
from fedbench.messages import TRAIN
from fedbench.strategies.adapting import FEDDAF
from fedbench.strategies.base import Exchange
from fedbench.strategies.local import Local

__all__ = ["TargetOnly"]


class TargetOnly(Local):
    """The target trains alone."""

    client = TargetOnlyClient
    citation = f"A baseline in {FEDDAF}"
    needs_target = True

    def plan(self) -> list[Exchange]:
        """Call on the target alone."""
        return [Exchange(TRAIN, step, "target") for step in range(self.options.rounds)]
