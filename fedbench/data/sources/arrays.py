"""Plain arrays: `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, and perhaps `client`.

They are the members of an .npz file, or .npy files in a folder. No pickle is read.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbench.data.partition import Index
from fedbench.data.samples import HALF
from fedbench.data.sources.archives import check_members, room_for
from fedbench.data.sources.pool import Pool, Warn, labelled, numbered, split_in, test_mask
from fedbench.errors import InputError, listing

_KINDS = {"images": "x", "features": "x", "data": "x", "labels": "y", "targets": "y"}
_KINDS |= {"image": "x", "label": "y", "target": "y", "clients": "client"}
_USED = ("x", "y", "client")
_CHANNELS = (1, 3, 4)


def load_members(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of an .npz file, or map the .npy files of a folder."""
    try:
        if path.is_dir():
            return {file.stem: np.load(file, mmap_mode="r") for file in path.glob("[!.]*.npy")}
        with zipfile.ZipFile(path) as archive:
            check_members(((m.filename, m.file_size) for m in archive.infolist()), room_for(path))
        with np.load(path) as members:
            return {name: np.asarray(members[name]) for name in members}
    except Exception as error:  # A damaged archive can raise nearly anything.
        reason = "it holds pickled objects" if "pickle" in str(error) else error
        raise InputError(f"cannot read {path}: {reason}") from None


def read_arrays(path: Path, warn: Warn) -> Pool:
    """Read an .npz file or a folder of .npy files."""
    members = load_members(path)
    names: dict[tuple[str, str], str] = {}
    for name in sorted(members):
        if (other := names.setdefault(role := _role(name), name)) != name and role[0] in _USED:
            raise InputError(f"{path}: {other} and {name} may both be {'_'.join(role)}. Keep one.")
    arrays = {role: members[name] for role, name in names.items()}
    splits = [split for split in ("train", "val", "test") if ("x", split) in arrays]
    if "train" not in splits or any(("y", split) not in arrays for split in splits):
        raise InputError(
            f"{path} must hold x and y, or x_train, y_train, x_test and y_test, "
            f"not {listing(members) or 'nothing'}"
        )
    if unused := [
        n for (kind, split), n in names.items() if kind not in _USED or split not in splits
    ]:
        warn(f"these arrays of {path} are left out: {listing(unused)}")
    if len(splits) == 3:
        warn(f"{path} has a test set, so its validation samples join the training samples")
    return pool_of_arrays(
        {split: (arrays["x", split], arrays["y", split]) for split in splits},
        path,
        [arrays.get(("client", split)) for split in splits],
    )


def pool_of_arrays(
    splits: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    where: Path,
    clients: list[NDArray[Any] | None] | None = None,
) -> Pool:
    """Join (x, y) of each split. The last is the test set, unless it is the only one."""
    xs = [channels_first(x, where) for x, _ in splits.values()]
    ys = [_labels(y, len(x), where) for x, (_, y) in zip(xs, splits.values(), strict=True)]
    pixels = xs[0].ndim == 4 and xs[0].dtype.kind in "iu"
    if len({(x.shape[1:], x.dtype.kind == "f") for x in xs}) > 1:
        raise InputError(
            f"{where}: the inputs differ: {listing(f'{x.dtype} {x.shape}' for x in xs)}"
        )
    starts = np.cumsum([0, *map(len, xs)])

    def read(index: Index) -> NDArray[Any]:
        rows = np.empty((len(index), *xs[0].shape[1:]), np.uint8 if pixels else np.float32)
        for x, start in zip(xs, starts, strict=False):
            here = (index >= start) & (index < start + len(x))
            with np.errstate(over="ignore"):
                rows[here] = values = x[index[here] - start]
            if pixels and (rows[here] != values).any():
                raise InputError(f"{where}: whole-number pixels must run from 0 to 255")
        if not np.isfinite(rows).all():
            raise InputError(
                f"{where}: x holds NaN or infinity. A CSV file may have missing cells."
            )
        return rows

    y, names = labelled([label for part in ys for label in part], where)
    owners, owner_names = None, list[str]()
    if given := [ids for ids in clients or [] if ids is not None]:
        ids = [str(owner) for part in given for owner in part.ravel().tolist()]
        counts = [0 if part is None else part.size for part in clients or []]
        sizes = [*map(len, xs)]
        if counts not in (sizes, [*sizes[:-1], 0]):  # A test set may be no client's.
            raise InputError(
                f"{where}: there are {listing(counts)} clients for {listing(sizes)} samples"
            )
        owners, owner_names = numbered(ids, counting=True)
        owners = np.pad(owners, (0, len(y) - len(ids)), constant_values=-1)
    normalisation = HALF.for_channels(xs[0].shape[1]) if pixels else None
    is_test = test_mask(starts[-2], len(xs[-1])) if len(xs) > 1 else None
    return Pool(y, read, names, normalisation, is_test, owners, owner_names)


def channels_first(x: NDArray[Any], where: Path) -> NDArray[Any]:
    """Return a view [n, features] or [n, channel, H, W]."""
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise InputError(f"{where}: x must be numbers with 1 to 4 axes, not {x.dtype} {x.shape}")
    if x.ndim in (1, 3):
        return x[:, None]
    last = x.ndim == 4 and x.shape[1] not in _CHANNELS and x.shape[3] in _CHANNELS
    return x.transpose(0, 3, 1, 2) if last else x


def _labels(y: NDArray[Any], count: int, where: Path) -> list[object]:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape not in ((count,), (count, 1)):
        raise InputError(f"{where}: {count} inputs have labels of shape {y.shape}")
    values = y.ravel().tolist()
    return [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]


def _role(name: str) -> tuple[str, str]:
    """Read X, train_x or images_test as (kind, split)."""
    split, kind = split_in(name)
    return _KINDS.get(kind, kind), split or "train"
