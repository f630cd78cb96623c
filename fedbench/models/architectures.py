"""The models that `--model` names, each sized from the data."""

from collections.abc import Callable
from itertools import pairwise

from torch import nn

from fedbench.errors import InputError, listing, suggestion
from fedbench.models.model import Model
from fedbench.randomness import seeded


def resnet18(channels: int, num_classes: int) -> Model:
    """Return torchvision's ResNet18, with its ImageNet stem at any image size."""
    from torchvision import models  # a second to import

    if channels != 3:
        raise InputError(f"ResNet18 takes 3 channels and the data has {channels}: use small-cnn")
    base = models.resnet18(weights=None, num_classes=num_classes)
    head, base.fc = base.fc, nn.Identity()
    return Model(base, head, stages={"layer2": 128, "layer3": 256})


def small_cnn(channels: int, num_classes: int) -> Model:
    """Return three blocks of convolution, BatchNorm and ReLU; the last two halve the map."""
    widths = (channels, 16, 32, 64)
    blocks = [
        nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride=2 if depth else 1, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )
        for depth, (inputs, outputs) in enumerate(pairwise(widths))
    ]
    base = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Model(base, nn.Linear(widths[-1], num_classes), stages={"0": 16, "1": 32})


ARCHITECTURES: dict[str, Callable[[int, int], Model]] = {
    "ResNet18": resnet18,
    "small-cnn": small_cnn,
}


def check_name(name: str) -> None:
    """Refuse a model that does not exist."""
    if name not in ARCHITECTURES:
        raise InputError(
            f"--model {name} is not one of {listing(ARCHITECTURES)}."
            f"{suggestion(name, ARCHITECTURES)}"
        )


def build_model(name: str, input_shape: tuple[int, ...], num_classes: int, seed: int) -> Model:
    """Build the initial model on the CPU. It is what `torch.manual_seed(seed)` would give."""
    check_name(name)
    if len(input_shape) != 3:
        raise InputError(f"{name} takes images [channel, H, W], but samples are {input_shape}")
    with seeded(seed):
        return ARCHITECTURES[name](input_shape[0], num_classes)
