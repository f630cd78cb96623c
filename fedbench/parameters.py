"""Flower `Parameters` that stay arrays until somebody asks for bytes."""

from collections.abc import Callable
from functools import cached_property

from flwr.common import Parameters, ndarray_to_bytes, parameters_to_ndarrays

from fedbench.messages import Array


class ArrayParameters(Parameters):
    """Serialising a model costs ten times more than copying it, and only Flower's wire needs it.

    `fetch` returns the arrays. It is called at each use, so they can stay in Ray's object store.
    """

    def __init__(self, fetch: Callable[[], list[Array]]) -> None:
        self.fetch = fetch
        self.tensor_type = "numpy.ndarray"

    @classmethod
    def of(cls, arrays: list[Array]) -> "ArrayParameters":
        """Wrap arrays that are already here."""
        return cls(lambda: arrays)

    @cached_property
    def tensors(self) -> list[bytes]:  # type: ignore[override]
        """The arrays as Flower sends them."""
        return [ndarray_to_bytes(array) for array in self.fetch()]


def arrays_of(parameters: Parameters) -> list[Array]:
    """Return the arrays of either kind of `Parameters`."""
    if isinstance(parameters, ArrayParameters):
        return parameters.fetch()
    return parameters_to_ndarrays(parameters)
