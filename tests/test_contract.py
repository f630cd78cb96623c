"""What every method owes, whoever wrote it. A new file in strategies/ is tested by this."""

import shutil
import signal
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.server import Server, SimpleClientManager

import fedbench
from fedbench.cli.main import main
from fedbench.data.npz import read_npz
from fedbench.job import Job, fields_for
from fedbench.metrics import METRICS
from fedbench.registry import builtin_methods
from fedbench.runtime import journal
from fedbench.runtime.console import Console
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.process import repeatable
from fedbench.runtime.worker import Worker
from fedbench.storage.bundles import FolderStore
from fedbench.strategies.roster import Sampler
from tests.devices import pretend_accelerator
from tests.stock import StockProxy
from tests.support import (
    accepts,
    assert_predicts_its_counts,
    assert_same_run,
    brief,
    checksums,
    command,
    deployment,
    npz_federation,
    read_json,
    weights,
    with_roles,
    write_npz,
)

#: Only ResNet18 has dead taps, and kernels that are updated during the backward pass.
RESNET = "FedROD/ResNet18"
#: One of each kind (shared model, private state, one-shot head) gets real processes in `make test`.
QUICK = ("FedAvg", "FedROD", "GHLDA")
every_method = pytest.mark.parametrize("method", builtin_methods())
every_case = pytest.mark.parametrize("method", [*builtin_methods(), RESNET])
with_processes = pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, marks=() if method in QUICK else pytest.mark.slow)
        for method in (*builtin_methods(), RESNET)
    ],
)


@pytest.fixture(scope="module")
def options_of(data_root, tmp_path_factory):
    """A run that uses every kind of state: partial participation, momentum and a decaying rate."""
    new = tmp_path_factory.mktemp
    small = {"dataset": npz_federation(new("small"), [37, 50, 20, 26, 33]), "model": "small-cnn"}
    large = {"dataset": npz_federation(new("large"), [16] * 5, shape=(3, 32, 32))}

    @cache
    def backbone(dataset, seed):
        trained = fedbench.run(**options("FedAvg", new("backbone"), dataset=dataset, seed=seed))
        return next(trained.path.glob("*_terminal.pt"))

    @cache
    def shifted():
        out = new("shifted")
        assert (
            main(["prepare", "digits", "--target=shift", "--target_share=1", f"--out={out}"]) == 0
        )
        return out

    def options(method, output_root, **more):
        algorithm = method.partition("/")[0]
        chosen = {
            **(large if method == RESNET else small),
            "algorithm": algorithm,
            "data_root": data_root,
            "output_root": output_root,
            "runtime": "inline",
            "device": "cpu",
            "seed": 1,
            "rounds": 4,
            "eval_gap": 2,
            "join_ratio": 0.4,
            "batch_size": 16,
            "momentum": 0.9,
            "weight_decay": 0.001,
            "learning_rate_decay": accepts(algorithm, learning_rate_decay=True),
            **brief(algorithm),
            **more,
        }
        if chosen["dataset"] != "digits":
            chosen["dataset"] = with_roles(algorithm, chosen["dataset"])
        elif builtin_methods()[algorithm].needs_target:
            chosen["dataset"] = shifted()
        if chosen.pop("backbone", None):
            chosen["backbone_ckpt"] = backbone(chosen["dataset"], chosen["seed"])
        return chosen

    return options


@pytest.fixture(scope="module")
def baseline(options_of, tmp_path_factory):
    return cache(lambda m: fedbench.run(**options_of(m, tmp_path_factory.mktemp("baseline"))).path)


@every_method
def test_it_learns_the_digits(method, options_of, tmp_path):
    digits = {"dataset": "digits", "rounds": 8, "join_ratio": 1, "eval_gap": 99, "batch_size": 32}
    options = options_of(method, tmp_path, **digits)
    metrics = fedbench.run(**options).metrics
    # Augmentations that were made for photographs leave little of an 8×8 digit.
    augments = Job.of([*options.items()]).client.image_option()
    assert metrics["local_test_acc"] > (0.35 if augments else 0.7)
    assert metrics["global_balanced_test_acc"] > 0.3  # Chance is 0.1.
    assert all(0 <= metrics[key] <= 1 for key in METRICS if metrics[key] is not None)


