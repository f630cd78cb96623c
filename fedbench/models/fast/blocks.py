"""torchvision's residual block, with each BatchNorm doing the sum and the ReLU after it."""

from torch import Tensor
from torchvision.models.resnet import BasicBlock

from fedbench.models.fast.norm import FusedNorm


class FusedBlock(BasicBlock):  # type: ignore[misc]
    """Has the same layers. In evaluation it is the stock block, so that it can be folded."""

    def forward(self, x: Tensor) -> Tensor:
        """Return relu(bn2(conv2(relu(bn1(conv1(x))))) + the shortcut)."""
        if not (self.training and type(self.bn1) is type(self.bn2) is FusedNorm):
            stock: Tensor = super().forward(x)
            return stock
        inner = self.conv2(self.bn1(self.conv1(x), relu=True))
        y: Tensor = self.bn2(inner, x if self.downsample is None else self.downsample(x), relu=True)
        return y
