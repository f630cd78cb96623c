"""Named sets of options, by setting and method, from configs/presets/."""

import tomllib
from typing import Any

from fedbench.data.settings import configs_folder
from fedbench.errors import InputError, listing, suggestion


def preset_options(name: str, setting: str | None, method: str) -> dict[str, Any]:
    """Return what the preset `name` sets for this run."""
    files = {file.stem: file for file in sorted((configs_folder() / "presets").glob("*.toml"))}
    if name not in files:
        raise InputError(
            f"--preset {name} is not one of {listing(files)}.{suggestion(name, files)}"
        )
    preset = tomllib.loads(files[name].read_text(encoding="utf-8"))
    own = preset.get("methods", {}).get(method, {})
    layers = [
        preset_options(preset["extends"], setting, method) if "extends" in preset else {},
        preset.get("all", {}),
        preset.get("settings", {}).get(setting, {}),
        own,
        own.get(setting, {}),
    ]
    return {key: v for layer in layers for key, v in layer.items() if not isinstance(v, dict)}
