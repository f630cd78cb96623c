"""Helpers for the tests of `fedbench prepare`."""

from itertools import count

import numpy as np
import pytest
from PIL import Image
from scipy import sparse

from fedbench.cli.main import main
from fedbench.data.prepared import PreparedFederation
from fedbench.data.samples import Samples


@pytest.fixture
def prepare(tmp_path, capsys, monkeypatch):
    """Run the command. Return the federation, or with `refused` the message, of one line."""
    numbers = count()

    def command(source, *flags, refused=False, picture=False):
        out = tmp_path / f"federation{next(numbers)}"
        capsys.readouterr()
        with monkeypatch.context() as patch:
            if not picture:  # It takes longer than most of these tests.
                patch.setattr("fedbench.cli.prepare.draw_labels", lambda *_: None)
            status = main(["prepare", str(source), "--out", str(out), *map(str, flags)])
        command.output = capsys.readouterr()
        assert status == (2 if refused else 0), command.output.err
        if not refused:
            return PreparedFederation.open(out)
        assert not out.exists()
        assert not [*tmp_path.glob(".*")]
        return command.output.err.splitlines()[-1]

    return command


def everything(federation):
    """All samples of a federation, each once."""
    parts = [federation.pooled("train"), federation.pooled("test")]
    if federation.manifest.recipe["global_test"] != "pooled":
        parts.append(federation.global_test())
    return Samples.joined(parts)


def bag(x, y):
    """Samples without their order."""
    x = x.toarray() if sparse.issparse(x) else np.asarray(x)
    return sorted(zip(np.asarray(y).tolist(), (row.tobytes() for row in x), strict=True))


def bag_of(samples):
    return bag(samples.x, samples.y)


def sizes(federation):
    manifest = federation.manifest
    return [
        int(np.sum(c))
        for c in (manifest.train_counts, manifest.test_counts, manifest.global_counts)
    ]


def draw_folders(root, folders, each=12, side=8):
    """Fill each folder with random PNG files, and return {folder: pixels [n, 3, side, side]}."""
    random, drawn = np.random.default_rng(0), {}
    for folder in folders:
        (root / folder).mkdir(parents=True)
        pixels = random.integers(256, size=(each, side, side, 3), dtype=np.uint8)
        for i, image in enumerate(pixels):
            Image.fromarray(image).save(root / folder / f"{i}.png")
        drawn[folder] = pixels.transpose(0, 3, 1, 2)
    return drawn
