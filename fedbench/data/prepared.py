"""fedbench's own format for a federation: a JSON manifest and memory-mapped `.npy` files."""

import errno
import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from scipy import sparse

from fedbench.data.federation import (
    FORMAT_VERSION,
    SPLITS,
    Description,
    Digest,
    Federation,
    Manifest,
    Split,
)
from fedbench.data.samples import Inputs, Samples
from fedbench.errors import InputError, check_version
from fedbench.files import partial_path, write_bytes

MANIFEST = "manifest.json"
_GLOBAL_TEST, _VALIDATION = "global_test", "validation"


def _stem(client_id: int | None, split: str) -> str:
    return f"clients/{client_id}/{split}"


class PreparedFederation(Federation):
    """A folder written by `write_federation`."""

    @classmethod
    def open(cls, path: Path) -> "PreparedFederation":
        """Read the manifest and check that every file is there, without opening a shard."""
        file = path / MANIFEST
        try:
            text = file.read_text(encoding="utf-8-sig")
            version = json.loads(text)["format_version"]
            manifest = Manifest.model_validate_json(text) if version == FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is not a federation's manifest: {error}") from None
        check_version(file, version, FORMAT_VERSION)
        assert manifest is not None
        federation = cls(path, manifest)
        federation._check_files()
        return federation

    def shard(self, client_id: int, split: Split) -> Samples:
        """Map one client's training or test samples."""
        counts = self.manifest.train_counts if split == "train" else self.manifest.test_counts
        samples = self._read(_stem(client_id, split), counts[client_id])
        if split == "test" or not self.manifest.noise or not self.manifest.noise[client_id].std:
            return samples
        noise = np.array(self.manifest.noise[client_id], dtype=np.float32)
        return replace(samples, noise=np.tile(noise, (len(samples), 1)))

    def global_test(self) -> Samples:
        """Map the global test set."""
        assert self.manifest.global_counts is not None
        return self._read(_GLOBAL_TEST, self.manifest.global_counts)

    def validation(self) -> Samples | None:
        """Map the target's validation samples, if it has any."""
        counts = self.manifest.validation_counts
        return self._read(_stem(self.manifest.target, _VALIDATION), counts) if counts else None

    def _read(self, stem: str, counts: list[int]) -> Samples:
        try:
            if self.manifest.sparse:
                x = sparse.load_npz(self.path / f"{stem}_x.npz")
                x.check_format()
            else:
                x = np.load(self.path / f"{stem}_x.npy", mmap_mode="r" if any(counts) else None)
            samples = Samples(
                x, np.load(self.path / f"{stem}_y.npy"), normalisation=self.manifest.normalisation
            )
            if samples.label_counts(len(counts)).tolist() != counts:
                raise ValueError("the labels are not those that the manifest counts")
        except Exception as error:  # A damaged header can raise nearly anything.
            raise InputError(f"{self.path / stem}_*.npy is damaged: {error}") from None
        return samples

    def _check_files(self) -> None:
        manifest = self.manifest
        sizes = {
            _stem(client_id, split): sum(counts)
            for split, table in zip(
                SPLITS, (manifest.train_counts, manifest.test_counts), strict=True
            )
            for client_id, counts in enumerate(table)
        }
        if manifest.global_counts is not None:
            sizes[_GLOBAL_TEST] = sum(manifest.global_counts)
        for stem, n in sizes.items():
            inputs = (
                ("x.npz", 0) if manifest.sparse else ("x.npy", n * math.prod(manifest.input_shape))
            )
            for suffix, least in (inputs, ("y.npy", n * 8)):
                file = self.path / f"{stem}_{suffix}"
                if not file.is_file() or file.stat().st_size <= least:
                    raise InputError(
                        f"{file} is missing or cut short: the manifest lists {n} samples there. "
                        f"Delete {self.path} and prepare it again."
                    )


