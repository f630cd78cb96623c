"""A whole data set, before it is dealt to clients, and the options of reading one."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedbench.config import AbsolutePath, Names, Options, option
from fedbench.data.encoding import Values, folded
from fedbench.data.numbers import Notation
from fedbench.data.partition import Index
from fedbench.data.samples import HALF, Inputs, Normalisation
from fedbench.errors import InputError

#: Far above any real label space; a label past it is damage, and would cost gigabytes of counts.
MOST_CLASSES = 100_000
Warn = Callable[[str], None]
_SPLITS = {"training": "train", "testing": "test", "valid": "val", "validation": "val"}
_SPLITS |= {name: name for name in ("train", "test", "val")}
#: The options of `SourceOptions` that only some readers heed.
COLUMN_OPTIONS = ("label_column", "client_column", "text_columns", "drop_columns")
TABLE_OPTIONS = (*COLUMN_OPTIONS, "decimal", "test_source")


class SourceOptions(Options):
    """How a source is read."""

    format: Literal["auto", "classes", "clients", "csv", "libsvm"] = option(
        "auto",
        "where the path leaves it open: <class>/ or <client>/<class>/ folders, or a text format",
    )
    test_source: AbsolutePath | None = option(None, "a CSV or LIBSVM file of test samples")
    img_size: int | None = option(
        None,
        "resize to this side; by default a common size up to 256 stays, else 64",
        ge=1,
        le=1024,
    )
    normalise: Literal["auto", "half", "unit", "imagenet", "cifar100"] = option(
        "auto", "pixels go to [−1, 1] (`half`, the default), to [0, 1], or by a data set's moments"
    )
    allow_truncated: bool = option(False, "fill an image file that ends early, and go on")
    label_column: str | None = option(None, "by default the one named label, class, target or y")
    client_column: str | None = option(None, "the column that says whose a row is")
    text_columns: Names = option((), "columns of categories that look like numbers, as a,b")
    drop_columns: Names = option((), "columns to leave out, as a,b")
    decimal: Literal[".", ","] | None = option(None, "the decimal mark; by default found out")


@dataclass(frozen=True, eq=False)
class Pool:
    """All samples of a source. Only the labels are in memory; `read` fetches inputs by position."""

    y: Index
    read: Callable[[Index], Inputs]
    class_names: list[str]
    normalisation: Normalisation | None = None
    #: The source's own test samples, if it has any.
    is_test: NDArray[np.bool_] | None = None
    #: Each sample's natural client, if it has any. A test sample with −1 is the global set's.
    owners: Index | None = None
    owner_names: list[str] = field(default_factory=list)
    #: The columns of a table, which has no inputs until an encoding has been fitted.
    table: Mapping[str, Values] | None = None
    #: How each of a table's files writes its numbers.
    notations: Sequence[Notation] = ()
    #: Whether there may be more features than it shows, which are 0 in all its samples.
    open_ended: bool = False
    #: How many samples the complete data set has, if it is a known one.
    complete_size: int | None = None
    #: Those of `TABLE_OPTIONS` that its reader has heeded.
    heeded: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Inputs, y: NDArray[Any], class_names: list[str], **more: Any) -> "Pool":
        """Wrap inputs that are in memory, or mapped. Images of bytes go to [−1, 1]."""
        pixels = x.ndim == 4 and x.dtype == np.uint8
        usual: dict[str, Any] = {"normalisation": HALF.for_channels(x.shape[1]) if pixels else None}
        return cls(y.astype(np.int64), x.__getitem__, class_names, **usual | more)

    def take(self, chosen: Index) -> "Pool":
        """Return these samples, in this order. Not for tables."""
        masks = {name: getattr(self, name) for name in ("y", "is_test", "owners")}
        taken = {name: values[chosen] for name, values in masks.items() if values is not None}
        return replace(self, read=lambda index: self.read(chosen[index]), **taken)

    def chunks(self, positions: Index) -> Iterable[Inputs]:
        """Yield the inputs at `positions` in pieces of bounded size; at least one piece."""
        first = self.read(np.zeros(1, dtype=np.int64))
        step = max(1, 2**21 // max(1, first.size))
        starts = range(0, len(positions), step)
        return (self.read(positions[i : i + step]) for i in starts) if starts else [first[:0]]


def test_mask(num_train: int, num_test: int) -> NDArray[np.bool_]:
    """Mark the test samples of a pool in which they follow the training samples."""
    return np.arange(num_train + num_test) >= num_train


def split_in(name: str) -> tuple[str, str]:
    """Return the split that a name tells ("train", "val", "test" or ""), and its other words."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())
    told = next((word for word in reversed(words) if word in _SPLITS), "")
    return _SPLITS.get(told, ""), "_".join(word for word in words if word != told)


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names as text, or as numbers if all are."""
    found = sorted(set(names))
    if all(re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", name, re.ASCII) for name in found):
        found.sort(key=float)
    return found


def numbered(
    names: Sequence[str], *, counting: bool = False, fold: bool = False
) -> tuple[Index, list[str]]:
    """Number names from 0. With `counting`, client_2 precedes client_10; with `fold`, A is a."""
    spellings: dict[str, str] = {}
    keys = {name: folded(name) if fold else name for name in sorted(set(names))}
    for name, key in keys.items():
        spellings.setdefault(key, name)
    distinct = in_order(spellings.values())
    if counting:
        distinct.sort(key=lambda name: re.sub(r"\d+", lambda d: d[0].zfill(20), name.casefold()))
    positions = {keys[name]: i for i, name in enumerate(distinct)}
    return np.array([positions[keys[name]] for name in names], dtype=np.int64), distinct


def labelled(
    values: Iterable[object], where: object, *, fold: bool = False
) -> tuple[Index, list[str]]:
    """Treat labels of any type as categories. 1, 1.0 and +1 are one class."""
    texts = [
        str(int(v)) if isinstance(v, float) and v.is_integer() else str(v).strip() for v in values
    ]
    y, names = numbered(texts, fold=fold)
    if "nan" in names:
        raise InputError(f"{where}: sample {texts.index('nan') + 1} has no label")
    if len(names) > min(MOST_CLASSES, max(20, len(y) // 2)):
        raise InputError(
            f"{where}: {len(y)} samples have {len(names)} labels, which are no classes"
        )
    return y, names
