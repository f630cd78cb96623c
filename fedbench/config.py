"""Typed options. Each is declared once, beside the code that reads it; flags derive from them."""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic.fields import FieldInfo

from fedbench.errors import InputError, suggestion
from fedbench.files import expand


def option(
    default: Any,
    description: str,
    *aliases: str,
    search: tuple[float, float] | list[Any] | None = None,
    **limits: Any,
) -> Any:
    """Declare an option: its default, its help, its other flags and its range (`ge=`, `lt=`).

    `search` is what `fedbench tune` tries: a list of values, or (lowest, highest), which is taken
    on a logarithmic scale if it is positive and spans a factor of 10 or more.
    """
    extra: dict[str, Any] = {"aliases": list(aliases)}
    if search:
        extra["search"] = {"choices" if isinstance(search, list) else "range": list(search)}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def as_goal(text: str) -> str:
    """Make a title fit a goal. Where words would be lost, a digest keeps titles apart."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)
    if text.isascii() and len(plain) <= 100:
        return plain
    return f"{plain[:91]}_{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"


def plain_name(key: str) -> str:
    """Return a flag or a key without the differences in spelling that mean nothing."""
    return key.strip().lstrip("-").replace("-", "_").lower()


def aliases_of(field: FieldInfo) -> list[str]:
    """Return the other flags of an option, dashes included."""
    extra: Any = field.json_schema_extra
    return list(extra.get("aliases", [])) if isinstance(extra, dict) else []


def search_of(field: FieldInfo) -> tuple[float, float] | list[Any] | None:
    """Return the `search` that an option was declared with."""
    extra: Any = field.json_schema_extra
    search = extra.get("search", {}) if isinstance(extra, dict) else {}
    return tuple(search["range"]) if "range" in search else search.get("choices")


class Options(BaseModel):
    """A frozen set of options that refuses unknown names and values out of range."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an `InputError` that names each bad one."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InputError("\n".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        reason = str(problem["msg"]).removeprefix("Value error, ").replace("Input should", "must")
        if not problem["loc"]:
            return reason
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"there is no option {name!r}.{suggestion(name, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"--{name} is required"
        return f"--{name} {problem['input']!r}: {reason}"

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("must be a number")
        if isinstance(value, str) and get_origin(kind) is Literal:
            return value.strip().lower()
        # A decimal comma, unless it could separate thousands.
        if (
            isinstance(value, str)
            and kind is float
            and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", value)
        ):
            return re.sub(r"^(\d+),(\d+)$", r"\1.\2", value)
        return value


@cache
def options_class(owner: type) -> type[Options]:
    """Return the class that a strategy or client names in its `options` annotation."""
    declared: type[Options] = get_type_hints(owner)["options"]
    return declared


#: Resolved at once, because workers may run in another directory.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: expand(path).absolute())]


def _items(value: Any) -> Any:
    return [s.strip() for s in value.split(",") if s.strip()] if isinstance(value, str) else value


#: Lists, which a flag gives as a,b.
Names = Annotated[tuple[str, ...], BeforeValidator(_items)]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=2**23)], ...], BeforeValidator(_items)]
_Text = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]


class ModelOptions(Options):
    """The architecture."""

    model: str | None = option(
        None, "a name or package.module:factory; by default ResNet18 for images, else mlp", "-m"
    )
    mlp_widths: Widths = option(
        (32, 16, 8), "the hidden layers of mlp", min_length=1, max_length=99
    )
    dropout_p: float = option(0.0, "the dropout of mlp", ge=0, lt=1)
    use_projection_head: bool = option(False, "add MOON's two layers before the classifier")
    out_dim: int = option(256, "the width of the second", ge=1, le=2**16)


class RunOptions(ModelOptions):
    """The options of a run that belong to no method."""

    algorithm: str = option("FedAvg", "a method's name, or package.module:Class", "-algo")
    dataset: _Text = option(
        "digits", "a setting, the reference's name for one, or a federation's folder", "-data"
    )
    preset: str | None = option(
        None, "defaults for this method: a shipped preset such as `published`, or a file"
    )
    pretrained: _Text | None = option(
        None, "the backbone's first weights: a state dict's file, or hf:OWNER/NAME"
    )
    goal: str = option(
        "261015", "a label that ends the run's name", "-go", pattern=r"^[A-Za-z0-9_.-]{1,100}$"
    )
    num_classes: int | None = option(None, "checked against the data", "-ncl", "-nb")
    num_clients: int | None = option(None, "checked against the data", "-nc")
    img_size: int | None = option(None, "checked against the data", "-imgsz")
    global_test: Literal["file", "pooled", "local"] = option(
        "file", "in place of the data's global test set: all local ones together, or each one's own"
    )
    select: Literal["last", "validation"] = option(
        "last", "report the last round, or the one that is best on the target's validation samples"
    )
    holdout: float = option(
        0.0, "score on this share of each client's training samples, not on test data", ge=0, lt=1
    )
    dissimilarity: bool = option(False, "record how much the clients' gradients differ")
    backbone_ckpt: AbsolutePath | None = option(None, "a *_terminal.pt file to fit a head on")
    backbone: str | None = option(
        None, "fit a head on this method's finished run with the same setting, seed and goal"
    )
    save_predictors: bool = option(True, "write every client's predictor to *_deployment.pt")
    ckpt_every: int = option(0, "save the global model every this many rounds; 0 is never", ge=0)
    data_root: AbsolutePath = option(Path("dataset"), "where data sets lie")
    output_root: AbsolutePath = option(Path("results"), "where run folders go")
    device: Literal["auto", "cpu", "cuda", "mps"] = option(
        "auto", "`auto` is cuda if there is a GPU, else cpu", "-dev"
    )
    device_id: str | None = option(
        None, "GPUs to use among the visible ones, as 0 or 0,1", "-did", pattern=r"^\d+(,\d+)*$"
    )
    runtime: Literal["ray", "inline", "flower"] = option("ray", "what carries the messages")
    ray_address: str | None = option(None, "HOST:PORT of a Ray cluster to run on, or `auto`")
    node_timeout: float = option(
        600.0, "the seconds to wait for a node that is away, or for room in Ray", gt=0
    )
    workers: int | None = option(
        None, "processes that serve clients; by default as many as the allocation holds", ge=1
    )
    # PyTorch has 32 streams for each GPU.
    lanes: int | None = option(
        None,
        "clients that a worker serves at once on a GPU; by default as many as fit",
        ge=1,
        le=32,
    )
    replay: bool | Literal["tape"] = option(
        True, "replay training steps on a GPU: true or false; `tape` imitates that on a CPU"
    )
    threads: int = option(1, "threads of each worker; changes the rounding", ge=1, le=1024)
    fast_path: bool = option(True, "rewrite the model into an equal, faster form")
    resume: bool = option(False, "continue the run if it is unfinished")
    track: Literal["none", "tensorboard", "wandb"] = option(
        "none", "also log each evaluation there"
    )
    quiet: bool = option(False, "print warnings only")

    @field_validator("replay", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.strip().lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError("must be true, false or tape") from None
