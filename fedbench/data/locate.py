"""Find the federation that `--dataset` means."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedbench.core.errors import InputError, listing, suggestion
from fedbench.core.files import expand, read_table
from fedbench.data.federation import Federation, Manifest
from fedbench.data.npz import NpzFederation, is_npz_layout
from fedbench.data.prepare import prepare_setting, prepared_path
from fedbench.data.prepared import MANIFEST, PreparedFederation
from fedbench.data.settings import Setting, find_setting, settings
from fedbench.data.sources.datasets import cifar, fedrs
from fedbench.data.sources.known import Request, known_name
from fedbench.data.sources.pool import SourceOptions


def open_dataset(
    dataset: str, data_root: Path, say: Callable[[str], None]
) -> tuple[str, Federation]:
    """Return the name that run folders use for `dataset`, and its federation.

    For a setting, the reference benchmark's files come first. A setting without files is prepared.
    """
    if setting := find_setting(dataset):
        found, own = place_of(setting, data_root), Path(dataset).resolve()
        if _is_federation(own) and own != found:
            raise InputError(
                f"--dataset {dataset} could be the setting or {own}: give it in full for the "
                "folder, or rename the folder for the setting"
            )
        if found:
            return setting.name, _as_setting(_open(found), setting)
        out = prepared_path(data_root, setting.name)
        say(f"Preparing {setting.name} in {out}")
        request = Request(SourceOptions(), data_root, None, None, 0, say, say)
        return setting.name, prepare_setting(setting, request, out)
    if named_folder := _folder_of(dataset, data_root):
        return named_folder[0], _open(named_folder[1])
    given = expand(dataset)
    if given.exists() or (data_root / given).is_dir() or known_name(dataset):
        raise InputError(
            f"--dataset {dataset} is not a federation, with {MANIFEST} or train/<k>.npz files. "
            f"For raw data, run `fedbench prepare {shlex.quote(dataset)}` first."
        )
    names = [name for s in settings().values() for name in (s.name, s.reference_name) if name]
    raise InputError(
        f"--dataset {dataset} is neither a setting ({listing(settings())}) nor a folder, "
        f"here or in {data_root}.{suggestion(dataset, names)}"
    )


def setting_of(dataset: str, data_root: Path) -> Setting | None:
    """Return the setting whose defaults apply to `dataset`. No sample is read or fetched."""
    if setting := find_setting(dataset):
        return setting
    if found := _folder_of(dataset, data_root):
        with suppress(InputError):  # `open_dataset` says what is wrong with a manifest.
            return settings().get(str(read_table(found[1] / MANIFEST).get("setting")))
    return None


def recorded_setting(federation: Federation) -> Setting | None:
    """Return the setting whose defaults apply to a federation that is already open."""
    return settings().get(federation.manifest.setting or "")


def _folder_of(dataset: str, data_root: Path) -> tuple[str, Path] | None:
    """Return the name that run folders use for a federation's path, and where it lies."""
    given = expand(dataset)
    here = given.resolve() if _is_federation(given) else None
    explicit = given.is_absolute() or dataset.startswith((f".{os.sep}", f"..{os.sep}"))
    if not explicit and _is_federation(data_root / given):
        there = (data_root / given).resolve()
        if here not in (None, there):
            raise InputError(f"--dataset {dataset} could be {here} or {there}: give it in full")
        return "_".join(given.parts).strip("._") or there.name, there
    if here:
        return here.name, here
    if not explicit and _is_federation(prepared := prepared_path(data_root, dataset)):
        return prepared.resolve().name, prepared
    return None


def place_of(setting: Setting, data_root: Path) -> Path | None:
    """Return the folder that has the setting's files, if one does."""
    named = [data_root / name for name in (setting.reference_name, setting.name) if name]
    places = (*named, prepared_path(data_root, setting.name))
    return next((path.resolve() for path in places if _is_federation(path)), None)


def incompleteness(manifest: Manifest) -> str | None:
    """Return a warning if the federation was made from only part of its data set, or from more."""
    found, complete = manifest.recipe.get("samples"), manifest.recipe.get("complete_size")
    if complete in (None, found):
        return None
    name = manifest.setting or manifest.recipe["source"]
    return (
        f"this {name} was made from {found} samples, and the data set has {complete}: "
        "results on it are not comparable with published ones"
    )


def shortcomings(manifest: Manifest) -> list[str]:
    """Return the warnings that belong beside every result on this federation."""
    found = [incompleteness(manifest)]
    if ratio := manifest.long_tail:
        # The last class keeps at least one sample, so the first class's size bounds the ratio.
        cut = manifest.train_counts[: manifest.target] + manifest.test_counts[: manifest.target]
        if (largest := sum(counts[0] for counts in cut)) < ratio:
            found.append(f"the long tail reaches a ratio of only {largest}, and not of {ratio:g}")
    return [warning for warning in found if warning]


def _as_setting(federation: Federation, setting: Setting) -> Federation:
    """Check that a federation is the setting's, and fill in the facts that NPZ files lack."""
    manifest = federation.manifest
    if isinstance(federation, NpzFederation):
        found = manifest.num_clients, manifest.num_classes, manifest.input_shape[-1]
        if found != (expected := (setting.num_clients, setting.num_classes, setting.img_size)):
            raise InputError(
                f"{setting.name} has (clients, classes, pixels) {expected}, but {federation.path} "
                f"has {found}. To run it as other data, give its whole path as --dataset."
            )
        known: dict[str, Any] = {"setting": setting.name, "normalisation": cifar.NORMALISATION}
        if setting.source == "fedrs":
            known |= {"normalisation": fedrs.NORMALISATION, "class_names": fedrs.CLASS_NAMES}
        return replace(federation, manifest=manifest.model_copy(update=known))
    if manifest.setting != setting.name:
        raise InputError(f"{federation.path} holds {manifest.setting}, not {setting.name}")
    return federation


def _is_federation(path: Path) -> bool:
    return (path / MANIFEST).is_file() or is_npz_layout(path)


def _open(path: Path) -> Federation:
    if (path / MANIFEST).is_file():
        return PreparedFederation.open(path.resolve())
    federation = NpzFederation.open(path.resolve())
    if federation.leak:
        raise InputError(f"{path}: {federation.leak}")
    return federation
