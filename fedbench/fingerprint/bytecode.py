"""Describe definitions that have no file, such as a notebook's, by what is in memory."""

import dis
import inspect
from collections.abc import Iterable
from functools import cached_property
from types import CodeType
from typing import Any

_PLAIN = bool | int | float | str


def describe_definitions(namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
    """Describe these classes and functions, and those of the same module that they use."""
    found: dict[str, Any] = {}
    waiting = sorted(names)
    while waiting:
        if (name := waiting.pop()) in found or name not in namespace:
            continue
        value, found[name] = namespace[name], None
        if inspect.isclass(value) and value.__module__ == namespace["__name__"]:
            members = {key: member for key, member in vars(value).items() if key[:2] != "__"}
            members |= {key: member for key, member in vars(value).items() if callable(member)}
            hinted = [*inspect.get_annotations(value).values()]
            found[name] = _describe([members, value.__bases__, hinted], waiting)
        elif getattr(value, "__module__", namespace["__name__"]) == namespace["__name__"]:
            found[name] = _describe(value, waiting)
    return sorted(item for item in found.items() if item[1] is not None)


def _describe(value: Any, used: list[str]) -> Any:
    """Describe code and plain values. Add to `used` the global names that the code may read."""
    if isinstance(value, CodeType):
        steps = [step for step in dis.get_instructions(value) if step.opname != "NOP"]
        used += [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        return [(step.opname, _describe(step.argval, used)) for step in steps]
    if inspect.isfunction(value):
        wrapped = getattr(value, "__wrapped__", None)
        return _describe([value.__code__, value.__defaults__, value.__kwdefaults__, wrapped], used)
    if inspect.isclass(value):
        used.append(value.__name__)
        return value.__name__
    if isinstance(value, property):
        return _describe(value.fget, used)
    if isinstance(value, staticmethod | classmethod):
        return _describe(value.__func__, used)
    if isinstance(value, cached_property) or hasattr(type(value), "__set__"):  # Such as `private`.
        return _describe(
            [*filter(inspect.isfunction, getattr(value, "__dict__", {}).values())], used
        )
    if isinstance(value, dict):
        return _describe([*value.items()], used)
    if isinstance(value, tuple | list):
        return [_describe(item, used) for item in value]
    return value if isinstance(value, _PLAIN) else None
