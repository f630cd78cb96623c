"""Move weights between modules and NumPy arrays."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedbench.messages import Array, Arrays


def to_array(tensor: Tensor) -> Array:
    """Copy a tensor: the result must outlive the next use of a resident model."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()


def to_tensor(array: Array) -> Tensor:
    """Copy an array into PyTorch's own memory, whose fixed alignment keeps rounding the same."""
    return torch.tensor(array)


def view(array: Array) -> Tensor:
    """Return a tensor over the array's own memory, to copy or add from. Never write to it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def weights_of(module: nn.Module) -> Arrays:
    """Return a copy of the parameters and buffers."""
    return {name: to_array(tensor) for name, tensor in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Mapping[str, Array]) -> None:
    """Overwrite every parameter and buffer in place."""
    module.load_state_dict({name: view(array) for name, array in weights.items()})


def tensors_of(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """Copy a group of arrays."""
    return {name: to_tensor(array) for name, array in arrays.items()}


def part(weights: Mapping[str, Array], child: str) -> Arrays:
    """Return the weights of a model's `base` or `head`, under their names in the whole model."""
    return {name: array for name, array in weights.items() if name.startswith(f"{child}.")}
