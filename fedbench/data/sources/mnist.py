"""MNIST (LeCun and Cortes) and Fashion-MNIST (Xiao et al., 2017), from their four IDX files."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedbench.data.sources.archives import room_for
from fedbench.data.sources.libsvm import open_packed
from fedbench.data.sources.pool import Pool, test_mask
from fedbench.errors import InputError, listing

FASHION_CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]
_FILES = [
    f"{split}-{kind}" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]


def idx_files(folder: Path) -> dict[str, Path]:
    """Find the files, packed or not, here or in raw/."""
    files = sorted(file for place in ("", "raw") for file in (folder / place).glob("*ubyte*"))
    named = {re.sub(r".ubyte(\.gz)?$", "", file.name).replace(".", "-"): file for file in files}
    return {name: file for name, file in named.items() if name in _FILES and file.is_file()}


def read_mnist(folder: Path, *, fashion: bool) -> Pool:
    """Read the training and the test set."""
    files = idx_files(folder)
    if missing := [f"{name}-ubyte" for name in _FILES if name not in files]:
        raise InputError(f"{folder} lacks {listing(missing)}")
    x, y, test_x, test_y = (_read_idx(files[name], int(name[-1])) for name in _FILES)
    if (len(x), len(test_x), x.shape[1:]) != (len(y), len(test_y), test_x.shape[1:]):
        raise InputError(f"{folder}: the images and labels do not belong together")
    labels = np.concatenate([y, test_y])
    digits = [str(c) for c in range(max(10, int(labels.max()) + 1))]
    return Pool.of(
        np.concatenate([x, test_x])[:, None],
        labels,
        FASHION_CLASSES if fashion and len(digits) == 10 else digits,
        is_test=test_mask(len(y), len(test_y)),
    )


def _read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    try:
        with open_packed(path) as file:
            magic, *shape = struct.unpack(f">{axes + 1}I", file.read(4 * (axes + 1)))
            if magic != 0x800 + axes or not 0 < math.prod(shape) <= room_for(path):
                raise ValueError(f"its header has the magic number {magic} and the shape {shape}")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"cannot read {path} as an IDX file: {error}") from None
