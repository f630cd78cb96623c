"""Make the federation of a setting from its raw data."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedbench.data import partition
from fedbench.data.federation import Description
from fedbench.data.prepared import PreparedFederation, check_destination, write_federation
from fedbench.data.samples import Samples
from fedbench.data.settings import Setting
from fedbench.data.sources import fedrs
from fedbench.data.sources.cifar import CIFAR
from fedbench.data.sources.digits import read_digits
from fedbench.data.sources.pool import Pool
from fedbench.errors import InputError

GLOBAL_TEST_SHARE = 0.1
TRAIN_SHARE = 0.75
LEAST_SAMPLES = 40


def prepared_path(data_root: Path, setting: Setting) -> Path:
    """Return where a setting's federation goes by default."""
    return data_root / "prepared" / setting.name


def prepare(
    setting: Setting,
    out: Path,
    data_root: Path,
    source: Path | None = None,
    say: Callable[[str], None] = print,
) -> PreparedFederation:
    """Write the setting's federation to `out`, from `source` or else from under `data_root`."""
    if source is not None and not source.exists():
        raise InputError(f"--source {source} does not exist")
    try:
        check_destination(out)
        if setting.source == "fedrs":
            return _prepare_fedrs(setting, out, source or data_root / "FedRS")
        if setting.source == "digits":
            if source is not None:
                raise InputError("the digits come with scikit-learn, and take no --source")
            return deal(read_digits(), setting, out)
        cifar = CIFAR[setting.source]
        return deal(cifar.read(source or cifar.obtain(data_root, say)), setting, out)
    except OSError as error:
        raise InputError(f"cannot prepare {setting.name} in {out}: {error}") from None


def deal(pool: Pool, setting: Setting, out: Path) -> PreparedFederation:
    """Hold out a global test set, deal the rest by Dirichlet shares, and split each client.

    The reference benchmark's generator is unpublished; this is the recipe inferred from its
    folder names and from PFLlib, on which it is built.
    """
    assert setting.alpha is not None
    random = np.random.RandomState(setting.seed)
    samples = _in_canonical_order(pool.samples)
    rest, held = partition.hold_out(samples.y, GLOBAL_TEST_SHARE, random)
    members = partition.dirichlet(
        samples.y[rest], setting.num_clients, setting.alpha, LEAST_SAMPLES, random
    )
    splits = [partition.train_test(rest[own], TRAIN_SHARE, random) for own in members]
    description = Description(
        setting=setting.name,
        partition=f"inferred recipe: Dirichlet {setting.alpha}, seed {setting.seed}",
        recipe={
            "source": setting.source,
            "samples": len(samples),
            "complete_size": pool.complete_size,
            "alpha": setting.alpha,
            "seed": setting.seed,
            "global_test_share": GLOBAL_TEST_SHARE,
            "train_share": TRAIN_SHARE,
            "least_samples": LEAST_SAMPLES,
        },
        class_names=pool.class_names,
        normalisation=samples.normalisation,
    )
    clients = ((samples.take(train), samples.take(test)) for train, test in splits)
    return write_federation(out, description, clients, samples.take(held))


def _in_canonical_order(samples: Samples) -> Samples:
    """Sort by content, so that every lossless copy of a data set gives the same federation."""
    keys = [
        (int(label), hashlib.sha256(image.tobytes()).digest())
        for image, label in zip(samples.x, samples.y, strict=True)
    ]
    return samples.take(np.array(sorted(range(len(keys)), key=keys.__getitem__)))


def _prepare_fedrs(setting: Setting, out: Path, source: Path) -> PreparedFederation:
    clients, global_test = fedrs.read_fedrs(source, setting.num_clients, setting.seed)
    description = Description(
        setting=setting.name,
        partition=f"FedRS NIID-1 folders, local split seed {setting.seed}",
        recipe={"source": setting.source, "seed": setting.seed},
        class_names=fedrs.CLASS_NAMES,
        normalisation=fedrs.NORMALISATION,
    )
    return write_federation(out, description, clients, global_test)
