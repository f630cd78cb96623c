"""`fedbench partition-csv`: NIID-Bench's CSV partitioner. Rows are copied as they are written."""

from pathlib import Path

import numpy as np

from fedbench.arguments import Parser
from fedbench.cli.dialect import counting_clients_by
from fedbench.cli.niid_data import PartitionOptions
from fedbench.cli.prepare import warn
from fedbench.config import AbsolutePath, option
from fedbench.data.schemes import Dealt, Scheme
from fedbench.data.sources.tables import open_labelled, read_labels
from fedbench.errors import InputError, listing
from fedbench.files import write_bytes


class CsvOptions(PartitionOptions):
    """NIID-Bench's flags, with its defaults."""

    datadir: AbsolutePath = option(Path("data/creditcard.csv"), "the CSV file")
    outputdir: AbsolutePath = option(Path("data/creditcard"), "the folder for 0.csv, 1.csv, ...")
    label_column: str = option("Class", "the column of the labels")
    n_parties: int = option(10, "the number of files", ge=1, le=10**6)


def main(argv: list[str]) -> None:
    """Write each party's rows under the header."""
    parser = Parser("fedbench partition-csv", "Split a CSV file into one file for each party.")
    parser.add_options(CsvOptions.model_fields)
    options = CsvOptions.parse(dict(parser.read(argv).pairs))
    scheme = Scheme.parse(options.scheme())
    if scheme.name == "natural":
        raise InputError(
            f"--partition {options.partition} is for `fedbench prepare --client_column`"
        )
    sheet, label = open_labelled(options.datadir, options.label_column)
    y, names = read_labels([(sheet, label)], warn)
    random = np.random.RandomState(options.init_seed)
    with counting_clients_by("--n_parties"):
        parties = scheme.deal(Dealt(y, None, names, options.n_parties, 10, random), warn)
    header = sheet.header.text
    newline = header[len(header.rstrip("\r\n")) :]
    files = {}
    for k, own in enumerate(parties):
        rows = (sheet.rows[i].text.rstrip("\r\n") + newline for i in random.permutation(own))
        files[options.outputdir / f"{k}.csv"] = (header + "".join(rows)).encode(sheet.encoding)
    earlier = (file for file in options.outputdir.glob("*.csv") if file.stem.isdecimal())
    if others := sorted(file.name for file in earlier if file.read_bytes() != files.get(file)):
        raise InputError(
            f"{options.outputdir} has another partition's {listing(others)}. "
            "Delete them, or choose another --outputdir."
        )
    try:
        for (file, content), own in zip(files.items(), parties, strict=True):
            write_bytes(file, content)
            counts = np.bincount(y[own], minlength=len(names))
            print(f"{file}: {len(own)} rows, by class {listing(counts, 20)}")
    except OSError as error:
        raise InputError(f"cannot write --outputdir: {error}") from None
