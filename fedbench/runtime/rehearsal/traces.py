"""Undo what a trial of a user's code has changed, so that its run is the same without the trial."""

import copy
import io
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch

from fedbench.core.randomness import seeded
from fedbench.experiment.lineage import own_classes
from fedbench.strategies.base import Strategy


@contextmanager
def leaving_no_trace(method: type[Strategy]) -> Iterator[None]:
    """Hide a method's output, and put back the generators and variables that its run would read."""
    classes = [*own_classes(method), *own_classes(method.client)]
    modules = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
    with ExitStack() as stack:
        stack.enter_context(seeded(torch.initial_seed() % 2**63))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for owner in (*classes, *modules):
            for name, value in [*vars(owner).items()]:
                if not name.startswith("__"):
                    stack.callback(_rebind, owner, name, value)
                    stack.callback(_restorer(value))
        yield


def _rebind(owner: object, name: str, value: object) -> None:
    if vars(owner).get(name) is not value:
        setattr(owner, name, value)


def _restorer(value: Any) -> Callable[[], object]:
    """Return a function that undoes later changes to a container or a random generator."""
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random):
        return partial(value.setstate, value.getstate())
    if not isinstance(value, list | dict | set):
        return lambda: None
    before = copy.copy(value)

    def restore() -> None:
        pairs = zip(_items(value), _items(before), strict=False)
        if len(value) != len(before) or any(now is not then for now, then in pairs):
            value.clear()
            value.extend(before) if isinstance(value, list) else value.update(before)

    return restore


def _items(container: list[Any] | dict[Any, Any] | set[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container
