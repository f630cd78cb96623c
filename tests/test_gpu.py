"""What a GPU needs of the code. Without one, the `meta` device stands in."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import fedbench
from fedbench.config import RunOptions
from fedbench.contract.trials import Trials
from fedbench.registry import builtin_methods
from fedbench.runtime.console import Console
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.footprint import footprint
from fedbench.runtime.process import repeatable
from fedbench.runtime.resources import Allocation
from fedbench.runtime.worker import Worker
from fedbench.training import loop
from tests.devices import pretend_accelerator
from tests.support import fewer, npz_federation

GIB = 2**30
every_method = pytest.mark.parametrize("method", builtin_methods())


def run_with_epochs_inside(guard, method, folder, data_root, monkeypatch, **options):
    on_device = loop.on_device

    def guarded(batches, device):
        moved = on_device(batches, device)
        with guard():
            yield from moved

    monkeypatch.setattr(loop, "on_device", guarded)
    given = fewer(method) | {"model": "small-cnn", "data_root": data_root}
    short = {"rounds": 2, "join_ratio": 0.6, "eval_gap": 9}
    fedbench.run(**Trials(method, folder, given, 8).options(**short, **options))


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=() if m == "FedAvg" else pytest.mark.slow) for m in builtin_methods()],
)
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_the_host_never_waits_inside_an_epoch(method, tmp_path, data_root, monkeypatch):
    on_cpu, waits = Worker.__init__, []
    monkeypatch.setattr(Worker, "__init__", lambda self, run, _: on_cpu(self, run, "meta"))

    @contextmanager
    def counted():
        before = len(device.waits)
        yield
        waits.extend(device.waits[before:])

    with pretend_accelerator() as device:
        run_with_epochs_inside(counted, method, tmp_path, data_root, monkeypatch)
    assert device.waits
    assert not {*waits}


@pytest.mark.gpu
@every_method
def test_cuda_finds_no_synchronisation_inside_an_epoch(method, tmp_path, data_root, monkeypatch):
    @contextmanager
    def forbidden():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run_with_epochs_inside(forbidden, method, tmp_path, data_root, monkeypatch, device="cuda")
    assert any(tmp_path.rglob("metrics.json"))


def test_kernels_are_deterministic_during_a_run_and_only_then():
    with repeatable(1, "cuda"):
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("memory", "workers"), [(2, 2), (8, 4), (16, 10), (80, 16)])
def test_the_workers_of_a_gpu_follow_its_memory(memory, workers):
    allocation = Allocation("cuda", 64, ("0", "1"), memory * GIB)
    assert allocation.workers(RunOptions(), 100, need=3 * GIB) == workers
    assert allocation.workers(RunOptions(), 100) == min(workers, 8)
    assert replace(allocation, cores=2).workers(RunOptions(), 100, need=3 * GIB) == 2


def test_the_footprint_covers_what_a_step_keeps(tmp_path):
    folder = npz_federation(tmp_path / "data", [4], shape=(3, 64, 64))
    small, large = (
        Experiment.load([("dataset", folder), ("batch_size", n)], Console(quiet=True))
        for n in (100, 200)
    )
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.update({t.data_ptr(): t}), id):
        small.model()(torch.zeros(2, 3, 64, 64, requires_grad=True))
    maps = sum(t.nbytes for t in kept.values() if t.ndim == 4 and len(t) == 2) / 2
    allocation = Allocation("cuda", 8, ("0",), 16 * GIB)
    assert maps < (footprint(large, allocation) - footprint(small, allocation)) / 100 < 8 * maps
