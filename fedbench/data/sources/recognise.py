"""Tell from a path what kind of data it holds, and read it."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fedbench.data import delimited
from fedbench.data.npz import is_npz_layout
from fedbench.data.sources import svhn
from fedbench.data.sources.archives import is_archive, unpack
from fedbench.data.sources.arrays import read_arrays
from fedbench.data.sources.cifar import CIFAR
from fedbench.data.sources.femnist import leaf_files, processed_folder, read_leaf, read_processed
from fedbench.data.sources.folders import read_folders
from fedbench.data.sources.images import SUFFIXES, is_stray
from fedbench.data.sources.libsvm import open_packed, read_libsvm
from fedbench.data.sources.mnist import idx_files, read_mnist
from fedbench.data.sources.pfllib import read_pfllib
from fedbench.data.sources.pool import Pool, SourceOptions, Warn
from fedbench.data.sources.tables import read_tables
from fedbench.errors import InputError, listing

_LIBSVM_LINE = re.compile(rb"^\W*[-+.\deE]+\s+\d+:\S", re.MULTILINE)


def read_path(path: Path, options: SourceOptions, stack: ExitStack, warn: Warn) -> Pool:
    """Read a file, a folder or an archive, which stays unpacked until `stack` closes."""
    if is_archive(path):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedbench")))
        unpack(path, folder)
        path = folder
    # An archive, or a folder that one was unpacked into, often holds one folder of everything.
    while path.is_dir() and len(inside := _contents(path)) == 1 and _wraps(inside[0]):
        path = inside[0]
    return _read_folder(path, options, warn) if path.is_dir() else _read_file(path, options, warn)


def _contents(folder: Path) -> list[Path]:
    """List what may be data."""
    found = (path for path in sorted(folder.iterdir()) if not is_stray(path.name))
    return [path for path in found if not re.match(r"readme|licen[cs]e", path.name, re.I)]


def _wraps(path: Path) -> bool:
    if not path.is_dir() or path.is_symlink() or path.name.lower() in ("train", "test"):
        return False
    inside = _contents(path)
    return any(p.is_dir() for p in inside) or not any(p.suffix.lower() in SUFFIXES for p in inside)


def _read_folder(folder: Path, options: SourceOptions, warn: Warn) -> Pool:
    if options.format in ("classes", "clients"):
        return read_folders(folder, options, warn)
    if is_npz_layout(folder):
        return read_pfllib(folder)
    for cifar in CIFAR.values():
        if cifar.lies_in(folder):
            return cifar.read(folder)
    if idx_files(folder):
        return read_mnist(folder, fashion="fashion" in "".join(folder.parts[-2:]).lower())
    if (folder / svhn.FILES[0]).is_file():
        return svhn.read_svhn(folder)
    if processed := processed_folder(folder):
        return read_processed(processed)
    if files := leaf_files(folder):
        return read_leaf(files)
    if any(folder.glob("*.npy")):
        return read_arrays(folder, warn)
    if any(path.is_dir() for path in _contents(folder)):
        return read_folders(folder, options, warn)
    files = [file for file in _contents(folder) if file.suffix.lower() not in SUFFIXES]
    tests = {_test_file_of(file) for file in files}
    if len(choices := [file for file in files if file not in tests]) > 1:
        raise InputError(f"{folder} holds {listing(f.name for f in choices)}: name one of them")
    return _read_file(choices[0], options, warn) if choices else read_folders(folder, options, warn)


def _test_file_of(file: Path) -> Path | None:
    """Find a9a.t beside a9a, or x_test.csv beside x_train.csv."""
    stem, packed = re.split(r"(?=\.(?:bz2|gz|xz)$|$)", file.name, maxsplit=1)
    swapped = file.name.replace("train", "test").replace("Train", "Test")
    found = (file.with_name(name) for name in (f"{stem}.t{packed}", swapped) if name != file.name)
    return next(filter(Path.is_file, found), None)


def _read_file(file: Path, options: SourceOptions, warn: Warn) -> Pool:
    suffix = file.suffix.lower()
    if suffix == ".npz":
        return read_arrays(file, warn)
    if suffix == ".json":
        return read_leaf([file])
    if suffix in (".npy", ".mat", ".pt") or "ubyte" in file.name:
        raise InputError(f"{file} is one file of a data set: name its folder")
    if suffix in (".xls", ".xlsx", ".ods", ".parquet", ".jsonl"):
        raise InputError(f"save {file} as CSV; Parquet and JSON Lines can be given as hf:PATH")
    test = options.test_source or _test_file_of(file)
    if test and not options.test_source:
        warn(f"{test} is taken as the test set; if it is none, rename it")
    if test and test.exists() and test.samefile(file):
        raise InputError(f"{file} cannot be its own test set")
    if options.format == "libsvm" or (options.format != "csv" and is_libsvm(file)):
        return read_libsvm(file, test)
    return read_tables(file, test, options, warn)


def is_libsvm(file: Path) -> bool:
    """Whether a file starts like one."""
    if file.suffix.lower() in delimited.SUFFIXES:
        return False
    try:
        with open_packed(file) as opened:
            return bool(_LIBSVM_LINE.search(opened.read(2**16).removeprefix(b"\xef\xbb\xbf")))
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"cannot read {file}: {error}") from None
