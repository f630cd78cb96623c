"""What the strategies of the classic non-IID methods share."""

from collections.abc import Sequence

import numpy as np

from fedbench.messages import Arrays, Bundle
from fedbench.models.model import Model
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.replies import Reply


class SteppingStrategy(FedAvg):
    """Aggregates over S, the clients that took a step. With none, nothing changes."""

    def initial_state(self, model: Model) -> Bundle:
        """Also note which arrays are trained, and which are buffers."""
        self.trained = [name for name, p in model.named_parameters() if p.requires_grad]
        #: The same, under all their names: a state dict repeats a weight that layers share.
        self.trained_with_ties = [
            name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
        ]
        return super().initial_state(model)

    def after_train(self, replies: Sequence[Reply]) -> None:
        """Leave out the idle."""
        if working := [reply for reply in replies if reply.result.metrics["steps"]]:
            self.aggregate(working)

    def aggregate(self, replies: Sequence[Reply]) -> None:
        """Average the models."""
        super().after_train(replies)

    def moved(self, start: Arrays, end: Arrays, factor: float) -> Arrays:
        """Return start + factor · (end − start) for the trained arrays."""
        names = self.trained_with_ties
        return {n: np.asarray(start[n] + factor * (end[n] - start[n])) for n in names}
