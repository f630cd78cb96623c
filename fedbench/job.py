"""A job: every option of one run, each handed to the part that declares it, and checked."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo

from fedbench.clients.base import ClientOptions
from fedbench.config import Options, RunOptions, aliases_of, option, options_class
from fedbench.errors import InputError, suggestion
from fedbench.models.architectures import check_name
from fedbench.registry import builtin_methods, find_method
from fedbench.strategies.base import Strategy, StrategyOptions
from fedbench.strategies.evaluation import EvaluationOptions
from fedbench.strategies.head import HeadOptions

#: (name, value) in the order given. A later pair overrides an earlier one.
Pairs = list[tuple[str, Any]]


class ReferenceRounds(Options):
    """The reference's way to say `rounds`."""

    global_rounds: int = option(200, "R: the run makes R + 1 aggregations", "-gr", ge=0)


def method_options(method: type[Strategy]) -> tuple[type[Options], type[Options]]:
    """Return the option classes of a method's strategy and of its client."""
    return options_class(method), options_class(method.client)


def fields_for(method: type[Strategy]) -> dict[str, FieldInfo]:
    """Return the options that a run of `method` reads."""
    owners = (RunOptions, ReferenceRounds, EvaluationOptions, *method_options(method))
    return {name: field for owner in owners for name, field in owner.model_fields.items()}


def all_fields(method: type[Strategy]) -> dict[str, FieldInfo]:
    """Return the options of every method. Where a name has several owners, `method`'s stands."""
    tables = map(fields_for, (method, *builtin_methods().values(), method))
    return {name: field for table in tables for name, field in table.items()}


def method_of(pairs: Pairs) -> type[Strategy]:
    """Return the method that these options ask for."""
    spellings = _spellings(RunOptions.model_fields)
    names = [value for key, value in pairs if spellings.get(_plain(key)) == "algorithm" and value]
    return find_method(str(names[-1]) if names else RunOptions().algorithm)


@dataclass(frozen=True)
class Job:
    """The validated options of a run."""

    method: type[Strategy]
    run: RunOptions
    evaluation: EvaluationOptions
    strategy: StrategyOptions
    client: ClientOptions

    @classmethod
    def of(cls, pairs: Pairs, warn: Callable[[str], None] = lambda _: None) -> "Job":
        """Check the options. Another method's option gets a warning, an unknown one an error."""
        method = method_of(pairs)
        values = _canonical(pairs, all_fields(method))
        _settle_backbone(method, values)
        for name in sorted(values.keys() - fields_for(method).keys()):
            warn(f"--{name} is another method's option; {method.__name__} ignores it")
        parts: list[Any] = [
            owner.parse({name: values[name] for name in owner.model_fields if name in values})
            for owner in (RunOptions, EvaluationOptions, *method_options(method))
        ]
        job = cls(method, *parts)
        check_name(job.run.model)
        return job

    def values(self) -> dict[str, Any]:
        """Return every option by its long name, as JSON can hold it."""
        parts = (self.run, self.evaluation, self.strategy, self.client)
        return {name: v for part in parts for name, v in part.model_dump(mode="json").items()}


def _plain(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _spellings(fields: Mapping[str, FieldInfo]) -> dict[str, str]:
    aliases = {_plain(alias): name for name, f in fields.items() for alias in aliases_of(f)}
    return aliases | {name: name for name in fields}


def _canonical(pairs: Iterable[tuple[str, Any]], fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """Key the values by long name. None leaves an option as it was."""
    spellings, values = _spellings(fields), {}
    for key, value in pairs:
        name = spellings.get(_plain(key))
        if name is None:
            raise InputError(f"there is no option {key!r}.{suggestion(_plain(key), fields)}")
        if value is None:
            continue
        if name == "global_rounds":
            values["rounds"] = ReferenceRounds.parse({name: value}).global_rounds + 1
        else:
            values[name] = value
    return values


def _settle_backbone(method: type[Strategy], values: dict[str, Any]) -> None:
    """Require one source of a backbone for a head, and none for other methods."""
    trains = HeadOptions.parse({"train_backbone": values.get("train_backbone", False)})
    sources = trains.train_backbone + ("backbone_ckpt" in values)
    if not issubclass(options_class(method), HeadOptions):
        if sources:
            raise InputError(
                f"{method.__name__} trains its own model: "
                "--backbone_ckpt and --train_backbone are for the one-shot heads"
            )
    elif sources != 1:
        raise InputError(
            f"{method.__name__} needs exactly one of --backbone_ckpt FILE (another run's "
            "*_terminal.pt) and --train_backbone"
        )
    elif "backbone_ckpt" in values:
        values["rounds"] = 1
