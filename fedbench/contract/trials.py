"""Short runs of one method on generated data."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.core.errors import InputError
from fedbench.core.messages import Array
from fedbench.core.options import options_class
from fedbench.data.federation import Description
from fedbench.data.partitioning.recipe import Recipe
from fedbench.data.prepare import prepare
from fedbench.data.prepared import Stream, write_federation
from fedbench.data.samples import Normalisation
from fedbench.data.sources.known import Request
from fedbench.data.sources.pool import SourceOptions
from fedbench.experiment.registry import find_method
from fedbench.runtime.launch import run
from fedbench.runtime.outcome import RunResult
from fedbench.strategies.base import Strategy
from fedbench.strategies.head import is_head

LabelsByClient = Sequence[Sequence[int]]
#: Maps the generated values, most of which lie from −2 to 5, to pixels from 0 to 1.
_WIDE = Normalisation((0.3,) * 3, (0.14,) * 3)


class Trials:
    """Makes runs that need much state: partial participation, momentum and learning-rate decay.

    The runs and their data go into `folder`. The options in `given` override the defaults here,
    and the generated images are `side` pixels wide and high.
    """

    def __init__(
        self, algorithm: str, folder: Path, given: Mapping[str, Any], side: int = 8
    ) -> None:
        self.algorithm, self.method = algorithm, find_method(algorithm)
        self._folder, self._given, self._side = folder, given, side
        self._numbers = count()
        self._backbones: dict[tuple[Any, int], Path] = {}

    def fresh(self) -> Path:
        """Return a path that is not yet used."""
        return self._folder / str(next(self._numbers))

    def options(self, **more: Any) -> dict[str, Any]:
        """Return the options of a run into a new folder. `more` overrides all others."""
        decay = _if_accepted(self.method.client, learning_rate_decay=True)
        chosen = self._common(self.method) | decay | needs(self.method)
        chosen["algorithm"] = self.algorithm
        chosen |= {**self._given, **more}
        if "dataset" not in chosen:
            chosen["dataset"] = self._usual_data
        if chosen.pop("backbone", None):
            chosen["backbone_ckpt"] = self._backbone(chosen)
        return chosen

    def run(self, **more: Any) -> RunResult:
        """Make a run with `options(**more)`."""
        return run(**self.options(**more))

    @cached_property
    def baseline(self) -> Path:
        """The folder of a run with the default options, which other runs are compared with."""
        return self.run().path

    def with_dead_taps(self) -> dict[str, Any]:
        """Return the options of a short run in which some weights only ever meet padding."""
        dataset = self.data(skewed([32, 16, 16]), [[0, 1, 2, 3]] * 3, side=4)
        options = {"dataset": dataset, "model": "small-cnn", "fast_path": True, "join_ratio": 1}
        # Only weight decay moves those weights, so a strong one shows most.
        decay = _if_accepted(self.method.client, weight_decay=0.05)
        return self.options(**options, **decay, rounds=3, freeze="none", lora=0)

    def data(
        self,
        train: LabelsByClient,
        test: LabelsByClient,
        classes: int = 4,
        striped: bool = False,
        side: int | None = None,
    ) -> Path:
        """Write a federation with these labels. Classes differ in brightness, or in stripes."""
        random = np.random.default_rng(0)

        def draw(labels: Sequence[int]) -> Stream:
            y = np.array(labels, dtype=np.int64)
            signal = _stripes(y, random) if striped else y[:, None, None, None]
            width = signal.shape[-1] if striped else side or self._side
            x = random.normal(size=(len(y), 3, width, width)) + signal
            return Stream(y, [x.astype(np.float32)])

        description = Description(
            partition="generated",
            class_names=[*map(str, range(classes))],
            normalisation=_WIDE,
            target=0 if self.method.needs_target else None,
        )
        clients = [(draw(a), draw(b)) for a, b in zip(train, test, strict=True)]
        return write_federation(self.fresh(), description, clients, draw([0, 1, 2, 3] * 3)).path

    def digits(self) -> str | Path:
        """Return scikit-learn's digits; with a target client if the method needs one."""
        if not self.method.needs_target:
            return "digits"
        request = Request(SourceOptions(), self._folder, None, None, 1, print, print)
        recipe = Recipe.parse({"target": "shift", "target_share": 1})
        return prepare("digits", request, recipe, self.fresh()).path

    @cached_property
    def _usual_data(self) -> Path:
        sizes = [37, 50, 20, 26, 33] if self._side == 8 else [16] * 5
        return self.data(skewed(sizes), [[0, 1, 2, 3, k % 4] for k in range(5)])

    def _common(self, method: type[Strategy]) -> dict[str, Any]:
        return {
            **{"data_root": self._folder / "data", "output_root": self.fresh(), "quiet": True},
            **{"runtime": "inline", "device": "cpu", "model": "small-cnn", "seed": 1},
            **{"rounds": 4, "eval_gap": 2, "join_ratio": 0.4, "batch_size": 16},
            **_if_accepted(method.client, momentum=0.9),
            **_if_accepted(method.client, weight_decay=0.001),
        }

    def _backbone(self, chosen: Mapping[str, Any]) -> Path:
        if (key := (chosen["dataset"], chosen["seed"])) not in self._backbones:
            same = {name: chosen[name] for name in ("dataset", "seed", "model")}
            trained = run(**self._common(find_method("FedAvg")) | same)
            self._backbones[key] = next(trained.path.glob("*_terminal.pt"))
        return self._backbones[key]


def needs(method: type[Strategy]) -> dict[str, Any]:
    """Return the options that a method needs to run on little data, and to get a backbone."""
    options: dict[str, Any] = {}
    if method.needs_target:
        options = {
            "target_batch_size": 4,
            "target_learning_rate": 0.02,
            "local_learning_rate": 0.02,
        }
    if is_head(method):
        options |= _if_accepted(method, train_backbone=True) or {"backbone": "FedAvg"}
    return options


def _if_accepted(owner: type, **options: Any) -> dict[str, Any]:
    """Return `options` if this strategy or client class takes them, and otherwise none."""
    try:
        options_class(owner).parse(options)
    except InputError:
        return {}
    return options


def skewed(sizes: Sequence[int]) -> list[list[int]]:
    """Return labels for clients of these sizes, each of which lacks one of 4 classes."""
    random = np.random.default_rng(0)
    return [((k + random.integers(3, size=n)) % 4).tolist() for k, n in enumerate(sizes)]


def _stripes(y: Array, random: np.random.Generator) -> Array:
    """Return images [n, 1, 16, 16] of narrow or wide stripes that run across or down."""
    period, phase = np.where(y < 2, 3, 8), random.random(len(y))
    wave = 1.5 + 2 * np.sin(2 * np.pi * (np.arange(16) / period[:, None] + phase[:, None]))
    across = (y % 2 == 0)[:, None, None]
    images: Array = np.where(across, wave[:, :, None], wave[:, None, :])
    return images[:, None]
