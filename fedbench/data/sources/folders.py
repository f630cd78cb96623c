"""Images in folders: `<class>/`, or `<client>/<class>/`, with or without train/ and test/."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedbench.data.samples import HALF
from fedbench.data.sources.images import SUFFIXES, common_shape, is_stray, read_pictures
from fedbench.data.sources.pool import Pool, SourceOptions, Warn, numbered
from fedbench.errors import InputError, listing
from fedbench.files import read_text

_SPLITS = {"training": "train", "testing": "test", "valid": "val", "validation": "val"}
_SPLITS |= {name: name for name in ("train", "test", "val")}
_ANNOTATIONS = "val_annotations.txt"


class _Group(NamedTuple):
    """The images of one folder: the names on the way to it, its split's left out."""

    names: tuple[str, ...]
    split: str
    files: list[str]


def read_folders(root: Path, options: SourceOptions, warn: Warn) -> Pool:
    """List the images and find out the layout. They are decoded only when they are written."""
    groups = list(_walk(root, warn))
    if loose := [file for group in groups if not group.names for file in group.files]:
        warn(
            f"{len(loose)} images are in no class folder, so they are left out: {listing(loose, 2)}"
        )
    if not (groups := [group for group in groups if group.names]):
        raise InputError(
            f"{root} holds no images in <class>/ or <client>/<class>/ folders, and no other data "
            "that fedbench knows"
        )
    splits = {group.split for group in groups}
    tested = next((name for name in ("test", "val") if name in splits), None)
    if splits >= {"test", "val"}:
        warn(f"{root} has a test set, so its validation images join the training images")
    by_client = _has_clients(root, groups, options.format, tested)
    sizes, files = [len(group.files) for group in groups], [f for g in groups for f in g.files]
    owned = np.array([by_client and len(group.names) > 1 for group in groups])
    y, class_names = numbered([g.names[int(o)] for g, o in zip(groups, owned, strict=True)])
    is_test = np.array([group.split == tested for group in groups])
    owners, owner_names = np.full(len(groups), -1), list[str]()
    if by_client:
        clients = [group.names[0] for group, own in zip(groups, owned, strict=True) if own]
        owners[owned], owner_names = numbered(clients, counting=True)
    shape = common_shape(files, options.img_size, warn)
    return Pool(
        np.repeat(y, sizes),
        lambda index: read_pictures(
            [files[i] for i in index], shape, truncated=options.allow_truncated
        ),
        class_names,
        HALF.for_channels(shape[0]),
        np.repeat(is_test, sizes) if 0 < is_test.sum() < len(groups) else None,
        np.repeat(owners, sizes) if by_client else None,
        owner_names,
    )


def _walk(root: Path, warn: Warn) -> Iterator[_Group]:
    """Yield the folders that hold images, by name."""
    seen, others = set(), Counter[str]()

    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if (real := here.resolve()) in seen:
            warn(f"{folder} is a link to a folder that is already read, so it is left out")
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_stray(name))
        suffixes = {n: n[n.rfind(".") :].lower() for n in sorted(names) if not is_stray(n)}
        others.update(s for s in suffixes.values() if s not in SUFFIXES and s.startswith("."))
        files = [f"{folder}{os.sep}{name}" for name, s in suffixes.items() if s in SUFFIXES]
        parts = list(here.relative_to(root).parts)
        at = next((i for i, part in enumerate(parts) if part.lower() in _SPLITS), None)
        # A class may be called "train".
        is_split = at is not None and (at < len(parts) - 1 or _is_split(here))
        split = _SPLITS[parts.pop(at).lower()] if at is not None and is_split else ""
        if len(parts) > 1 or split:  # as in Tiny-ImageNet and Office
            parts = [part for part in parts if part != "images"]
        if files and not parts and (here.parent / _ANNOTATIONS).is_file():
            yield from _annotated(here, files, split)
        elif files:
            yield _Group(tuple(parts), split, files)
    if odd := [f"{n} {s}" for s, n in others.items() if s not in (".txt", ".md", ".db", ".ini")]:
        warn(f"files that are not images are left out: {listing(odd)}")


def _is_split(folder: Path) -> bool:
    """Whether a folder with a split's name has another such beside it."""
    return sum(path.name.lower() in _SPLITS for path in folder.parent.iterdir()) > 1


def _annotated(folder: Path, files: list[str], split: str) -> Iterator[_Group]:
    """Label Tiny-ImageNet's flat validation folder."""
    table = folder.parent / _ANNOTATIONS
    rows = (line.split() for line in read_text(table, 2**28)[0].splitlines())
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    for file in files:
        if (name := Path(file).name) not in classes:
            raise InputError(f"{table} does not give the class of {name}")
        yield _Group((classes[name],), split, [file])


def _has_clients(root: Path, groups: list[_Group], asked: str, tested: str | None) -> bool:
    """Tell <client>/<class>/ from <class>/<anything>/: clients have class names in common."""
    deep = [group.names for group in groups if len(group.names) > 1]
    shallow = [g.files[0] for g in groups if len(g.names) == 1 and g.split != tested]
    if asked == "clients" and (shallow or not deep):
        example = (shallow or groups[0].files)[0]
        raise InputError(
            f"--format clients needs <client>/<class>/ folders, but there is {example}"
        )
    if asked == "clients" or asked == "classes" or not deep:
        return asked == "clients"
    holders = Counter(name for _, name in {(names[0], names[1].casefold()) for names in deep})
    if shallow or max(holders.values()) < 2 or len(holders) < 2 or max(map(len, deep)) > 2:
        deepest = max(deep, key=len)
        raise InputError(
            f"{root}: in {'/'.join(deepest)}, {deepest[0]} may be a class or a client. "
            "Pass --format classes or --format clients, or name a folder further down."
        )
    return True
