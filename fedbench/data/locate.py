"""Find the federation that `--dataset` means."""

from collections.abc import Callable
from pathlib import Path

from fedbench.data.federation import Federation, Manifest
from fedbench.data.npz import NpzFederation, is_npz_layout
from fedbench.data.prepare import prepare, prepared_path
from fedbench.data.prepared import MANIFEST, PreparedFederation
from fedbench.data.settings import find_setting, settings
from fedbench.errors import InputError, listing, suggestion


def open_dataset(
    dataset: str, data_root: Path, say: Callable[[str], None]
) -> tuple[str, Federation]:
    """Return the name that run folders use for `dataset`, and its federation.

    For a setting, the reference's own files come first; failing any files, it is prepared.
    """
    if setting := find_setting(dataset):
        default = prepared_path(data_root, setting)
        named = [data_root / name for name in (setting.reference_name, setting.name) if name]
        for path in (*named, default):
            if federation := _open(path, setting.name):
                if federation.manifest.setting != setting.name:
                    raise InputError(f"{path} holds {federation.manifest.setting}, not {dataset}")
                return setting.name, federation
        say(f"Preparing {setting.name} in {default}")
        return setting.name, prepare(setting, default, data_root, say=say)
    given = Path(dataset).expanduser()
    if not given.is_absolute() and (federation := _open(data_root / given)):
        return "_".join(given.parts).strip("._") or federation.path.name, federation
    if federation := _open(given):
        return federation.path.name, federation
    if given.is_dir() or (data_root / given).is_dir():
        raise InputError(
            f"--dataset {dataset}: that folder has neither {MANIFEST} nor train/<k>.npz files. "
            "For raw data, run `fedbench prepare SETTING --source PATH` first."
        )
    names = [name for s in settings().values() for name in (s.name, s.reference_name) if name]
    raise InputError(
        f"--dataset {dataset} is neither a setting ({listing(settings())}) nor a folder, "
        f"here or in {data_root}.{suggestion(dataset, names)}"
    )


def incompleteness(manifest: Manifest) -> str | None:
    """Return a warning if the federation was made from only part of its data set, or from more."""
    found, complete = manifest.recipe.get("samples"), manifest.recipe.get("complete_size")
    if found == complete:
        return None
    return (
        f"this {manifest.setting} was made from {found} images, and the data set has {complete}: "
        "results on it are not comparable with published ones"
    )


def _open(path: Path, setting: str | None = None) -> Federation | None:
    if (path / MANIFEST).is_file():
        return PreparedFederation.open(path.resolve())
    return NpzFederation.open(path.resolve(), setting) if is_npz_layout(path) else None
