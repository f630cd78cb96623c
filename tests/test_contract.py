"""What every method owes, whoever wrote it. A new file in strategies/ is tested by this."""

import shutil
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from flwr.server import Server, SimpleClientManager

import fedbench
from fedbench.job import fields_for
from fedbench.metrics import METRICS
from fedbench.registry import builtin_methods
from fedbench.runtime import journal
from fedbench.runtime.console import Console
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.process import repeatable
from fedbench.runtime.worker import Worker
from fedbench.storage.bundles import FolderStore
from tests.devices import pretend_accelerator
from tests.stock import StockProxy
from tests.support import assert_same_run, command, read_json

#: One of each kind (shared model, private state, one-shot head) gets real processes in `make test`.
QUICK = ("FedAvg", "FedROD", "GHLDA")
every_method = pytest.mark.parametrize("method", builtin_methods())
with_processes = pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=() if m in QUICK else pytest.mark.slow) for m in builtin_methods()],
)


@pytest.fixture(scope="module")
def options_of(data_root):
    """A run that uses every kind of state: partial participation, momentum and a decaying rate."""

    def options(method, output_root, **more):
        head = "train_backbone" in fields_for(builtin_methods()[method])
        return {
            "algorithm": method,
            "data_root": data_root,
            "output_root": output_root,
            "runtime": "inline",
            "device": "cpu",
            "rounds": 4,
            "eval_gap": 2,
            "join_ratio": 0.4,
            "batch_size": 32,
            "momentum": 0.9,
            "weight_decay": 0.001,
            "learning_rate_decay": True,
            **({"train_backbone": True} if head else {}),
            **more,
        }

    return options


@pytest.fixture(scope="module")
def baseline(options_of, tmp_path_factory):
    return cache(lambda m: fedbench.run(**options_of(m, tmp_path_factory.mktemp("baseline"))).path)


@every_method
def test_it_learns(method, options_of, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, rounds=8, join_ratio=1, eval_gap=99))
    assert result.metrics["local_test_acc"] > 0.7
    assert all(0 <= result.metrics[key] <= 1 for key in METRICS)


@every_method
@pytest.mark.parametrize("eval_gap", [1, 99])
def test_evaluating_changes_nothing(method, eval_gap, options_of, baseline, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, eval_gap=eval_gap))
    assert_same_run(result.path, baseline(method), same_schedule=False)


@every_method
def test_only_the_seed_sets_the_random_numbers(method, options_of, baseline, tmp_path):
    torch.manual_seed(99)
    before = torch.get_rng_state()
    assert_same_run(fedbench.run(**options_of(method, tmp_path)).path, baseline(method))
    assert torch.get_rng_state().equal(before)
    other = fedbench.run(**options_of(method, tmp_path, seed=2)).metrics
    assert other["train_loss"] != read_json(baseline(method), "metrics.json")["train_loss"]


@every_method
def test_it_resumes_from_every_state_of_its_folder(
    method, options_of, baseline, tmp_path, monkeypatch
):
    """Copy the folder before each rename or deletion: those are all that a kill can leave."""
    live, moments = tmp_path / "live", []

    def photographed(action):
        def act(path, *args, **kwargs):
            if path.exists():
                moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            return action(path, *args, **kwargs)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(journal, "RESUME_BUDGET", float("inf"))
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, photographed(getattr(Path, name)))
        fedbench.run(**options_of(method, live))
    assert sum(any(moment.rglob("server.npz")) for moment in moments) > 10
    for moment in moments:
        result = fedbench.run(**options_of(method, moment, resume=True))
        assert_same_run(result.path, baseline(method))
        files = [{f.relative_to(p) for f in p.rglob("*")} for p in (result.path, baseline(method))]
        assert files[0] == files[1]


@every_method
def test_it_runs_under_a_stock_flower_server(method, options_of, baseline, tmp_path):
    experiment = Experiment.load([*options_of(method, tmp_path).items()], Console())
    strategy, manager = experiment.strategy(experiment.model()), SimpleClientManager()
    worker, store = Worker(experiment, "cpu"), FolderStore(tmp_path)
    for k in range(10):
        manager.register(StockProxy(lambda k=k: worker.client(k, store)))
    with repeatable(threads=1):
        server = Server(client_manager=manager, strategy=strategy)
        history, _ = server.fit(strategy.num_rounds, timeout=None)
    expected = read_json(baseline(method), "metrics.json")
    assert history.losses_distributed[-1] == (strategy.num_rounds, expected["train_loss"])
    assert all(history.metrics_distributed[key][-1][1] == expected[key] for key in METRICS)


@every_method
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_no_tensor_is_left_on_the_wrong_device(method, options_of, tmp_path, monkeypatch):
    on_cpu = Worker.__init__
    monkeypatch.setattr(Worker, "__init__", lambda self, run, _: on_cpu(self, run, "meta"))
    with pretend_accelerator() as device:
        fedbench.run(**options_of(method, tmp_path, rounds=2, join_ratio=0.6, eval_gap=9))
    assert device.operations > 1000


@with_processes
@pytest.mark.parametrize("workers", [1, 2])
def test_ray_gives_the_same_bits(method, workers, options_of, baseline, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, runtime="ray", workers=workers))
    assert_same_run(result.path, baseline(method))


@with_processes
@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_flower_gives_the_same_bits(method, workers, options_of, baseline, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, runtime="flower", workers=workers))
    assert_same_run(result.path, baseline(method))


@with_processes
@pytest.mark.parametrize(
    "runtime", ["ray", *(pytest.param(r, marks=pytest.mark.slow) for r in ("inline", "flower"))]
)
def test_sigkill_leaves_no_process_and_resume_gives_the_same_bits(
    method, runtime, options_of, tmp_path
):
    options = options_of(method, tmp_path, rounds=24, eval_gap=3)
    with command(options | {"runtime": runtime}) as killed:
        killed.read_until("14/")
        killed.process.send_signal(signal.SIGKILL)
        assert killed.wait() == -signal.SIGKILL
        assert not killed.survivors()
    assert any(tmp_path.rglob("server.npz"))
    resumed = fedbench.run(**options | {"runtime": runtime, "resume": True})
    assert_same_run(resumed.path, fedbench.run(**options, goal="unbroken").path)


@pytest.mark.gpu
@every_method
def test_a_gpu_gives_the_same_bits_on_any_number_of_workers(method, options_of, tmp_path):
    options = options_of(method, tmp_path, device="cuda")
    shared = fedbench.run(**options | {"runtime": "ray", "workers": 2, "goal": "ray"})
    assert_same_run(shared.path, fedbench.run(**options).path)
