"""Find and decode image files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedbench.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}


def subfolders(folder: Path) -> list[Path]:
    """List the folders in `folder` by name, without those that tools leave behind."""
    found = (path for path in folder.iterdir() if path.is_dir())
    return _by_name(path for path in found if not path.name.startswith((".", "__MACOSX")))


def image_files(folder: Path) -> list[Path]:
    """List the images in `folder` by name, without hidden files."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    return _by_name(path for path in found if not path.name.startswith("."))


def _by_name(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.name)


def read_images(files: Sequence[Path], side: int, *, resize: bool) -> NDArray[np.uint8]:
    """Decode to RGB bytes [n, 3, side, side]. Other sizes are resized (bilinear) or refused."""
    pixels = np.empty((len(files), 3, side, side), dtype=np.uint8)
    for row, file in zip(pixels, files, strict=True):
        try:
            with Image.open(file) as image:
                if not resize and image.size != (side, side):
                    raise ValueError(f"it is {image.width}×{image.height}, not {side}×{side}")
                rgb = image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        except Exception as error:  # A damaged image can raise nearly anything.
            raise InputError(f"cannot use the image {file}: {error}") from None
        row[:] = np.asarray(rgb).transpose(2, 0, 1)
    return pixels
