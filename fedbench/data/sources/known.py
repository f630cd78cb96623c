"""Open any source: a data set that is known by name, one from the hub, or a path."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedbench.core.errors import InputError, listing, suggestion
from fedbench.core.files import expand
from fedbench.data.repeats import each_once
from fedbench.data.sources.datasets import generated
from fedbench.data.sources.datasets.cifar import CIFAR
from fedbench.data.sources.datasets.digits import read_digits
from fedbench.data.sources.datasets.download import fetch
from fedbench.data.sources.datasets.mnist import idx_files, read_mnist
from fedbench.data.sources.datasets.svhn import FILES as SVHN_FILES
from fedbench.data.sources.hub import read_hub
from fedbench.data.sources.labels import check_test_classes
from fedbench.data.sources.libsvm import read_libsvm
from fedbench.data.sources.parts import Part
from fedbench.data.sources.pool import Pool, SourceOptions, Warn
from fedbench.data.sources.recognise import is_libsvm, read_path
from fedbench.data.tabular.leaks import without_leaks

_LIBSVM = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary.html"
_OFFICE_CALTECH = ("Office_Caltech10", "office_caltech10")
_OFFICE_HOME = ("OfficeHome/OfficeHomeDataset_10072016", "OfficeHome", "OfficeHomeDataset_10072016")
_COVTYPE = ("covtype", "covtype.libsvm.binary", "covtype.libsvm.binary.bz2")
#: For each name: its places under `data_root`, its number of samples, and where to get it by hand.
_KNOWN: dict[str, tuple[tuple[str, ...], int | None, str]] = {
    "mnist": (("MNIST/raw", "MNIST", "mnist"), 70_000, ""),
    "fmnist": (("FashionMNIST/raw", "FashionMNIST", "fashion-mnist", "fmnist"), 70_000, ""),
    "cifar10": (("cifar-10-batches-py", "cifar-10-batches-bin", "cifar10"), 60_000, ""),
    "cifar100": (("cifar-100-python", "cifar-100-binary", "cifar100"), 60_000, ""),
    "svhn": (("SVHN", "svhn"), 99_289, ""),
    "tinyimagenet": (("tiny-imagenet-200", "tinyimagenet"), 110_000, "http://cs231n.stanford.edu"),
    "femnist": (("FEMNIST", "femnist"), None, "https://leaf.cmu.edu"),
    "pacs": (("PACS/kfold", "PACS", "pacs"), 9_991, "its authors (Li et al., 2017)"),
    "vlcs": (("VLCS", "vlcs"), 10_729, "its authors (Fang et al., 2013)"),
    "officecaltech10": (_OFFICE_CALTECH, 2_533, "its authors (Gong et al., 2012)"),
    "officehome": (_OFFICE_HOME, 15_588, "its authors (Venkateswara et al., 2017)"),
    "a9a": (("a9a",), 48_842, _LIBSVM),
    "covtype": (_COVTYPE, 581_012, _LIBSVM),
    "rcv1": (("rcv1", "rcv1_train.binary", "rcv1_train.binary.bz2"), 20_242, _LIBSVM),
    "susy": (("SUSY", "SUSY.xz"), 5_000_000, _LIBSVM),
}
#: These data sets may also lie in `data_root` itself, as these files or folders.
_IN_THE_ROOT = {"svhn": SVHN_FILES, "tinyimagenet": ("train", "val")}
_OTHER_NAMES = {"fashionmnist": "fmnist", "tinyimagenet200": "tinyimagenet", "generated": "fcube"}
_OTHER_NAMES["offciecaltech10"] = "officecaltech10"  # as FedDAF's code spells it
NAMES = [*_KNOWN, "digits", "fcube", "synthetic:A,B", "synthetic:iid"]
_NUMBER = r"(\d{1,3}(?:\.\d+)?)"


@dataclass(frozen=True)
class Request:
    """The options, places and callbacks with which a source is read."""

    options: SourceOptions
    data_root: Path
    #: Where a known data set's files are, if they are not under `data_root`.
    path: Path | None
    num_clients: int | None
    seed: int
    say: Callable[[str], None]
    warn: Warn


def known_name(source: str) -> str | None:
    """Return the name of a known data set, however `source` spells it."""
    name = re.sub(r"[-_ ]", "", source.lower())
    name = _OTHER_NAMES.get(name, name)
    return name if name in NAMES or re.match(r"synthetic($|[:(])", name) else None


def source_name(source: str) -> str:
    """Return the name by which a federation records its source, and a report cites it."""
    name = Path(source).name
    # The data sets that come with fedbench have no files, so a folder of such a name is other data.
    is_namesake = known_name(name) not in (None, *_KNOWN) and expand(source).exists()
    return f"{name} (own data)" if is_namesake else name


def open_source(source: str, request: Request, stack: ExitStack) -> Pool:
    """Read `source`, and check it for leaks. The pool is usable until `stack` closes."""
    pool = replace(read_source(source, request, stack), options=request.options)
    check_test_classes(pool)
    # The inputs of a known data set are as its authors meant them.
    if pool.complete_size is None and (source.startswith("hf:") or expand(source).exists()):
        pool = without_leaks(pool, request.warn)
    return each_once(pool, request.warn) if request.options.repeats == "drop" else pool


def read_source(source: str, request: Request, stack: ExitStack) -> Pool:
    """Read all that `source` holds. An existing path wins over a data set of the same name."""
    if request.path is not None and not request.path.exists():
        raise InputError(f"--source {request.path} does not exist")
    if source.startswith("hf:"):
        name = source.removeprefix("hf:")
        pool = read_hub(name, request.options, request.say, request.warn)
        return replace(pool, sources=[expand(name) if expand(name).exists() else source])
    if request.path is None and source and (path := expand(source)).exists():
        pool = read_path(path.absolute(), request.options, stack, request.warn)
        return replace(pool, sources=[path])
    if (known := known_name(source)) is None:
        raise InputError(
            f"{source} is neither a file, a folder, a setting nor one of {listing(NAMES, 30)}."
            f"{suggestion(source, NAMES)}"
        )
    return open_known(known, request, stack)


def open_known(name: str, request: Request, stack: ExitStack) -> Pool:
    """Read, download or draw a known data set."""
    if name not in _KNOWN:
        if request.path is not None:
            raise InputError(f"{name} comes with fedbench, and takes no --source")
        pool = read_digits() if name == "digits" else _draw(name, request)
        return replace(pool, sources=[name], options=request.options)
    path = request.path or _locate(name, request)
    # These get a random quarter as their test set, so a test file beside them is not read.
    quartered = name in ("covtype", "rcv1", "susy") and not request.options.test_source
    if quartered and path.is_file() and is_libsvm(path):
        pool = read_libsvm([Part(path)], request.warn)
    elif name in CIFAR:
        pool = CIFAR[name].read(path)
    elif name in ("mnist", "fmnist") and path.is_dir() and idx_files(path):
        pool = read_mnist(path, fashion=name == "fmnist")
    else:
        pool = read_path(path, request.options, stack, request.warn)
    if quartered:
        pool = pool if pool.is_test is None else pool.take(np.flatnonzero(~pool.is_test))
        order = np.random.RandomState(request.seed).permutation(len(pool.y))
        pool = replace(pool, is_test=order >= math.floor(0.75 * len(order)))
    entries = _IN_THE_ROOT.get(name, [""]) if path == request.data_root else [""]
    # A reader names its files where their folder is often shared with other data sets.
    sources = pool.sources or [path / entry for entry in entries]
    return replace(pool, complete_size=_KNOWN[name][1], options=request.options, sources=sources)


def _draw(name: str, request: Request) -> Pool:
    if name == "fcube":
        return generated.fcube(request.num_clients or 4, request.seed)
    found = re.fullmatch(rf"synthetic[:(](?:iid|{_NUMBER}[,:]{_NUMBER})\)?", name, re.ASCII)
    if not found:
        raise InputError(f"write {name} as synthetic:1,1 for α and β, or as synthetic:iid")
    spread = (float(found[1]), float(found[2])) if found[1] else None
    return generated.synthetic(spread, request.num_clients or 30, request.seed)


def _locate(name: str, request: Request) -> Path:
    """Return where a known data set lies, after downloading it if that is possible."""
    root, (places, _, provider) = request.data_root, _KNOWN[name]
    if name in _IN_THE_ROOT and all((root / entry).exists() for entry in _IN_THE_ROOT[name]):
        return root
    found = next(filter(Path.exists, (root / place for place in places)), None)
    if found and (provider or name in CIFAR or len(idx_files(found)) == 4):
        return found
    if provider:
        raise InputError(
            f"{name} cannot be downloaded automatically. Get it from {provider} and put it at "
            f"{root / places[0]}, or name its place with --source."
        )
    if name in CIFAR:
        return CIFAR[name].obtain(root, request.say)
    folder = found or root / places[0]
    for url, md5 in official_files(name):
        if not (file := folder / url.rpartition("/")[2]).exists():
            fetch(url, md5, file, request.say)
    return folder


def official_files(name: str) -> list[tuple[str, str]]:
    """Return the address and the MD5 of each file, as torchvision has them."""
    from torchvision.datasets import MNIST, SVHN, FashionMNIST  # Importing takes a second.

    if name == "svhn":
        return [(url, md5) for url, _, md5 in (SVHN.split_list[s] for s in ("train", "test"))]
    kind = MNIST if name == "mnist" else FashionMNIST
    mirror = max(kind.mirrors, key=lambda url: url.startswith("https"))
    return [(mirror + file, md5) for file, md5 in kind.resources]
