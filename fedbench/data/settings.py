"""The named settings of the benchmark, from configs/settings.toml."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import fedbench
from fedbench.config import Options
from fedbench.data.recipe import Recipe


class Setting(Options):
    """How one federation is made, and the default options of runs on it."""

    name: str
    reference_name: str | None = None
    source: Literal["digits", "cifar10", "cifar100", "fedrs"]
    num_classes: int
    img_size: int
    recipe: Recipe
    #: Whether the recipe is our guess at one that its authors have not published.
    inferred: bool = False
    defaults: dict[str, Any]

    @property
    def num_clients(self) -> int:
        """K."""
        assert self.recipe.num_clients
        return self.recipe.num_clients

    def defaults_for(self, method: str) -> dict[str, Any]:
        """Return the options that this setting changes for one method."""
        merged = self.defaults | self.defaults.get(method, {})
        return {name: value for name, value in merged.items() if not isinstance(value, dict)}


def configs_folder() -> Path:
    """Return configs/, which lies beside the package in a Flower app bundle and else within it."""
    return next(filter(Path.is_dir, (Path(root, "configs") for root in fedbench.__path__)))


@cache
def settings() -> dict[str, Setting]:
    """Return every setting by name."""
    tables = tomllib.loads((configs_folder() / "settings.toml").read_text(encoding="utf-8"))
    return {name: Setting(name=name, **table) for name, table in tables.items()}


def find_setting(name: str) -> Setting | None:
    """Return the setting with this name, ours or the reference's."""
    return next((s for s in settings().values() if name in (s.name, s.reference_name)), None)
