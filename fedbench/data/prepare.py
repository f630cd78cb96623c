"""Make a federation: read a source, deal it by a recipe, and write it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.data.domains import plan_any
from fedbench.data.encoding import Column, Values, confirm, encode
from fedbench.data.federation import Description
from fedbench.data.noise import client_noises, shift_noises, with_noise
from fedbench.data.partition import Index
from fedbench.data.prepared import PreparedFederation, Stream, check_destination, write_federation
from fedbench.data.recipe import Plan, Recipe
from fedbench.data.samples import NORMALISATIONS, Noise
from fedbench.data.settings import Setting
from fedbench.data.sources import fedrs
from fedbench.data.sources.images import resized
from fedbench.data.sources.known import Request, open_known, open_source
from fedbench.data.sources.pool import TABLE_OPTIONS, Pool, SourceOptions, Warn
from fedbench.errors import InputError, listing


def prepared_path(data_root: Path, name: str) -> Path:
    """Return where a federation goes by default."""
    return data_root / "prepared" / name


@contextmanager
def preparing(source: str, out: Path) -> Iterator[ExitStack]:
    """Check the destination first, and name both ends if a file cannot be read or written."""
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
        return write_plan(
            pool, plan_any(pool, recipe, request.warn), out, Path(source).name, request.warn
        )


def prepare_setting(setting: Setting, request: Request, out: Path) -> PreparedFederation:
    """Write a setting's federation, from `request.path` or else from under its `data_root`."""
    if request.path is not None and not request.path.exists():
        raise InputError(f"--source {request.path} does not exist")
    with preparing(setting.name, out) as stack:
        if setting.source == "fedrs":
            return _prepare_fedrs(setting, out, request.path or request.data_root / "FedRS")
        pool = adjusted(open_known(setting.source, request, stack), request.options)
        return deal(pool, setting, out, request.warn)


def prepare_missing(
    setting: Setting, data_root: Path, say: Callable[[str], None]
) -> PreparedFederation:
    """Write a setting's federation to its default place."""
    out = prepared_path(data_root, setting.name)
    say(f"Preparing {setting.name} in {out}")
    return prepare_setting(
        setting, Request(SourceOptions(), data_root, None, None, 0, say, say), out
    )


def deal(pool: Pool, setting: Setting, out: Path, warn: Warn = print) -> PreparedFederation:
    """Deal by a setting's recipe, sorted by content so that every lossless copy gives the same."""
    images = chain.from_iterable(pool.chunks(np.arange(len(pool.y))))
    keys = [
        (int(y), hashlib.sha256(x.tobytes()).digest()) for x, y in zip(images, pool.y, strict=True)
    ]
    pool = pool.take(np.array(sorted(range(len(keys)), key=keys.__getitem__)))
    return write_plan(
        pool, plan_any(pool, setting.recipe, warn), out, setting.source, warn, setting
    )


def adjusted(pool: Pool, options: SourceOptions) -> Pool:
    """Apply `img_size` and `normalise`, and refuse options that this source would ignore."""
    if idle := [f"--{o}" for o in TABLE_OPTIONS if getattr(options, o) and o not in pool.heeded]:
        raise InputError(f"this kind of source takes no {listing(idle)}")
    side, name = options.img_size, options.normalise
    if side is None and name == "auto":
        return pool
    first = None if pool.table else pool.read(np.zeros(1, dtype=np.int64))
    if first is not None and name == "auto" and first.shape[2:] == (side, side):
        return pool
    if first is None or first.dtype != np.uint8 or pool.normalisation is None:
        raise InputError("--img_size and --normalise are for images with pixels from 0 to 255")
    if name != "auto":
        moments = NORMALISATIONS[name].for_channels(first.shape[1])
        pool = replace(pool, normalisation=replace(moments, scale=pool.normalisation.scale))
    if side is None or first.shape[2:] == (side, side):
        return pool
    read = pool.read
    return replace(pool, read=lambda index: resized(read(index), side))


