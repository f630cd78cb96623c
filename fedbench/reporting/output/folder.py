"""Name and write a report's files, without touching any other file in its folder."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedbench.core.errors import InputError, listing
from fedbench.core.files import atomic

#: The file that lists which files the last report wrote.
_LEDGER = ".fedbench-report"
_OWN_NAME = re.compile(r"(figures/|tables/)?\w[\w.-]*\.(html|md|csv|tex|bib|txt|pdf|png)")


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` into `out`, and delete those of the last report that are not among them."""
    present = {name for name in files if os.path.lexists(out / name)}
    earlier = set[str]()
    with suppress(FileNotFoundError):
        lines = (out / _LEDGER).read_text("utf-8", "replace").splitlines()
        earlier = set(filter(_OWN_NAME.fullmatch, lines))
    if foreign := sorted(present - earlier):
        raise InputError(
            f"no report wrote {listing(foreign, 3)} in {out}, so none will replace it. "
            "Move it, or choose another --out."
        )
    # List the files before writing them, so that the next report knows them even after a kill.
    _write(out / _LEDGER, "\n".join(sorted({*earlier, *files})).encode())
    for name, content in files.items():
        _write(out / name, content)
    for name in earlier - files.keys():
        (out / name).unlink(missing_ok=True)
    _write(out / _LEDGER, "\n".join(sorted(files)).encode())


def unused_name(title: str, taken: set[str]) -> str:
    """Return a file name that is safe on any system and in LaTeX, and add it to `taken`."""
    name = stem = re.sub(r"[^a-z0-9]+", "_", title.lower())[:100].strip("_") or "table"
    number = 1
    while name in taken:
        name = f"{stem}_{(number := number + 1)}"
    taken.add(name)
    return name


def _write(path: Path, content: bytes) -> None:
    with atomic(path, durable=False) as file:
        file.write(content)
