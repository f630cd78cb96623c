"""Notice a client that keeps something in an attribute, where its next message cannot find it."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedbench.clients.base import Client
from fedbench.core.messages import Array, MistakeError
from fedbench.experiment.lineage import has_own_code
from fedbench.experiment.mistakes import definition, own_files
from fedbench.strategies.base import Strategy


class PlacedError(MistakeError):
    """A mistake whose message already begins with its place in the user's code."""


class Attributes:
    """Finds the attributes in which a client tries to keep something for its next message."""

    def __init__(self, method: type[Strategy]) -> None:
        self._method = method
        #: The attributes that were read before they were set, in any message and in a predictor.
        self._awaited, self._predicted_with = set[str](), set[str]()
        #: The attributes that a message has set and then not used, or left with new values.
        self._left, self._changed, self._trained = set[str](), set[str](), set[str]()

    def watch(self, client: Client) -> None:
        """Record how the user's code reads and sets the attributes of a new client."""
        files, events = own_files(self._method), defaultdict[str, str](str)
        kind: Any = type(client)

        def get(self: Any, name: str) -> Any:
            if sys._getframe(1).f_code.co_filename in files:
                events[name] += "r"
            return kind.__getattribute__(self, name)

        def put(self: Any, name: str, value: Any) -> None:
            events[name] += "w"
            kind.__setattr__(self, name, value)

        self._client, self._events = client, events
        self._at_first = {name: _values(value, client) for name, value in vars(client).items()}
        if has_own_code(kind):
            members = {"__getattribute__": get, "__setattr__": put, "__module__": kind.__module__}
            client.__class__ = type(kind.__name__, (kind,), members)

    def close(self, *, predicts: bool) -> None:
        """Draw the conclusions from the message that the client has just answered."""
        client = self._client
        for name, events in self._events.items():
            value = vars(client).get(name)
            values = _values(value, client)
            is_new = values != self._at_first.get(name, [])
            if events.startswith("r"):
                self._awaited.add(name)
            if predicts and "w" not in events and not is_new:
                self._predicted_with.add(name)
            if not predicts and values and is_new:
                self._changed.add(name)
                if events.endswith("w") and events.count("w") == 1:
                    self._left.add(name)
                if isinstance(value, nn.Module) and "w" not in events:
                    self._trained.add(name)
        if lost := self._trained & self._predicted_with:
            raise PlacedError(self._describe(min(lost)))

    def warnings(self) -> list[str]:
        """Describe each attribute that seems to be meant for a later message."""
        names = self._left & self._awaited | self._changed & self._predicted_with
        return [*map(self._describe, sorted(names))]

    def _describe(self, name: str) -> str:
        return (
            f"{definition(self._method.client)}: one message changes `self.{name}` and another "
            "reads it, but a client is rebuilt for each message. Declare it with `@private`."
        )


def _values(value: object, client: Client) -> list[int]:
    """Return a digest of each array in `value`, except for those of the client's `model`."""
    shared = {weight.data_ptr() for weight in client.model.state_dict().values()}

    def arrays(item: object) -> Iterator[Array]:
        if isinstance(item, nn.Module | dict | list | tuple):
            parts = item.state_dict() if isinstance(item, nn.Module) else item
            for part in parts.values() if isinstance(parts, dict) else parts:
                yield from arrays(part)
        elif isinstance(item, Tensor) and not item.is_sparse and item.data_ptr() not in shared:
            yield item.detach().cpu().double().sum().numpy()
        elif isinstance(item, np.ndarray):
            yield item

    return [] if value is client.initial_model else [*map(digest, arrays(value))]


def digest(array: Array) -> int:
    """Return a number that changes with an array's contents."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
