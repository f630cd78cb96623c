"""Read text however it was saved, and write files so that a kill never leaves half of one."""

import json
import os
import tomllib
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fedbench.errors import InputError, listing

PARTIAL = ".partial"
_LARGEST_TABLE = 2**28  # bytes


def expand(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib would raise)


def read_text(path: Path, largest: int) -> tuple[str, str]:
    """Return a text file of at most `largest` bytes, and its encoding: Unicode, else Windows'."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > largest or len(content := file.read(largest + 1)) > largest:
                raise ValueError(f"it is larger than {largest >> 20} MiB")
        encoding: str = json.detect_encoding(content)
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            text = content.decode(encoding := "cp1252")
        if "\0" in text:
            raise ValueError("it is not text")
    except (OSError, ValueError) as error:
        cause = "it is not text" if isinstance(error, UnicodeError) else error
        raise InputError(f"cannot read {path}: {cause}") from None
    return text, encoding


def read_table(path: Path, largest: int = _LARGEST_TABLE) -> dict[str, Any]:
    """Return the table in a .toml file, or the object in a JSON file. No key may come twice."""
    text = read_text(path, largest)[0].replace("\r\n", "\n").replace("\r", "\n")
    try:
        is_toml = path.suffix.lower() == ".toml"
        table = tomllib.loads(text) if is_toml else json.loads(text, object_pairs_hook=each_once)
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f"cannot read {path}: it must hold one table of options")
    return table


def each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, or raise a `ValueError` where a later value would hide an earlier one."""
    if len(table := dict(pairs)) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise ValueError(f"it has {listing(repr(key) for key, n in counts.items() if n > 1)} twice")
    return table


def toml_text(text: object) -> str:
    """Return a TOML string."""
    return json.dumps(str(text), ensure_ascii=False)


def partial_path(path: Path) -> Path:
    """Return an unused name beside `path`, under which to build it."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the name `path` only once it is whole.

    `durable` also waits for the disk, so that the file survives a power cut.
    """
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        if durable:
            sync(partial)
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until the file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, atomically."""
    with atomic(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    """Replace `path` with strict, indented JSON."""
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())
