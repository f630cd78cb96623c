"""Find and decode image files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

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
        with _opened(file) as image:
            if not resize and image.size != (side, side):
                raise ValueError(f"it is {image.width}×{image.height}, not {side}×{side}")
            rgb = image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        row[:] = np.asarray(rgb).transpose(2, 0, 1)
    return pixels


def read_pictures(files: Sequence[Path], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Decode anybody's pictures as a viewer shows them, to bytes [n, *shape] in grey or RGB."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise InputError(f"image files cannot supply this model's {channels} channels")
    pixels = np.empty((len(files), *shape), dtype=np.uint8)
    for row, file in zip(pixels, files, strict=True):
        with _opened(file) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:
                white = Image.new("RGBA", upright.size, "white")
                upright = Image.alpha_composite(white, upright.convert("RGBA"))
            picture = upright.convert("L" if channels == 1 else "RGB")
            picture = picture.resize((width, height), Image.Resampling.BILINEAR)
        row[:] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return pixels


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
            if image.mode.startswith("I;16"):  # Pillow would clip it at 255, which turns it white.
                shallow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                shallow.getexif().update(image.getexif())
                yield shallow
            else:
                yield image
    except Exception as error:  # A damaged image can raise nearly anything.
        raise InputError(f"cannot use the image {file}: {error}") from None
