"""Time FedAvg through `fedbench run --runtime ray` against the reference-style loop.

The work is c10d03 at a tenth of its size: ResNet18, 20 clients, batch 10, 5 rounds and one
evaluation. The two take turns on the same cores, each in a fresh process, and neither is charged
for its start-up.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks import reference_loop
from fedbench.data.federation import Federation
from fedbench.data.prepare import deal
from fedbench.data.settings import settings
from fedbench.data.sources.cifar import CIFAR
from fedbench.errors import InputError
from fedbench.runtime.experiment import environment
from fedbench.runtime.resources import resolve_device, usable_cores

ROUNDS = 5
IMAGES_PER_CLASS = 600
TARGET = 4.0


def make_federation(source: Path | None, out: Path) -> Federation:
    """Deal 600 images of each class by c10d03's recipe."""
    cifar = CIFAR["cifar10"]
    pool = cifar.read(source or cifar.obtain(Path("dataset"), print))
    members = [np.flatnonzero(pool.y == c) for c in range(cifar.num_classes)]
    if min(map(len, members)) < IMAGES_PER_CLASS:
        raise InputError(f"{source} has fewer than {IMAGES_PER_CLASS} images of some class")
    random = np.random.RandomState(0)
    chosen = np.concatenate([random.permutation(own)[:IMAGES_PER_CLASS] for own in members])
    return deal(pool.take(chosen), settings()["c10d03"], out)


def time_fedbench(federation: Federation, device: str) -> dict[str, float]:
    """Run the real command. Its clock covers the rounds, resume points and result files."""
    with tempfile.TemporaryDirectory() as results:
        flags = {"dataset": federation.path, "output_root": results, "rounds": ROUNDS}
        flags |= {"runtime": "ray", "device": device, "eval_gap": ROUNDS + 1}
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        command = [sys.executable, "-m", "fedbench", "run", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        files = (next(Path(results).rglob(name)) for name in ("timing.json", "metrics.json"))
        return {key: v for file in files for key, v in json.loads(file.read_text()).items()}


def time_reference(federation: Federation, device: str) -> dict[str, float]:
    """Run the reference-style loop with one thread a core."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (usable_cores(),)) as process:
        return process.submit(reference_loop.run, federation, ROUNDS, device).result()


def main() -> None:
    """Print each timing, then the ratio of the means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="CIFAR-10; by default the official archive")
    parser.add_argument("--repeats", type=int, default=1, help="runs of the reference-style loop")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = resolve_device(options.device)
    gpu = torch.cuda.get_device_name() if device == "cuda" else ""
    print(f"{usable_cores()} cores, {environment(gpu)}", flush=True)
    seconds: dict[str, list[float]] = {"fedbench": [], "reference": []}
    with tempfile.TemporaryDirectory() as folder:
        federation = make_federation(options.source, Path(folder, "c10d03-tenth"))
        for name in ["fedbench", *["reference", "fedbench"] * options.repeats]:
            result = (time_fedbench if name == "fedbench" else time_reference)(federation, device)
            seconds[name].append(result["seconds"])
            accuracy = result["local_test_acc"]
            print(f"{name:<10}{result['seconds']:7.1f} s   Local {accuracy:.1%}", flush=True)
    ratio = statistics.mean(seconds["reference"]) / statistics.mean(seconds["fedbench"])
    print(f"fedbench is {ratio:.2f} times as fast as the reference-style loop (target {TARGET:g})")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
