"""Named arrays and scalars, of which both messages and saved states consist."""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbench.core.errors import RunError, listing, suggestion

Array = NDArray[Any]
Arrays = dict[str, Array]
Scalar = bool | bytes | float | int | str

#: A message's phase says what the client is to do. These are the phases of the base classes.
TRAIN, EVALUATE, DISSIMILARITY, EXPORT = "train", "evaluate", "dissimilarity", "export"
#: The phases in which fedbench observes a run. They are no part of any method's plan.
OBSERVING = (EVALUATE, DISSIMILARITY, EXPORT)

#: Held while arrays are read from NumPy's format. Its headers go through `ast`, which early
#: releases of Python 3.11 and 3.12 cannot run in two threads at once (CPython's gh-106905).
READING_ARRAYS = threading.Lock()

_LAYOUT = "fedbench.layout"


class MistakeError(RunError):
    """A method's code has broken a rule of the interface, which no client's data would explain."""


class MissingGroupError(MistakeError, KeyError):
    """A bundle lacks a group. The arguments are its name, and the names of those that are there."""

    def __str__(self) -> str:
        name, known = self.args
        there = f"it has {listing(known)}" if known else "it is empty"
        return f"this Bundle has no group {name!r}: {there}.{suggestion(str(name), known)}"


class Bundle:
    """Groups of named arrays, such as `model` or `statistics`, and scalars beside them.

    The arrays may be read-only views of shared memory. Replace them; never change them in place.
    """

    def __init__(self, scalars: Mapping[str, Scalar] | None = None, /, **groups: Arrays) -> None:
        self.scalars = dict(scalars or {})
        self.groups = groups

    def __getitem__(self, group: str) -> Arrays:
        if group not in self.groups:
            raise MissingGroupError(group, [*self.groups])
        return self.groups[group]

    def __setitem__(self, group: str, arrays: Arrays) -> None:
        self.groups[group] = arrays

    def __contains__(self, group: str) -> bool:
        return group in self.groups

    def pack(self) -> tuple[list[Array], dict[str, Scalar]]:
        """Return Flower's flat list of arrays, and scalars that also hold the names."""
        self._check()
        layout = {group: list(arrays) for group, arrays in self.groups.items()}
        flat = [array for arrays in self.groups.values() for array in arrays.values()]
        return flat, {**self.scalars, _LAYOUT: json.dumps(layout)}

    def _check(self) -> None:
        """Refuse what cannot travel, and convert NumPy's scalars, such as a sum of 0-d arrays."""
        for group, arrays in self.groups.items():
            if not isinstance(arrays, Mapping):
                raise MistakeError(
                    f"the group {group!r} is of type {type(arrays).__name__}, and must be a dict "
                    "of NumPy arrays. Numbers go into the bundle's `scalars`."
                )
            for name, array in arrays.items():
                if isinstance(array, np.generic):
                    arrays[name] = np.asarray(array)
                elif not isinstance(array, np.ndarray):
                    raise MistakeError(
                        f"{group}[{name!r}] is of type {type(array).__name__}, and must be a NumPy "
                        "array. Use `weights_of(module)`, or `tensor.detach().cpu().numpy()`."
                    )
        for key, value in self.scalars.items():
            if isinstance(value, np.generic):
                self.scalars[key] = value.item()
            elif hasattr(value, "shape") or isinstance(value, Mapping):
                raise MistakeError(
                    f"the scalar {key!r} is of type {type(value).__name__}, and must be a number "
                    "or a string. Arrays go into a group, as in `Bundle(model=arrays)`."
                )

    @classmethod
    def unpack(cls, flat: Sequence[Array], scalars: Mapping[str, Scalar]) -> "Bundle":
        """Undo `pack`."""
        if _LAYOUT not in scalars:
            raise ValueError(
                "this message does not come from a fedbench strategy or client. One of Flower's "
                "own strategies must be wrapped in EvaluationStrategy."
            )
        layout: dict[str, list[str]] = json.loads(str(scalars[_LAYOUT]))
        if len(flat) != (expected := sum(map(len, layout.values()))):
            raise ValueError(f"the message names {expected} arrays, and holds {len(flat)}")
        arrays = iter(flat)
        groups = {group: {name: next(arrays) for name in names} for group, names in layout.items()}
        return cls({key: value for key, value in scalars.items() if key != _LAYOUT}, **groups)


class Key:
    """The keys of the scalars that the base strategy and the base client send each other.

    A tag names one version of a client's private state, as "<run id>-<Flower's round>".
    """

    #: What every key here begins with, except `STEPS`.
    OURS = "fedbench."
    #: The number of training steps that a client took, if its method reports that.
    STEPS = "steps"
    #: The version of fedbench that a client runs. It is one of the client's properties.
    VERSION = "fedbench.version"
    #: The checksum of a client's frozen weights, which is another of its properties.
    FROZEN = "fedbench.frozen"
    #: What a worker adds to a reply for the server. No strategy sees it.
    NOTICE = "fedbench.notice"
    PHASE = "fedbench.phase"
    STEP = "fedbench.step"
    SEED = "fedbench.seed"
    #: The tag of the state that the client must start from; empty if it has none yet.
    LOAD = "fedbench.load"
    #: The tag for its new state. The reply repeats it if the client did save any.
    SAVE = "fedbench.save"
    #: The tag of an older state that the client must keep, because a resumed run would need it.
    KEEP = "fedbench.keep"
    #: The share of its local work that a straggler finishes in this round, from 0 to below 1.
    WORK = "fedbench.work"
    #: In how many rounds the client was dropped. They count towards its learning-rate decay.
    DROPPED = "fedbench.dropped"
    #: Marks a message to a new client, which sends nothing back. Its value is the client's epochs.
    JOINS = "fedbench.joins"
    #: What an attacker is to do to its update, and how strongly.
    ATTACK, ATTACK_SCALE = "fedbench.attack", "fedbench.attack_scale"
    #: In a message: training that diverges is no error. In a reply: it has diverged.
    MAY_DIVERGE = "fedbench.may_diverge"
