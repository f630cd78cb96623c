"""The global model as a `.pt` file: plain tensors under torchvision's keys, at full shapes."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbench.errors import InputError
from fedbench.files import write_bytes

FORMAT_VERSION = 1
#: A head's run must agree with its backbone's in these, or the backbone has seen its test data
#: or belongs to another repetition.
_MUST_MATCH = ("seed", "model", "num_classes", "num_clients", "img_size", "data_digest")


def save_checkpoint(path: Path, state_dict: Mapping[str, Tensor], **facts: str | int) -> None:
    """Write a file that `torch.load(weights_only=True)` reads."""
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save({"format_version": FORMAT_VERSION, **facts, "state_dict": dict(state_dict)}, buffer)
    write_bytes(path, buffer.getvalue())


@dataclass(frozen=True)
class Backbone:
    """The terminal checkpoint of another run, checked against this one."""

    path: Path
    algorithm: str
    goal: str
    sha256: str

    @classmethod
    def open(cls, path: Path, config: Mapping[str, Any]) -> "Backbone":
        """Read the config.json beside `path`, and refuse a run that differs from `config`."""
        try:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"--backbone_ckpt {path}: {error.strerror}") from None
        try:
            theirs = json.loads(path.with_name("config.json").read_bytes())
            algorithm, goal = str(theirs["algorithm"]).rpartition(":")[2], str(theirs["goal"])
            if not algorithm.replace("-", "_").isidentifier():
                raise ValueError(f"{algorithm!r} is not a method's name")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"--backbone_ckpt {path} needs its run's config.json beside it: {error}"
            ) from None
        for key in _MUST_MATCH:
            if theirs.get(key) != config[key]:
                raise InputError(
                    f"--backbone_ckpt {path} comes from a run with {key} {theirs.get(key)}, "
                    f"and this run has {config[key]}"
                )
        return cls(path, algorithm, goal, sha256)

    def load_into(self, model: nn.Module) -> None:
        """Overwrite the weights of the stock `model`."""
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
            version, state = content["format_version"], dict(content["state_dict"])
        except Exception:  # A damaged archive or pickle can raise nearly anything.
            raise InputError(f"{self.path} is damaged, or is not a fedbench checkpoint") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}: it needs a newer fedbench")
        expected = model.state_dict()
        for name in {**expected, **state}:
            want, found = _describe(expected.get(name)), _describe(state.get(name))
            if want != found:
                raise InputError(f"{self.path}: {name} should be {want}, but is {found}")
        model.load_state_dict(state)


def _describe(tensor: object) -> str:
    if not isinstance(tensor, Tensor):
        return "absent"
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor.isfinite().all() else "not finite"
