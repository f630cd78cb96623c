"""A federated-learning benchmark on Flower and Ray: is high local accuracy enough?

The names that are listed here, in `fedbench.strategies` and in `fedbench.clients` are public, and
docs/api.md describes them. Everything else may change between releases.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from fedbench.core.exports import lazy_exports

if TYPE_CHECKING:  # The public names. Each is imported on first use.
    from fedbench.cli.dialects.niid_data import get_partition_dict as get_partition_dict
    from fedbench.core.errors import InputError as InputError
    from fedbench.core.errors import RunError as RunError
    from fedbench.core.messages import Array as Array
    from fedbench.core.messages import Arrays as Arrays
    from fedbench.core.messages import Bundle as Bundle
    from fedbench.core.options import Options as Options
    from fedbench.core.options import option as option
    from fedbench.data.samples import ClientData as ClientData
    from fedbench.data.samples import Normalisation as Normalisation
    from fedbench.data.samples import Samples as Samples
    from fedbench.models.heads import Affine as Affine
    from fedbench.models.heads import Head as Head
    from fedbench.models.heads import Heads as Heads
    from fedbench.models.model import Model as Model
    from fedbench.models.model import batch_norms as batch_norms
    from fedbench.reporting.frame import load_results as load_results
    from fedbench.runtime.launch import run as run
    from fedbench.runtime.outcome import RunResult as RunResult
    from fedbench.serving.predictor import FedGRCPredictor as FedGRCPredictor
    from fedbench.serving.predictor import Predictor as Predictor
    from fedbench.training.replay.marks import replayable as replayable
    from fedbench.training.tensors import load_weights as load_weights
    from fedbench.training.tensors import part as part
    from fedbench.training.tensors import to_array as to_array
    from fedbench.training.tensors import to_tensor as to_tensor
    from fedbench.training.tensors import weights_of as weights_of

__version__ = "0.1.0"
__getattr__, __dir__ = lazy_exports(__name__, __file__)

# A Flower app bundle holds no links: there, strategies/ and clients/ lie beside this package.
if not Path(__file__).with_name("strategies").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
