"""Memory and time as a federation grows, with FedAvg on Ray."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import psutil

from benchmarks.clocked import Clocks, clocked_run
from benchmarks.common import Bench, show

GB = 1e9


def measure(bench: Bench) -> None:
    """Print each case at its usual size, and at ten times that or more."""
    _many_replies(bench)
    _client_state(bench)
    _many_clients(bench)


def _client_state(bench: Bench) -> None:
    """Make FedRS's shape: 64 px, 10 clients a round, and 45 MB of momentum for each client."""
    for clients in (135, 1350):
        dataset, before = bench.even(clients, 10, 2, 100, zoom=2), _unpageable() - _own()
        options = {"rounds": 100, "clients_per_round": 10, "momentum": 0.9, "weight_decay": 1e-5}
        peaks = [peak - before for peak in _peaks(_unpageable, bench, dataset, **options)[:-1]]
        early, late = max(peaks[:50]), max(peaks[50:])
        figure = f"{early / GB:.2f} GB up to round 50, then {late / GB:.2f} GB"
        met = max(peaks) < 6 * GB and late < 1.1 * early
        show(f"unpageable memory, {clients} clients", figure, "under 6 GB, level", met=met)
        shutil.rmtree(dataset)


def _many_clients(bench: Bench) -> None:
    """Use a small model, behind which no cost of the server can hide."""
    runs: dict[int, list[Clocks]] = {135: [], 1000: [], 10_000: []}
    datasets = {clients: bench.even(clients, 20, 2, 100) for clients in runs}
    for clients in (135, 1000, 10_000, 135):
        options = {"rounds": 100, "clients_per_round": 10, "model": "small-cnn", "momentum": 0.9}
        runs[clients].append(_run(bench, datasets[clients], **options))
    # The first round warms the workers up, and the last also writes the results.
    few, many = (mean(mean(run.rounds[1:-1]) for run in runs[k]) for k in (135, 10_000))
    figure = f"{many / few:5.2f}×  {1000 * many:.0f} ms against {1000 * few:.0f} ms with 135"
    show("a round among 10,000 clients", figure, "at most 1.2×", met=many <= 1.2 * few)
    few, many = (runs[k][0].evaluation for k in (1000, 10_000))
    figure = f"{many / few:5.2f}×  {many:.1f} s against {few:.1f} s with 1,000"
    show("evaluation of 10,000 clients", figure, "at most 10×", met=many <= 10 * few)


def _many_replies(bench: Bench) -> None:
    """Watch the server's own memory. The replies wait in Ray's store, which spills to disk."""
    few, many = (_peaks(_own, bench, bench.even(k, 10, 2, 100), rounds=2)[0] for k in (20, 200))
    figure = f"{many / GB:.2f} GB against {few / GB:.2f} GB with 20; each has 17 MB"
    show("the server's memory, 200 replies", figure, "level", met=many - few < 20 * 17e6)


def _run(bench: Bench, dataset: Path, *after_round: Callable[[], object], **options: Any) -> Clocks:
    where = {"dataset": dataset, "output_root": bench.folder, "device": bench.device}
    return clocked_run(*after_round, **where, **options)


def _peaks(gauge: Callable[[], int], bench: Bench, dataset: Path, **options: Any) -> list[int]:
    """Return the highest reading in each round, and after the last."""
    peaks, over = [0], threading.Event()

    def watch() -> None:
        while not over.wait(0.05):
            peaks[-1] = max(peaks[-1], gauge())

    threading.Thread(target=watch, daemon=True).start()
    try:
        _run(bench, dataset, lambda: peaks.append(0), **options)
    finally:
        over.set()
    return peaks


def _unpageable() -> int:
    """Return the whole machine's anonymous and shared memory, on Linux."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * sum(int(size) for name, size, *_ in lines if name in ("AnonPages:", "Shmem:"))


def _own() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
