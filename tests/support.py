"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch

from fedbench.messages import Bundle, Key
from fedbench.runtime.keeper import is_running

ROOT = Path(__file__).parents[1]


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def weights(path):
    return torch.load(next(Path(path).glob("*_terminal.pt")), weights_only=True)["state_dict"]


def read_json(path, name="config.json"):
    return json.loads((Path(path) / name).read_text())


def detail(path):
    with h5py.File(Path(path) / "data" / "detail.h5") as file:
        return {name: rows[()] for name, rows in file["eval"].items()}


def assert_same_run(a, b, *, same_schedule=True):
    """Weights and metrics are equal to the bit; with equal `eval_gap`, so is the whole record."""
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    ours, theirs = (read_json(path, "metrics.json") for path in (a, b))
    if same_schedule:
        np.testing.assert_equal(detail(a), detail(b))
    else:
        del ours["wire_bytes"], theirs["wire_bytes"]
    assert ours == theirs


def message(phase="train", step=0, load="", **groups):
    """What the base strategy would send a client."""
    orders = {Key.PHASE: phase, Key.STEP: step, Key.SEED: 1, Key.LOAD: load}
    return Bundle(orders | {Key.SAVE: f"abc-{step}", Key.KEEP: ""}, **groups).pack()


def write_npz(path, x, y):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, data={"x": x, "y": y})


def npz_federation(folder, sizes, classes=4, shape=(3, 8, 8), seed=0):
    """Generate a federation in the reference's layout, whose classes differ in brightness."""
    random = np.random.default_rng(seed)

    def write(name, y):
        x = random.normal(size=(len(y), *shape)) + y.reshape(-1, *[1] * len(shape))
        write_npz(folder / name, x.astype(np.float32), y)

    for k, n in enumerate(sizes):
        write(f"train/{k}.npz", (k + random.integers(classes - 1, size=n)) % classes)
        write(f"test/{k}.npz", random.integers(classes, size=5))
    write("global_test.npz", np.arange(3 * classes) % classes)
    return folder


class Command:
    """A real `fedbench run` process, with its output in one pipe."""

    def __init__(self, options, prefix=(), **environment):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "fedbench", "run", *flags(options)],
            cwd=ROOT,
            env=os.environ | {key: str(value) for key, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output, self.descendants = "", []

    def read_until(self, start):
        """Wait for a line, and note every process that the command has started by then."""
        for line in self.process.stdout:
            self.output += line
            if line.startswith(start):
                self.descendants = psutil.Process(self.process.pid).children(recursive=True)
                return
        raise AssertionError(f"no line starts with {start!r}:\n{self.output}")

    def wait(self):
        self.output += self.process.stdout.read()
        return self.process.wait()

    def survivors(self, patience=30):
        deadline = time.monotonic() + patience
        while (alive := [p for p in self.descendants if is_running(p.pid)]) and patience:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        return alive


@contextmanager
def command(options, prefix=(), **environment):
    started = Command(options, prefix, **environment)
    try:
        yield started
    finally:
        started.process.kill()
        started.process.wait()
        started.process.stdout.close()
        for process in started.survivors(patience=10):
            with suppress(psutil.NoSuchProcess):
                process.kill()
