"""Turn the columns of a table into a model's input, by what was fitted on the training rows."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedbench.data.numbers import Notation, is_missing
from fedbench.errors import InputError

#: A column's values: floats with NaN for the missing, or strings made by `category`.
Values = NDArray[Any]
MOST_CATEGORIES = 500


def folded(text: str) -> str:
    """Return what different spellings of one word have in common."""
    word = " ".join(normalize("NFC", text).casefold().split())
    # A data frame turns a column of codes into floats as soon as one is missing.
    return re.sub(r"^(-?\d+)\.0$", r"\1", word)


def category(text: str) -> str:
    """Return `folded(text)`, or "" if it is missing."""
    return "" if is_missing(word := folded(text)) else word


class Column(BaseModel):
    """A number becomes (value − mean) / std, and 0 if missing. A text becomes one-hot."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    #: None for a number. Any other text than these gives all zeros.
    categories: list[str] | None = None
    #: Whether its table was written with them, so that a later `1.234` is in doubt.
    decimal_commas: bool = False

    @classmethod
    def fit(cls, name: str, values: Values) -> "Column":
        """Take the moments, or the most frequent of the texts that occur more than once."""
        if values.dtype == object:
            counts = Counter(sorted(values)).most_common(MOST_CATEGORIES)
            return cls(name=name, categories=sorted(text for text, n in counts if n > 1))
        known = np.sort(values[~np.isnan(values)])
        if not len(known) or known[0] == known[-1]:
            return cls(name=name, mean=known[0] if len(known) else 0)
        return cls(name=name, mean=known.mean(), std=known.std() or 1)

    def encode(self, values: Values) -> NDArray[np.float32]:
        """Return [n, 1] for a number, and [n, categories] for a text."""
        if self.categories is None:
            scaled = np.nan_to_num((values - self.mean) / self.std).clip(-1e30, 1e30)
            return scaled.astype(np.float32)[:, None]
        positions = {text: i for i, text in enumerate(self.categories)}
        codes = np.array([positions.get(text, -1) for text in values], dtype=np.int64)
        hot: NDArray[np.float32] = (codes[:, None] == np.arange(len(positions))).astype(np.float32)
        return hot


def confirm(notations: Iterable[Notation], columns: Iterable[Column]) -> None:
    """Refuse a file whose points may mark thousands, if the columns were fitted on such files."""
    commas = any(column.decimal_commas for column in columns)
    for notation in notations:
        if notation.doubt and commas:
            raise InputError(notation.doubt)


def encode(columns: Sequence[Column], table: Mapping[str, Values]) -> NDArray[np.float32]:
    """Return the inputs [n, features] of a table's rows."""
    return np.hstack([column.encode(table[column.name]) for column in columns])
