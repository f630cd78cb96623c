"""Find and decode image files."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from fedbench.errors import InputError, listing

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
MOST_PIXELS = 120_000_000
#: A size that all images have is kept up to the first side; otherwise they get the second.
_KEPT_SIDE, _USUAL_SIDE = 256, 64
#: Formats whose decoders start no other program.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_ORIENTATION = 0x0112
File = Path | str | IO[bytes]


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or one that tools leave behind."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir")) or name == "Thumbs.db"


def subfolders(folder: Path) -> list[Path]:
    """List the folders in `folder` by name, without those that tools leave behind."""
    found = (path for path in folder.iterdir() if path.is_dir())
    return _by_name(path for path in found if not is_stray(path.name))


def image_files(folder: Path) -> list[Path]:
    """List the images in `folder` by name, without hidden files."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    return _by_name(path for path in found if not is_stray(path.name))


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


def common_shape(
    files: Iterable[File], side: int | None, warn: Callable[[str], None]
) -> tuple[int, int, int]:
    """Choose (channels, height, width) from the files' headers, naming all that are unreadable."""
    sizes, grey, problems = set(), True, []
    for file in files:
        try:
            with _opened(file, decode=False) as image:
                # To look further, Pillow would decode a PNG. It turns a TIFF's size itself.
                tagged = image.format == "JPEG" or "exif" in image.info
                turned = tagged and image.getexif().get(_ORIENTATION, 1) > 4
                sizes.add(image.size if turned else image.size[::-1])
                grey &= Image.getmodebase(image.mode) == "L"
        except InputError as error:
            problems.append(error)
    if problems:
        raise InputError(listing(problems, 5))
    if side is None and len(sizes) == 1 and max(max(sizes)) <= _KEPT_SIDE:
        return 1 if grey else 3, *max(sizes)
    if side is None:
        warn(f"the images are resized to {_USUAL_SIDE}×{_USUAL_SIDE}; --img_size changes that")
    return 1 if grey else 3, side or _USUAL_SIDE, side or _USUAL_SIDE


def resized(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Resize bytes [n, channels, H, W] as `read_pictures` does."""
    planes = map(Image.fromarray, pixels.reshape(-1, *pixels.shape[2:]))
    done = [np.asarray(plane.resize((side, side), Image.Resampling.BILINEAR)) for plane in planes]
    return np.array(done, dtype=np.uint8).reshape(*pixels.shape[:2], side, side)


def read_pictures(
    files: Sequence[File], shape: tuple[int, ...], *, truncated: bool = False
) -> NDArray[np.uint8]:
    """Decode anybody's pictures as a viewer shows them, to bytes [n, *shape] in grey or RGB."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise InputError(f"image files cannot supply this model's {channels} channels")
    pixels = np.empty((len(files), *shape), dtype=np.uint8)
    for row, file in zip(pixels, files, strict=True):
        with _opened(file) as image, _tolerating(truncated):
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:
                white = Image.new("RGBA", upright.size, "white")
                upright = Image.alpha_composite(white, upright.convert("RGBA"))
            picture = upright.convert("L" if channels == 1 else "RGB")
            picture = picture.resize((width, height), Image.Resampling.BILINEAR)
        row[:] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return pixels


@contextmanager
def _tolerating(truncated: bool) -> Iterator[None]:
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, truncated
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


@contextmanager
def _opened(file: File, *, decode: bool = True) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS // 10**6} million pixels")
            image.filename = ""  # Or Pillow maps the file, which scrambles a turned TIFF.
            deep = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
            if image.mode in ("I", "F") and not deep:
                raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
            if decode and deep:  # Pillow would clip it to white.
                shallow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                shallow.getexif().update(image.getexif())
                yield shallow
            else:
                yield image
    except Exception as error:  # A damaged image can raise nearly anything.
        raise InputError(f"cannot use the image {file}: {error}") from None