@every_method
def test_absent_classes_tiny_clients_and_clients_never_sampled(method, options_of, tmp_path):
    folder = npz_federation(tmp_path / "data", [1, 9, 11, 30, 40, 2, 12])
    for k, labels in {2: [2] * 11, 4: [0] * 39 + [1], 3: [3] + [0, 1, 2] * 3}.items():
        x = read_npz(folder / f"train/{k}.npz").x[: len(labels)]
        write_npz(folder / f"train/{k}.npz", x, np.array(labels))
    write_npz(folder / "test/1.npz", x[:0], [])
    write_npz(folder / "test/2.npz", x[:1], [3])
    more = {"batch_size": 10, "rounds": 3, "eval_gap": 1, "seed": 40}
    options = options_of(method, tmp_path, dataset=folder, **more)
    sampled = {k for step in range(3) for k in Sampler(7, 0.4, options["seed"])(step)}
    assert {0, 1, 2, 4} <= sampled and 3 not in sampled  # noqa: PT018
    if "fixed_beta" in fields_for(builtin_methods()[method]):
        options["fixed_beta"] = 0.5  # The target has one sample.
    result = fedbench.run(**options)
    keys = METRICS if read_json(result.path)["target"] is None else ["target_acc"]
    assert np.isfinite([result.metrics[key] for key in (*keys, "train_loss")]).all()
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert_predicts_its_counts(result.path)


@every_method
def test_a_class_that_nobody_holds_is_survived_or_refused_at_once(method, options_of, tmp_path):
    folder = npz_federation(tmp_path / "data", [20, 30, 25])
    (folder / "config.json").write_text('{"num_classes": 5}')
    options = options_of(method, tmp_path / "results", dataset=folder, rounds=2)
    if builtin_methods()[method].needs_every_class:
        with pytest.raises(fedbench.InputError, match="no client has one of class 4"):
            fedbench.run(**options)
        assert not (tmp_path / "results").exists()
    else:
        assert np.isfinite(fedbench.run(**options).metrics["train_loss"])


@every_case
def test_its_saved_predictors_give_its_final_counts(method, baseline):
    assert_predicts_its_counts(baseline(method))


@every_method
@pytest.mark.parametrize("eval_gap", [1, pytest.param(99, marks=pytest.mark.slow)])
def test_evaluating_changes_nothing(method, eval_gap, options_of, baseline, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, eval_gap=eval_gap))
    assert_same_run(result.path, baseline(method), same_schedule=False)


@every_method
def test_only_the_seed_sets_the_random_numbers(method, options_of, baseline, tmp_path):
    options = options_of(method, tmp_path)
    torch.manual_seed(99)
    np.random.seed(99)
    before = torch.get_rng_state(), np.random.get_state()[1].tolist()
    result = fedbench.run(**options)
    assert torch.get_rng_state().equal(before[0])
    assert np.random.get_state()[1].tolist() == before[1]
    assert_same_run(result.path, baseline(method))
    other = fedbench.run(**options_of(method, tmp_path, seed=2))
    assert checksums(deployment(other.path)) != checksums(deployment(result.path))


