"""A federated-learning benchmark on Flower and Ray: is high local accuracy enough?

The names in `__all__` here, in `fedbench.strategies` and in `fedbench.clients` are public.
Everything else may change between releases.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedbench.cli.niid_data import get_partition_dict
    from fedbench.config import option
    from fedbench.data.samples import ClientData, Samples
    from fedbench.errors import InputError, RunError
    from fedbench.heads import Affine, Head, Heads
    from fedbench.messages import Bundle
    from fedbench.models.model import Model
    from fedbench.reporting.frame import load_results
    from fedbench.runtime.launch import RunResult, run
    from fedbench.serving.predictor import FedGRCPredictor, Predictor
    from fedbench.training.replay.marks import replayable
    from fedbench.training.tensors import load_weights, weights_of

__version__ = "0.1.0"
__all__ = [
    "Affine",
    "Bundle",
    "ClientData",
    "FedGRCPredictor",
    "Head",
    "Heads",
    "InputError",
    "Model",
    "Predictor",
    "RunError",
    "RunResult",
    "Samples",
    "get_partition_dict",
    "load_results",
    "load_weights",
    "option",
    "replayable",
    "run",
    "weights_of",
]

_HOMES = {
    "option": "config",
    "Bundle": "messages",
    "Affine": "heads",
    "Head": "heads",
    "Heads": "heads",
    "replayable": "training.replay.marks",
    "load_weights": "training.tensors",
    "weights_of": "training.tensors",
    "ClientData": "data.samples",
    "Samples": "data.samples",
    "InputError": "errors",
    "RunError": "errors",
    "Model": "models.model",
    "RunResult": "runtime.launch",
    "get_partition_dict": "cli.niid_data",
    "load_results": "reporting.frame",
    "run": "runtime.launch",
    "Predictor": "serving.predictor",
    "FedGRCPredictor": "serving.predictor",
}

# A Flower app bundle holds no links: there, strategies/ and clients/ lie beside this package.
if not Path(__file__).with_name("strategies").is_dir():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fedbench --help` does not wait for PyTorch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
