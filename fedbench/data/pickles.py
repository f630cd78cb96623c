"""Read pickles that hold NumPy arrays and plain containers, and nothing that runs code."""

import codecs
import pickle
from typing import IO, Any

import numpy as np

_RECONSTRUCT = np.empty(0).__reduce__()[0]
_ALLOWED = {
    ("numpy", "ndarray"): np.ndarray,
    # A matrix is an array that always has two axes, so it is read as a plain one.
    ("numpy", "matrix"): np.ndarray,
    ("numpy.matrixlib.defmatrix", "matrix"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
    # Protocol 2 writes bytes as a call that encodes Latin-1 text.
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, and only arrays are allowed"
            )
        return _ALLOWED[module, name]


def load_arrays(file: IO[bytes]) -> Any:
    """Unpickle `file`, written by Python 2 or 3. Raises `ValueError` if it is anything else."""
    try:
        return _ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(str(error) or type(error).__name__) from error