@pytest.mark.parametrize(
    "method", [*builtin_methods(), pytest.param(RESNET, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_it_resumes_from_every_state_of_its_folder(
    method, stride, options_of, baseline, tmp_path, monkeypatch
):
    """Copy the folder before each rename or deletion: those are all that a kill can leave."""
    live, moments = tmp_path / "live", []
    options = options_of(method, live)

    def photographed(action):
        def act(path, *args, **kwargs):
            if path.exists():
                copy = tmp_path / str(len(moments))
                moments.append(None if len(moments) % stride else shutil.copytree(live, copy))
            return action(path, *args, **kwargs)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(journal, "RESUME_BUDGET", float("inf"))
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, photographed(getattr(Path, name)))
        fedbench.run(**options)
    copies = list(filter(None, moments))
    assert "backbone_ckpt" in options or any(any(c.rglob("server.npz")) for c in copies)
    for copy in copies:
        result = fedbench.run(**options | {"output_root": copy, "resume": True})
        assert_same_run(result.path, baseline(method))
        files = [{f.relative_to(p) for f in p.rglob("*")} for p in (result.path, baseline(method))]
        assert files[0] == files[1]
        shutil.rmtree(copy)


@every_method
def test_it_runs_under_a_stock_flower_server(method, options_of, baseline, tmp_path):
    experiment = Experiment.load([*options_of(method, tmp_path).items()], Console())
    strategy = experiment.strategy(experiment.model(with_backbone=True))
    manager, store = SimpleClientManager(), FolderStore(tmp_path)
    worker = Worker(experiment, "cpu")
    for k in range(experiment.job.run.num_clients):
        manager.register(StockProxy(lambda k=k: worker.client(k, store)))
    with repeatable(threads=1):
        server = Server(client_manager=manager, strategy=strategy)
        history, _ = server.fit(strategy.num_rounds, timeout=None)
    expected = read_json(baseline(method), "metrics.json")
    assert history.losses_distributed[-1] == (strategy.num_rounds, expected["train_loss"])
    found = [history.metrics_distributed[key][-1][1] for key in METRICS]
    np.testing.assert_equal(found, np.array([expected[key] for key in METRICS], dtype=float))


@every_case
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_no_tensor_is_left_on_the_wrong_device(method, options_of, tmp_path, monkeypatch):
    options = options_of(method, tmp_path, rounds=2, join_ratio=0.6, eval_gap=9)
    on_cpu = Worker.__init__
    monkeypatch.setattr(Worker, "__init__", lambda self, run, _: on_cpu(self, run, "meta"))
    with pretend_accelerator() as device:
        fedbench.run(**options)
    assert device.operations > 300


@with_processes
def test_two_workers_under_flower_give_the_same_bits(method, options_of, baseline, tmp_path):
    result = fedbench.run(**options_of(method, tmp_path, runtime="flower", workers=2))
    assert_same_run(result.path, baseline(method))


def kill_and_resume(options, runtime):
    """Kill a run on two workers, finish it on one, and compare with an unbroken inline run."""
    trains = "backbone_ckpt" not in options
    options = options | {"rounds": 16, "eval_gap": 3}
    with command(options | {"runtime": runtime, "workers": 2}) as killed:
        killed.read_until("9/" if trains else f"{options['algorithm']} on ")
        killed.process.send_signal(signal.SIGKILL)
        assert killed.wait() == -signal.SIGKILL
        assert not killed.survivors()
    assert not any(options["output_root"].rglob("metrics.json"))
    assert any(options["output_root"].rglob("server.npz")) == trains
    resumed = fedbench.run(**options | {"runtime": runtime, "workers": 1, "resume": True})
    assert_same_run(resumed.path, fedbench.run(**options, goal="unbroken").path)


@with_processes
def test_sigkill_on_ray_leaves_no_process_and_resume_gives_the_same_bits(
    method, options_of, tmp_path
):
    kill_and_resume(options_of(method, tmp_path), "ray")


@pytest.mark.slow
@pytest.mark.parametrize("method", QUICK)
@pytest.mark.parametrize("runtime", ["inline", "flower"])
def test_sigkill_on_the_other_runtimes(method, runtime, options_of, tmp_path):
    kill_and_resume(options_of(method, tmp_path, dataset="digits"), runtime)


@pytest.mark.gpu
@every_case
def test_a_gpu_gives_the_same_bits_on_any_number_of_workers(method, options_of, tmp_path):
    options = options_of(method, tmp_path, device="cuda")
    shared = fedbench.run(**options | {"runtime": "ray", "workers": 2, "goal": "ray"})
    assert_same_run(shared.path, fedbench.run(**options).path)
    assert_predicts_its_counts(shared.path, "cuda")
