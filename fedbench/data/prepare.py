"""Make a federation: read a source, deal it by a recipe, and write it."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from fedbench.core.errors import InputError, listing
from fedbench.core.files import readable
from fedbench.data.contrast import stretched
from fedbench.data.federation import Description
from fedbench.data.origin import origin
from fedbench.data.partitioning.domains import assign_any
from fedbench.data.partitioning.label_noise import with_label_noise
from fedbench.data.partitioning.noise import noises_for, with_noise
from fedbench.data.partitioning.partition import Index
from fedbench.data.partitioning.recipe import LABEL_NOISE, Assignment, Recipe
from fedbench.data.prepared import PreparedFederation, Stream, check_destination, write_federation
from fedbench.data.repeats import RepeatCheck, each_once
from fedbench.data.samples import NORMALISATIONS, Noise
from fedbench.data.settings import Setting
from fedbench.data.sources.datasets import fedrs
from fedbench.data.sources.images import resized
from fedbench.data.sources.known import Request, open_known, open_source, source_name
from fedbench.data.sources.pool import TABLE_OPTIONS, Pool, SourceOptions, Warn
from fedbench.data.tabular.fitting import fitted


def prepared_path(data_root: Path, name: str) -> Path:
    """Return where a federation goes by default."""
    return data_root / "prepared" / name


@contextmanager
def preparing(source: str, out: Path) -> Iterator[ExitStack]:
    """Check `out` before any work is done, and report a failure to read or write as bad input."""
    try:
        check_destination(out)
        with ExitStack() as stack:
            yield stack
    except OSError as error:
        raise InputError(f"cannot prepare {source} in {out}: {error}") from None


def prepare(source: str, request: Request, recipe: Recipe, out: Path) -> PreparedFederation:
    """Write a federation of any source to `out`."""
    with preparing(source, out) as stack:
        pool = adjusted(open_source(source, request, stack), request.options)
        assignment = assign_any(pool, recipe, request.warn)
        return write_plan(pool, assignment, out, source_name(source), request.warn)


def prepare_setting(setting: Setting, request: Request, out: Path) -> PreparedFederation:
    """Write a setting's federation, from `request.path` or else from under its `data_root`."""
    if request.path is not None and not request.path.exists():
        raise InputError(f"--source {request.path} does not exist")
    with preparing(setting.name, out) as stack:
        if setting.source == "fedrs":
            folder = request.path or request.data_root / "FedRS"
            return _prepare_fedrs(setting, out, folder, request.warn)
        pool = adjusted(open_known(setting.source, request, stack), request.options)
        if request.options.repeats == "drop":
            pool = each_once(pool, request.warn)
        return deal(pool, setting, out, request.warn)


def deal(pool: Pool, setting: Setting, out: Path, warn: Warn = print) -> PreparedFederation:
    """Deal by a setting's recipe. Sorting by content gives every lossless copy the same result."""
    images = chain.from_iterable(pool.chunks(np.arange(len(pool.y))))
    hashes = (hashlib.sha256(image.tobytes()).digest() for image in images)
    keys = list(zip(pool.y.tolist(), hashes, strict=True))
    pool = pool.take(np.array(sorted(range(len(keys)), key=keys.__getitem__)))
    pool = replace(pool, sources=[hashlib.sha256(ascii(sorted(keys)).encode()).hexdigest()])
    assignment = assign_any(pool, setting.recipe, warn)
    return write_plan(pool, assignment, out, setting.source, warn, setting)


def adjusted(pool: Pool, options: SourceOptions) -> Pool:
    """Apply `img_size` and `normalise`, and refuse options that this source would ignore."""
    given = options.model_dump(include=set(TABLE_OPTIONS), exclude_defaults=True)
    given.pop("encoding", None)  # The encoding may be meant for the file of --partition table.
    idle = [f"--{name}" for name in given if name not in pool.heeded]
    if options.pixel_range and not pool.pixel_range:
        idle.append("--pixel_range")
    if idle:
        raise InputError(f"this kind of source takes no {listing(idle)}")
    side, name = options.img_size, options.normalise
    if side is None and name == "auto":
        return pool
    first = None if pool.table else pool.first()
    if first is not None and name == "auto" and first.shape[2:] == (side, side):
        return pool
    if first is None or first.dtype != np.uint8 or pool.normalisation is None:
        raise InputError("--img_size and --normalise are for images with pixels from 0 to 255")
    if side is not None and first.ndim != 4:
        raise InputError("--img_size is for images, and these are volumes")
    if name != "auto":
        moments = NORMALISATIONS[name].for_channels(first.shape[1])
        pool = replace(pool, normalisation=replace(moments, scale=pool.normalisation.scale))
    if side is None or first.shape[2:] == (side, side):
        return pool
    read = pool.read
    return replace(pool, read=lambda index: resized(read(index), side))


