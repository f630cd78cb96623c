"""What the one-shot heads share: a frozen backbone, one exchange of statistics, one fit."""

from abc import abstractmethod
from collections.abc import Sequence

from fedbench.config import option
from fedbench.messages import Array
from fedbench.strategies.base import Exchange, StrategyOptions
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.replies import Reply


class HeadOptions(StrategyOptions):
    """Where a head's backbone comes from."""

    train_backbone: bool = option(False, "train the backbone with FedAvg first")
    head_seed: int = option(1, "fixes the draws of a head that makes any", ge=0, lt=2**32)


class HeadStrategy(FedAvg):
    """Replaces the head of the model that it is given, or of one that it trains first."""

    scores_initial_model = True
    options: HeadOptions

    @abstractmethod
    def fit_head(self, replies: Sequence[Reply]) -> tuple[Array, Array]:
        """Return the weight [C, d] and the bias [C], from all clients' statistics."""

    def plan(self) -> list[Exchange]:
        """Ask every client for its statistics, after any training."""
        training = super().plan() if self.options.train_backbone else []
        return [*training, Exchange("statistics", training[-1].step if training else 0, "all")]

    def after_statistics(self, replies: Sequence[Reply]) -> None:
        """Write the fitted head over the model's own."""
        model = dict(self.state["model"])
        for name, fitted in zip(("head.weight", "head.bias"), self.fit_head(replies), strict=True):
            model[name] = fitted.astype(model[name].dtype, order="C")
        self.state["model"] = model
