"""Find the mistakes that show in a user's method without training, and the line of any error."""

import difflib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from fedbench.clients.base import Client
from fedbench.clients.options import ClientOptions
from fedbench.core.errors import InputError, RunError, first_line, suggestion
from fedbench.core.messages import OBSERVING, Bundle
from fedbench.core.options import long_names, options_class
from fedbench.experiment.lineage import DECLARATION, code_of, own_classes
from fedbench.protocol.exchange import Exchange
from fedbench.strategies.base import Strategy
from fedbench.strategies.options import StrategyOptions
from fedbench.strategies.refusals import check_option_names

_RESERVED = ("start", *OBSERVING)
#: How alike, from 0 to 1, an unused name and a known one must be for it to count as a slip.
_ALIKE = 0.8


def _functions(member: Any) -> Iterator[CodeType]:
    """Yield the code of a function, or of the function in a property or another wrapper."""
    if not hasattr(type(member), "__get__"):
        return
    wrapped = (getattr(member, name, None) for name in ("fget", "__func__", "func", "_initial"))
    for function in filter(inspect.isfunction, (member, *wrapped)):
        yield getattr(inspect.unwrap(function), "__code__", function.__code__)


def _own_halves(method: type[Strategy]) -> list[type]:
    return [*own_classes(method), *own_classes(method.client)]


@cache
def own_files(method: type[Strategy]) -> set[str]:
    """Return the files, or a notebook's cells, that hold the user's part of a method."""
    members = (member for cls in _own_halves(method) for member in code_of(cls).values())
    return {code.co_filename for member in members for code in _functions(member)}


def _place(file: str, line: int | None, name: str) -> str:
    return f"{Path(file).name}, line {line}, in {name}"


def definition(leaf: type, *names: str) -> str:
    """Say where the user has defined the first of these members, or else the class itself."""
    for name in names:
        for cls in own_classes(leaf):
            for code in _functions(vars(cls).get(name)):
                return _place(code.co_filename, code.co_firstlineno, code.co_qualname)
    with suppress(OSError, TypeError):  # A notebook's class has no file.
        return _place(inspect.getfile(leaf), inspect.getsourcelines(leaf)[1], leaf.__name__)
    return leaf.__name__


def own_line(method: type[Strategy], error: BaseException) -> str | None:
    """Name the last line of the user's code that `error` has passed through, if there is one."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if frame.f_code.co_filename in own_files(method):
            return _place(frame.f_code.co_filename, line, frame.f_code.co_qualname)
    return None


def in_one_line(error: BaseException) -> str:
    """Return an error's message, after its class's name unless fedbench raised it on purpose."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [first_line(error)]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    text = text if len(text) <= 400 else f"{text[:400]}…"
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"


@contextmanager
def as_bad_input(method: type[Strategy]) -> Iterator[None]:
    """Turn an error in the user's code into one line that says where it arose."""
    try:
        yield
    except Exception as error:  # A user's code can raise anything.
        if (line := own_line(method, error)) is None or isinstance(error, InputError):
            raise
        raise InputError(f"{line}: {in_one_line(error)}") from error


def _refuse(leaf: type, name: str, cause: str) -> NoReturn:
    raise InputError(f"{definition(leaf, name)}: {cause}")


@cache
def check_classes(method: type[Strategy]) -> None:
    """Refuse a method whose client or options are not declared as they must be."""
    client: Any = method.client
    if not (isinstance(client, type) and issubclass(client, Client)):
        cause = f"`client` must be a subclass of fedbench.clients.Client, not {client!r:.60}"
        _refuse(method, "client", cause)
    for half, base in ((method, StrategyOptions), (client, ClientOptions)):
        for cls in own_classes(half):
            for name, member in vars(cls).items():
                if name == "options" and isinstance(member, type):
                    _refuse(cls, name, f"write `options: {member.__name__}`, with a colon for =")
                if isinstance(member, FieldInfo):
                    home = f"a subclass of {base.__name__}, named by `options: TheSubclass`"
                    _refuse(cls, name, f"the option `{name}` belongs in {home}")
        try:
            kind = options_class(half)
        except NameError as error:
            _refuse(half, "options", f"one of its annotations cannot be read: {error}")
        if not (isinstance(kind, type) and issubclass(kind, base)):
            _refuse(half, "options", f"`options` must name a subclass of {base.__name__}")
    check_option_names(method)


def check_definitions(strategy: Strategy) -> None:
    """Refuse a strategy whose first state or plan is unusable, or that lacks a part."""
    method, client = type(strategy), strategy.client
    if not own_classes(method):
        return
    state: Any = strategy.state
    if not isinstance(state, Bundle) or "model" not in state:
        cause = "`initial_state` must return a Bundle with the group `model`, which may be empty"
        _refuse(method, "initial_state", f"{cause}. Add to `super().initial_state(model)`.")
    try:
        state.pack()
    except RunError as error:
        _refuse(method, "initial_state", str(error))
    plan = strategy.plan()
    _check_plan(method, plan)
    phases = {exchange.phase for exchange in plan}
    _check_names(method, phases)
    _check_handlers(method, plan)
    if client.predictor is Client.predictor:
        _refuse(client, "predictor", "it must define `predictor(download)`, which returns `Heads`")
    if not hasattr(client, "predicts_with"):
        _refuse(client, "predicts_with", 'name its predictor, as in `predicts_with = "its model"`')


