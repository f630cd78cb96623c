"""`fedbench prepare SETTING`."""

import sys
from pathlib import Path

from fedbench.arguments import Parser
from fedbench.config import AbsolutePath, Options, option
from fedbench.data.locate import incompleteness
from fedbench.data.prepare import prepare, prepared_path
from fedbench.data.settings import find_setting, settings
from fedbench.errors import InputError, listing, suggestion


class PrepareOptions(Options):
    """Where the data comes from and goes to, and departures from the setting."""

    source: AbsolutePath | None = option(
        None, "the raw data: CIFAR's archive, batch files or class folders, or FedRS's folder"
    )
    out: AbsolutePath | None = option(None, "where to write; by default under --data_root")
    data_root: AbsolutePath = option(Path("dataset"), "where data sets lie")
    num_clients: int | None = option(None, "another number of clients; needs --out", ge=1)
    seed: int | None = option(None, "another seed for the partition; needs --out", ge=0, lt=2**32)


def main(argv: list[str]) -> None:
    """Make a setting's federation and say what it holds."""
    parser = Parser("fedbench prepare", "Make the federation of a setting.")
    parser.add_argument("setting", metavar="SETTING", help=listing(settings()))
    parser.add_options(PrepareOptions.model_fields)
    parsed = parser.read(argv)
    options = PrepareOptions.parse(dict(parsed.pairs))
    setting = find_setting(parsed.setting)
    if setting is None:
        raise InputError(
            f"{parsed.setting} is not one of the settings {listing(settings())}."
            f"{suggestion(parsed.setting, settings())} Raw data goes in --source."
        )
    changes = options.model_dump(include={"num_clients", "seed"}, exclude_none=True)
    wanted = setting.model_copy(update=changes)
    if wanted != setting and options.out is None:
        raise InputError(f"with other clients or another seed it is not {setting.name}: give --out")
    out = options.out or prepared_path(options.data_root, setting)
    manifest = prepare(wanted, out, options.data_root, options.source).manifest
    if warning := incompleteness(manifest):
        print(f"warning: {warning}", file=sys.stderr)
    sizes = [sum(counts) for counts in manifest.train_counts]
    print(
        f"{out}: {manifest.num_clients} clients, {manifest.num_classes} classes, "
        f"{'×'.join(map(str, manifest.input_shape))} ({manifest.partition})\n"
        f"{sum(sizes)} training samples ({min(sizes)} to {max(sizes)} a client), "
        f"{sum(map(sum, manifest.test_counts))} local and "
        f"{sum(manifest.global_counts or [])} global test samples"
    )