def write_plan(
    pool: Pool, made: Plan, out: Path, source: str, warn: Warn, setting: Setting | None = None
) -> PreparedFederation:
    """Fit a table's encoding on the training rows, add any noise, and write the federation."""
    recipe, columns = made.recipe, None
    if pool.table:
        pool, columns = _encoded(pool, np.concatenate(made.train), warn)
    noises = None
    if recipe.noise:
        shape = pool.read(np.zeros(1, dtype=np.int64)).shape[1:]
        if recipe.target:
            noises = shift_noises(recipe.noise, pool.normalisation, len(made.train), shape)
        else:
            noises = client_noises(recipe.noise_type, recipe.noise, len(made.train), shape)

    def stream(parts: list[tuple[Index, Noise | None]], number: int = 0) -> Stream:
        random = np.random.RandomState([recipe.seed, number])
        chunks = (
            with_noise(pool.chunks(at), noise, pool.normalisation, random)
            if noise
            else pool.chunks(at)
            for at, noise in parts
        )
        return Stream(np.concatenate([pool.y[at] for at, _ in parts]), chain.from_iterable(chunks))

    own: list[Noise | None] = [*noises] if noises else [None] * len(made.train)
    shared: list[tuple[Index, Noise | None]] = [(made.global_test, None)]
    if noises and recipe.global_test == "pooled":
        shared = list(zip(made.test, own, strict=True))
    elif noises:
        step = 1 if recipe.noisy_test == "copies" else len(noises)
        shared = [(made.global_test[k % step :: step], noise) for k, noise in enumerate(noises)]
    facts: dict[str, Any] = recipe.model_dump(exclude_none=True) | {
        "source": source,
        "samples": len(pool.y),
    }
    inferred = "inferred recipe: " if setting and setting.inferred else ""
    aim = f", target {recipe.target} at {recipe.target_share}" if recipe.target else ""
    description = Description(
        setting=setting.name if setting else None,
        partition=f"{inferred}{recipe.partition}{aim}, seed {recipe.seed}",
        target=len(made.train) - 1 if recipe.target else None,
        recipe=facts | ({"complete_size": pool.complete_size} if pool.complete_size else {}),
        class_names=pool.class_names,
        client_names=made.client_names,
        normalisation=pool.normalisation,
        columns=columns,
        noise=noises,
    )
    clients = (
        (stream([(train, None)]), stream([(test, own[k])], k + 1))
        for k, (train, test) in enumerate(zip(made.train, made.test, strict=True))
    )
    if made.validation is None:
        return write_federation(out, description, clients, stream(shared))
    return write_federation(out, description, clients, None, stream([(made.validation, own[-1])]))


def _encoded(pool: Pool, training: Index, warn: Warn) -> tuple[Pool, list[Column]]:
    table = pool.table or {}
    written = {"decimal_commas": any(notation.decimal == "," for notation in pool.notations)}
    columns = [Column.fit(n, v[training]).model_copy(update=written) for n, v in table.items()]
    confirm(pool.notations, columns)
    if unique := [column.name for column in columns if column.categories == []]:
        warn(f"no text occurs twice in the training rows of {listing(unique)}, so it is left out")
    if rare := [
        c.name for c in columns if c.categories and _mostly_rare(c, table[c.name][training])
    ]:
        warn(f"{listing(rare)} is read as text, and most of its values are too rare to be used")
    if not (columns := [column for column in columns if column.categories != []]):
        raise InputError("the table has no column that a model could learn from")
    encoded = replace(pool, read=lambda at: encode(columns, {n: v[at] for n, v in table.items()}))
    return encoded, columns


def _mostly_rare(column: Column, values: Values) -> bool:
    known = set(column.categories or ())
    return 2 * sum(value in known for value in values) < len(values)


def _prepare_fedrs(setting: Setting, out: Path, source: Path) -> PreparedFederation:
    seed = setting.recipe.seed
    clients, global_test = fedrs.read_fedrs(source, setting.num_clients, seed)
    description = Description(
        setting=setting.name,
        partition=f"FedRS NIID-1 folders, local split seed {seed}",
        recipe={"source": setting.source, "seed": seed},
        class_names=fedrs.CLASS_NAMES,
        normalisation=fedrs.NORMALISATION,
    )
    streams = ((Stream.of(train), Stream.of(test)) for train, test in clients)
    return write_federation(out, description, streams, Stream.of(global_test))