def _check_plan(method: type[Strategy], plan: Any) -> None:
    if not (isinstance(plan, Sequence) and plan and all(isinstance(e, Exchange) for e in plan)):
        _refuse(method, "plan", f"`plan` must return a list of `Exchange`s, not {plan!r:.60}")
    latest: dict[str, Exchange] = {}
    for exchange in plan:
        if exchange.phase in _RESERVED:
            _refuse(method, "plan", f"the phase {exchange.phase!r} is fedbench's: rename yours")
        before = latest.setdefault(exchange.phase, exchange)
        if exchange.step < before.step:
            cause = f"{exchange} comes after {before}, but a phase's steps must never go back"
            _refuse(method, "plan", cause)
        latest[exchange.phase] = exchange


def _check_handlers(method: type[Strategy], plan: Sequence[Exchange]) -> None:
    """Require both halves of each phase, unless the class handles Flower's calls itself."""
    answered = {exchange.phase for exchange in plan if exchange.clients != "none"}
    for phase in dict.fromkeys(exchange.phase for exchange in plan):
        if phase not in answered:
            if hasattr(method, f"after_{phase}"):
                cause = f'`after_{phase}` would never run, because its clients are "none"'
                _refuse(method, "plan", f"{cause}. Call it at the end of the phase before it.")
            continue
        handlers: tuple[tuple[type, str, str, str], ...] = (
            (method, f"after_{phase}", "replies", "aggregate_fit"),
            (method.client, f"on_{phase}", "download", "fit"),
        )
        for half, name, argument, bypass in handlers:
            if not hasattr(half, name) and not any(bypass in vars(c) for c in own_classes(half)):
                cause = f"the phase {phase!r} needs `{name}({argument})` in {half.__name__}"
                _refuse(half if own_classes(half) else method, "plan", cause)


def _check_names(method: type[Strategy], phases: Collection[str]) -> None:
    """Refuse a member that nothing would use, if it resembles one that fedbench does use."""
    used = _mentioned(method)
    for half, other, prefix in ((method, method.client, "after_"), (method.client, method, "on_")):
        known = inherited_names(half) | {prefix + phase for phase in phases} | {DECLARATION}
        theirs = inherited_names(other) | {p + phase for phase in phases for p in ("after_", "on_")}
        options = long_names(options_class(half).model_fields)
        for cls in own_classes(half):
            for name, member in vars(cls).items():
                if (
                    name.startswith("_")
                    or name in known
                    or {name, name.removeprefix(prefix)} & used
                ):
                    continue
                meant = difflib.get_close_matches(name.lower(), known - {*vars(cls)}, 1, _ALIKE)
                if isinstance(member, type) and issubclass(member, Client):
                    meant = [] if "client" in vars(cls) else ["client"]
                unused = f"nothing uses `{name}`."
                if name in options and name not in code_of(cls):
                    _refuse(cls, name, f"{unused} Give --{name}, or declare that option anew.")
                if name in theirs and not meant:
                    side = "client" if half is method else "strategy"
                    _refuse(cls, name, f"{unused} It belongs in the {side}'s class.")
                if meant:
                    _refuse(cls, name, unused + suggestion(name, meant))


def inherited_names(half: type) -> set[str]:
    """Return the public names that fedbench's own classes give a strategy or a client."""
    ours = (cls for cls in half.__mro__ if cls not in own_classes(half))
    names = {name for cls in ours for name in (*vars(cls), *inspect.get_annotations(cls))}
    return {name for name in names if not name.startswith("_")}


def _mentioned(method: type[Strategy]) -> set[str]:
    """Return the names and strings in the code of the user's classes, and of their modules."""
    members: list[Any] = []
    for cls in _own_halves(method):
        beside = [*getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()]
        beside = [m for m in beside if not callable(m) or _is_from(m, cls.__module__)]
        nested = (m for kind in beside if isinstance(kind, type) for m in vars(kind).values())
        members += [*vars(cls).values(), *beside, *nested]
    found = {member for member in members if isinstance(member, str)}
    return found.union(*map(names_in, members))


def names_in(member: Any) -> set[str]:
    """Return the names and strings in the code of a function or a property."""
    found, waiting = set[str](), [*_functions(member)]
    while waiting:
        code = waiting.pop()
        found |= {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _is_from(member: Any, module: str) -> bool:
    return (inspect.isfunction(member) or inspect.isclass(member)) and member.__module__ == module