def write_plan(
    pool: Pool, dealt: Assignment, out: Path, name: str, warn: Warn, setting: Setting | None = None
) -> PreparedFederation:
    """Fit a table's encoding on the training rows, add any noise, and write the federation."""
    recipe, columns, training = dealt.recipe, None, np.concatenate(dealt.train)
    if pool.table:
        pool, columns = fitted(pool, training, warn)
    repeats = RepeatCheck(stretched(pool, training, warn))
    pool = repeats.pool
    noises = noises_for(pool, recipe, len(dealt.train)) if recipe.noise else None

    def check() -> None:
        repeats.check(training, np.unique(np.concatenate([*dealt.test, dealt.global_test])), warn)

    def stream(parts: list[tuple[Index, Noise | None]], number: int = 0) -> Stream:
        random = np.random.RandomState([recipe.seed, number])
        chunks = (with_noise(pool, positions, noise, random) for positions, noise in parts)
        labels = np.concatenate([pool.y[positions] for positions, _ in parts])
        return Stream(labels, chain.from_iterable(chunks))

    own: list[Noise | None] = [*noises] if noises else [None] * len(dealt.train)
    shared: list[tuple[Index, Noise | None]] = [(dealt.global_test, None)]
    if noises and recipe.global_test == "pooled":
        shared = list(zip(dealt.test, own, strict=True))
    elif noises:
        step = 1 if recipe.noisy_test == "copies" else len(noises)
        shared = [(dealt.global_test[k % step :: step], noise) for k, noise in enumerate(noises)]
    facts = recipe.recorded()
    facts.update(source=name, samples=len(pool.y))
    facts = {key: readable(v) if isinstance(v, str) else v for key, v in facts.items()}
    inferred = "inferred recipe: " if setting and setting.inferred else ""
    target = f", target {recipe.target} at {recipe.target_share}" if recipe.target else ""
    description = Description(
        setting=setting.name if setting else None,
        partition=readable(f"{inferred}{recipe.partition}{target}, seed {recipe.seed}"),
        target=len(dealt.train) - 1 if recipe.target else None,
        recipe=facts | ({"complete_size": pool.complete_size} if pool.complete_size else {}),
        origin=origin(pool.sources, pool.options, dealt.asked),
        class_names=pool.class_names,
        client_names=dealt.client_names,
        normalisation=pool.normalisation,
        columns=columns,
        input_column=pool.input_column,
        left_out=dict(pool.left_out),
        pixel_range=pool.pixel_range,
        noise=noises,
    )
    clean = (
        (stream([(train, None)]), stream([(test, own[k])], k + 1))
        for k, (train, test) in enumerate(zip(dealt.train, dealt.test, strict=True))
    )
    clients = with_label_noise(clean, len(dealt.train), len(pool.class_names), recipe)
    if dealt.validation is None:
        return write_federation(out, description, clients, stream(shared), check=check)
    validation = stream([(dealt.validation, own[-1])])
    return write_federation(out, description, clients, None, validation, check=check)


def _prepare_fedrs(setting: Setting, out: Path, source: Path, warn: Warn) -> PreparedFederation:
    recipe, seed = setting.recipe, setting.recipe.seed
    noise = {name: value for name, value in recipe.recorded().items() if name in LABEL_NOISE}
    clients, global_test = fedrs.read_fedrs(source, setting.num_clients, seed, warn)
    description = Description(
        setting=setting.name,
        partition=f"FedRS NIID-1 folders, local split seed {seed}",
        recipe={"source": setting.source, "seed": seed, **noise},
        origin=origin([source / name for name in fedrs.FOLDERS], SourceOptions(), recipe),
        class_names=fedrs.CLASS_NAMES,
        normalisation=fedrs.NORMALISATION,
    )
    clean = ((Stream.of(train), Stream.of(test)) for train, test in clients)
    streams = with_label_noise(clean, setting.num_clients, len(fedrs.CLASS_NAMES), recipe)
    return write_federation(out, description, streams, Stream.of(global_test))
