"""Values computed with the upstream code, through the classes that real runs use."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from torch import nn

from fedbench import ClientData, Model, Samples
from fedbench.clients import FedRODClient, GHLDAClient
from fedbench.clients.fedrod import generic_loss, personal_loss
from fedbench.messages import Bundle, Key
from fedbench.metrics import Counts, client_scores, compute_metrics, rare_classes
from fedbench.storage.bundles import FolderStore
from fedbench.strategies import GHLDA
from fedbench.strategies.replies import Reply
from fedbench.training.tensors import load_weights, weights_of
from tests.support import message

pytestmark = pytest.mark.golden

#: The golden files' names for the tensors of the toy model.
TOY = {
    "A": "base.0.weight",
    "bn_weight": "base.1.weight",
    "bn_bias": "base.1.bias",
    "bn_mean": "base.1.running_mean",
    "bn_var": "base.1.running_var",
    "W": "head.weight",
    "b": "head.bias",
}


def cases(file, *names):
    found = json.loads((Path(__file__).parent / "golden" / f"{file}.json").read_text())["cases"]
    chosen = [case for case in found if not names or case["name"] in names]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def check(case, actual, expected):
    expected = np.array(expected, dtype=float)  # null becomes NaN
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, case["rtol"], case.get("atol", 0))


def toy_model(tensors):
    (width, inputs), classes = np.shape(tensors["A"]), len(tensors["b"])
    base = nn.Sequential(nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())
    model = Model(base, nn.Linear(width, classes)).double()
    load_weights(model, weights_of(model) | {TOY[k]: np.array(v) for k, v in tensors.items()})
    return model


@cases("metrics")
def test_metrics(case):
    given, expected = case["inputs"], dict(case["expected"])
    local = np.array(given["local_correct"]), np.array(given["local_total"])
    shared = local
    if given["global_total"] is not None:
        correct = np.array(given["global_correct"])
        shared = correct, np.broadcast_to(given["global_total"], correct.shape)
    counts, k = Counts(np.array(given["train_counts"]), *local, *shared), given["rare_class_k"]
    actual = compute_metrics(counts, k)
    actual |= {f"client_{name}": values for name, values in client_scores(counts, k).items()}
    if "rare_classes" in expected:
        rare = [np.flatnonzero(row).tolist() for row in rare_classes(counts.train, k)]
        assert rare == expected.pop("rare_classes")
    for name, value in expected.items():
        check(case, actual[name], value)


@cases("fedrod", "losses")
def test_fedrod_losses(case):
    given, expected = case["inputs"], case["expected"]
    g, p = (torch.tensor(given[key], dtype=torch.float64, requires_grad=True) for key in "gp")
    y = torch.tensor(given["y"])
    losses = generic_loss(g, y, torch.tensor(given["class_counts"])), personal_loss(g, p, y)
    sum(losses).backward()
    actual = {"L_g": losses[0], "L_p": losses[1], "grad_g": g.grad, "grad_p": p.grad}
    for name, value in expected.items():
        check(case, actual[name].detach().numpy(), value)


@cases("fedrod", "two_rounds")
def test_fedrod_rounds(case, tmp_path):
    given, expected = case["inputs"], case["expected"]
    model = toy_model(given["global"])
    train = Samples(np.array(given["x"]), np.array(given["y"]))
    test = Samples(np.array(given["x_test"]), np.zeros(len(given["x_test"]), dtype=np.int64))
    names = ("local_learning_rate", "local_epochs", "momentum", "weight_decay")

    def new_client():
        data = ClientData(train, test, test)
        return FedRODClient(0, model, data, store=tmp_path, **{key: given[key] for key in names})

    tag = ""
    for step, (asked, want) in enumerate(zip(given["rounds"], expected["rounds"], strict=True)):
        client, passes = new_client(), iter(asked["passes"])
        client.batches = lambda passes=passes: [torch.tensor(batch) for batch in next(passes)]
        arrays, _, scalars = client.fit(*message(step=step, load=tag, model=weights_of(model)))
        assert next(passes, None) is None
        tag = scalars[Key.SAVE]
        for name, value in want["upload"].items():
            check(case, Bundle.unpack(arrays, scalars)["model"][TOY[name]], value)
        personal = FolderStore(tmp_path).load(0, tag)["personal"]
        check(case, personal["weight"], want["personal"]["W"])
        check(case, personal["bias"], want["personal"]["b"])

    client = new_client()
    download = Bundle.unpack(*message("evaluate", load=tag, model=weights_of(model)))
    with client._serving(download), torch.no_grad():
        heads = client.predictor(download)
        features = client.features(test)
        check(case, heads.local(features).numpy(), expected["local_test_logits"])
        check(case, heads.global_test(features).numpy(), expected["global_test_logits"])


@cases("ghlda")
def test_ghlda(case):
    given = case["inputs"]
    width = len(given["clients"][0]["features"][0])
    model = Model(nn.Identity(), nn.Linear(width, given["num_classes"]))
    strategy = GHLDA(model, len(given["clients"]), ghlda_lda_shrink=given["ghlda_lda_shrink"])
    replies = []
    for k, own in enumerate(given["clients"]):
        train = Samples(np.array(own["features"], dtype=np.float32), np.array(own["labels"]))
        client = GHLDAClient(k, model, ClientData(train, train, None))
        arrays, n, scalars = client.fit(*message("statistics", model=weights_of(model)))
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), n, scalars)
        replies.append(Reply(k, result))
    strategy.after_statistics(replies)
    for name, value in case["expected"].items():
        check(case, strategy.state["model"][f"head.{name}"], value)
