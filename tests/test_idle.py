"""An option without effect never labels a row, and the user is told."""

import warnings
from typing import get_args

import pytest

import fedbench
from fedbench.clients.fedlog import FedLogClient
from fedbench.clients.options import ClientOptions
from fedbench.contract.trials import Trials
from fedbench.idle import TRAINING, idle_options
from fedbench.job import fields_for
from fedbench.registry import builtin_methods
from fedbench.strategies.head import is_head
from tests.report_folders import means, write_run
from tests.support import fewer, read_json, weights

ANOTHER = {"learning_rate_decay_gamma": 0.5, "momentum": 0.3, "dropout_p": 0.3, "join_ratio": 0.6}
ANOTHER |= {"client_drop_rate": 0.5, "clients_per_round": 2, "mlp_widths": "5", "augment": "crop"}
ANOTHER |= {"target_batch_size": 5, "target_learning_rate": 0.3, "local_epochs": 2}
QUICK = ("FedAvg", "FedLog", "CCVR", "TargetOnly", "Centralized")


def another(name, field, value):
    if name in ANOTHER:
        return ANOTHER[name]
    if isinstance(value, str):
        return next((other for other in get_args(field.annotation) if other != value), value)
    return not value if isinstance(value, bool) else value + 1


@pytest.mark.parametrize(
    "name",
    [pytest.param(m, marks=[] if m in QUICK else pytest.mark.slow) for m in builtin_methods()],
)
def test_what_is_called_idle_changes_no_result(name, tmp_path):
    method = builtin_methods()[name]
    given = fewer(name) | {"rounds": 2, "momentum": 0, "learning_rate_decay": False}
    given |= {"backbone": "FedAvg", "train_backbone": None} if is_head(method) else {}
    trials = Trials(name, tmp_path, given | {"fast_path": False})
    config, fields = read_json(first := trials.baseline), fields_for(method)
    idle = idle_options(config).keys() & fields.keys()
    changes = {key: another(key, fields[key], config[key]) for key in idle}
    changes |= {"straggler_policy": "drop"} if "client_drop_rate" in idle else {}
    assert len(changes) > 5
    second = trials.run(**changes).path
    assert read_json(second, "metrics.json") == read_json(first, "metrics.json")
    assert all(map(lambda a, b: a.equal(b), weights(first).values(), weights(second).values()))
    with warnings.catch_warnings(action="ignore"):  # The second run counts once.
        labels = fedbench.load_results(tmp_path).query("method == @name")["label"]
    assert {*labels} <= {name, f"FedAvg + {name}"}


def test_the_lists_agree_with_the_code():
    assert {*TRAINING} == ClientOptions.model_fields.keys() - {"same_predictor"}
    assert {*FedLogClient.ignores} <= idle_options({"algorithm": "FedLog"}).keys()
    two = {name for name, method in builtin_methods().items() if method.client.two_predictors}
    for name in builtin_methods():
        assert ("same_predictor" in idle_options({"algorithm": name})) == (name not in two)


def test_a_head_is_told_and_its_seeds_share_a_row(run, options, capsys):
    for seed, more in (
        (1, {}),
        (2, {"local_epochs": 3, "lr": 0.2, "augment": "crop", "rounds": 7}),
    ):
        run(seed=seed, goal="g")
        capsys.readouterr()
        run(seed=seed, goal="g", algorithm="FedNCM", backbone="FedAvg", **more)
        told = capsys.readouterr().err
        assert all(f"--{flag}" in told for flag in ("local_epochs", "augment", "rounds")) == (
            seed == 2
        )
        assert ("--local_learning_rate" in told) == (seed == 2)
        assert bool(told) == (seed == 2)
    found = means(options["output_root"])
    assert {label: n for (_, label), (_, n) in found.items()} == {"FedAvg": 2, "FedAvg + FedNCM": 2}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": "adam", "momentum": 0.5}, "--optimizer adam has no use for --momentum"),
        ({"dropout_p": 0.5}, "--model small-cnn has no use for --dropout_p"),
        ({"learning_rate_decay_gamma": 0.5}, "without --learning_rate_decay has no use"),
        ({"algorithm": "FedRep", "weighting": "uniform"}, "FedRep has no use for --weighting"),
    ],
)
def test_other_idle_options_are_told(given, message, run, capsys):
    run(rounds=1, **given)
    assert message in capsys.readouterr().err


def test_stored_runs_lose_their_idle_labels_and_keep_the_others(tmp_path):
    write_run(tmp_path, seed=1, optimizer="adam", momentum=0.9)
    write_run(tmp_path, seed=2, optimizer="adam", momentum=0.0)
    for momentum in (0.0, 0.5):
        write_run(tmp_path, goal=f"g{momentum}", optimizer="sgd", momentum=momentum)
    assert {label: n for (_, label), (_, n) in means(tmp_path).items()} == {
        "FedAvg optimizer=adam": 2,
        "FedAvg momentum=0 optimizer=sgd": 1,
        "FedAvg momentum=0.5 optimizer=sgd": 1,
    }
