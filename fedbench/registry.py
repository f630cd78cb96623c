"""Find methods: the built-in ones, those of installed plug-ins, and `package.module:Class`."""

import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from fedbench.errors import InputError, listing, suggestion
from fedbench.exports import exports
from fedbench.strategies.base import Strategy

ENTRY_POINTS = "fedbench.methods"


@cache
def builtin_methods() -> dict[str, type[Strategy]]:
    """Return the methods in strategies/, by name."""
    found = sorted(exports("fedbench.strategies").items())
    return {name: cls for name, cls in found if "citation" in vars(cls)}


def method_names() -> list[str]:
    """Return the name of every built-in or installed method."""
    return list(
        dict.fromkeys([*builtin_methods(), *sorted(entry_points(group=ENTRY_POINTS).names)])
    )


def find_method(name: str) -> type[Strategy]:
    """Return the strategy class that `--algorithm name` means."""
    if name in builtin_methods():
        return builtin_methods()[name]
    if ":" in name:
        # As with `python -m`, a module in the working directory counts.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return _load(name, name)
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        return _load(name, entry.value)
    names = method_names()
    raise InputError(
        f"--algorithm {name} is not one of {listing(names, 50)}.{suggestion(name, names)}"
    )


def _load(name: str, reference: str) -> type[Strategy]:
    try:
        found = EntryPoint(name, reference, ENTRY_POINTS).load()
    except Exception as error:  # Somebody else's module can raise anything.
        raise InputError(f"--algorithm {name}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Strategy) and hasattr(found, "client")):
        raise InputError(f"--algorithm {name} is not a subclass of a fedbench strategy")
    return found