class Stream(NamedTuple):
    """One set on its way to the disk: its labels, and its inputs in one piece or more."""

    y: NDArray[np.int64]
    chunks: Iterable[Inputs]

    @classmethod
    def of(cls, samples: Samples) -> "Stream":
        """Wrap samples that are in memory."""
        return cls(samples.y, [samples.x])


def check_destination(path: Path) -> None:
    """Refuse a folder that holds anything but a federation."""
    taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if taken and not (path / MANIFEST).is_file():
        raise InputError(f"{path} exists and is not a federation. Choose another --out.")


def write_federation(
    path: Path,
    description: Description,
    clients: Iterable[tuple[Stream, Stream]],
    global_test: Stream | None,
    validation: Stream | None = None,
) -> PreparedFederation:
    """Store each client's (train, test), one at a time. The folder appears only when it is whole.

    If `path` already holds the same federation it is kept; a different one is never replaced.
    """
    check_destination(path)
    partial, digest = partial_path(path), Digest()
    digest.add(description.model_dump_json(include={"normalisation", "noise"}))
    first: Inputs = None

    def store(stem: str, stream: Stream) -> list[int]:
        nonlocal first
        (partial / stem).parent.mkdir(parents=True, exist_ok=True)
        first = _write_inputs(partial / f"{stem}_x", stream, digest)
        np.save(partial / f"{stem}_y.npy", stream.y)
        digest.add(stream.y)
        return [int(n) for n in np.bincount(stream.y, minlength=len(description.class_names))]

    try:
        counts = [
            (store(_stem(k, "train"), train), store(_stem(k, "test"), test))
            for k, (train, test) in enumerate(clients)
        ]
        global_counts = store(_GLOBAL_TEST, global_test) if global_test else None
        validation_counts = None
        if validation and len(validation.y):
            validation_counts = store(_stem(description.target, _VALIDATION), validation)
        manifest = Manifest(
            **dict(description),
            input_shape=first.shape[1:],
            sparse=sparse.issparse(first),
            digest=str(digest),
            train_counts=[train for train, _ in counts],
            test_counts=[test for _, test in counts],
            global_counts=global_counts,
            validation_counts=validation_counts,
        )
        write_bytes(partial / MANIFEST, manifest.model_dump_json().encode())
        _publish(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    federation = PreparedFederation.open(path)
    # Standardised inputs are equal in any unit, so the digest does not tell encodings apart.
    meaning = attrgetter("digest", "class_names", "columns")
    if meaning(federation.manifest) != meaning(manifest):
        raise InputError(f"{path} holds a different federation. Delete it, or write elsewhere.")
    return federation


def _write_inputs(stem: Path, stream: Stream, digest: Digest) -> Inputs:
    """Write the pieces as one file, and return the first. Only sparse ones are held together."""
    first = next(chunks := iter(stream.chunks))
    shape = (len(stream.y), *first.shape[1:])
    digest.add(f"{shape}{first.dtype}")
    if sparse.issparse(first):
        whole = sparse.vstack([first, *chunks], "csr")
        sparse.save_npz(stem.with_suffix(".npz"), whole, compressed=False)
        digest.add(whole.indptr.astype(np.int64), whole.indices.astype(np.int64), whole.data)
        return first
    if (size := math.prod(shape) * first.itemsize) > shutil.disk_usage(stem.parent).free:
        raise OSError(errno.ENOSPC, f"the disk has no room for another {size >> 20} MiB")
    with stem.with_suffix(".npy").open("wb") as file:
        header = {"descr": npy.dtype_to_descr(first.dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        for chunk in chain([first], chunks):
            file.write(chunk.tobytes())
            digest.add(chunk)
    return first


def _publish(partial: Path, path: Path) -> None:
    try:
        partial.rename(path)
    except OSError:
        # An earlier or a simultaneous job has made it; the caller compares the two.
        if not (path / MANIFEST).is_file():
            raise
