"""The shape that every model has: a backbone and a head over its features."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class Model(nn.Module):
    """`base` maps inputs to features [n, d]; `head` maps those to logits [n, C]."""

    def __init__(self, base: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of a batch."""
        logits: Tensor = self.head(self.base(x))
        return logits


def smallest_batch(model: nn.Module) -> int:
    """Return the fewest samples that `model` can train on: BatchNorm needs two."""
    return 2 if any(isinstance(module, _BatchNorm) for module in model.modules()) else 1
