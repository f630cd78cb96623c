from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from fedbench import Samples
from fedbench.clients.fedthe import FedTHEOptions
from fedbench.strategies import FedAvg, FedTHE
from tests.methods.features import (
    Federation,
    bare_model,
    blank_model,
    blobs,
    check_all,
    close,
    small_model,
    tensor,
)
from tests.methods.support import TOY, cases, check, toy_model


@cases("fedthe", "loss")
def test_fedthe_loss(case, tmp_path):
    given = case["inputs"]
    classes = len(given["class_counts"])
    train = blobs(np.arange(classes).repeat(given["class_counts"]), width=classes)
    model = bare_model(np.eye(classes), np.zeros(classes))
    g = tensor(given["g"]).requires_grad_()
    loss = Federation(FedTHE, model, [train], tmp_path).client(0).loss(g, torch.tensor(given["y"]))
    loss.backward()
    check_all(case, {"loss": loss, "grad_g": g.grad})


@cases("fedthe", "two_rounds")
def test_fedthe_rounds(case, tmp_path):
    given = case["inputs"]
    options = {name: given[name] for name in FedTHEOptions.model_fields if name in given}
    train = Samples(np.array(given["x"]), np.array(given["y"]))
    federation = Federation(FedTHE, toy_model(given["global"]), [train], tmp_path, **options)
    start = federation.state["model"]

    def follow_the_case(client):
        def batches(_):
            if not federation.strategy.tags:
                client.personal.load_state_dict({"weight": tensor(given["initial_P"])})
            return [torch.tensor(batch) for batch in next(passes)]

        client.batches = batches

    federation.prepare = follow_the_case
    for asked, want in zip(given["rounds"], case["expected"]["rounds"], strict=True):
        federation.state["model"], passes = start, iter(asked["passes"])
        upload = federation.exchange()[0]
        assert next(passes, None) is None
        for name, value in want["upload"].items():
            check(case, upload["model"][TOY[name]], value)
        check(case, upload["descriptor"]["descriptor"], want["local_descriptor"])
        head = federation.heads(0).local
        check(case, head.personal, want["P"])
        check(case, head.local_descriptor, want["local_descriptor"])


def heads_of(given, folder):
    """The client's heads, had training left it with the tensors of `given`."""
    options = {name: given[name] for name in FedTHEOptions.model_fields if name in given}
    model = bare_model(given["W"], given["b"])
    train = blobs([0, 1], width=model.head.in_features)
    federation = Federation(FedTHE, model, [train], folder, **options)
    federation.state["descriptor"] = {"descriptor": np.array(given["global_descriptor"])}

    def predictor(client, download):
        client.personal.load_state_dict({"weight": tensor(given["P"])})
        client.descriptor.copy_(tensor(given["local_descriptor"]))
        heads = client.predictor(download)
        return [head.frozen() for head in (heads.local, heads.global_test, heads.train_loss)]

    return federation.serve(0, predictor)


def weights_of(head, f):
    return head.global_weights(f, f @ head.weight.T + head.bias, f @ head.personal.T)


@cases("fedthe", "test_time", "test_time_early_stop")
def test_fedthe_at_test_time(case, tmp_path):
    given = case["inputs"]
    head, f = heads_of(given, tmp_path)[0], tensor(given["features"])
    # A batch has taken a step if allowing one more changes its weights.
    path = torch.stack([weights_of(replace(head, steps=n), f) for n in range(head.steps + 1)])
    moves = path.diff(dim=0).ne(0).split(given["batch_size"], dim=1)
    actual = {
        "history": head.history(f),
        "weights": torch.stack([path[-1], 1 - path[-1]], dim=1),
        "logits": head(f),
        "pred": head(f).argmax(1),
        "adam_steps_per_batch": [int(batch.any(1).sum()) for batch in moves],
    }
    check_all(case, actual)


@pytest.fixture
def given():
    random = np.random.default_rng(0)
    shapes = {"W": (4, 5), "b": 4, "P": (4, 5), "local_descriptor": 5, "global_descriptor": 5}
    return {name: random.normal(size=shape) for name, shape in (shapes | {"f": (23, 5)}).items()}


def test_fedthe_stops_each_batch_on_its_own(given, tmp_path):
    """Against autograd, a batch at a time. At this rate the weights saturate, at unequal speeds."""
    head = heads_of(given | {"batch_size": 2, "the_personal_lr": 0.1}, tmp_path)[0]
    f, expected, steps = tensor(given["f"]), [], set()
    for e, z in zip((0.1 * f + 0.9 * head.history(f)).split(2), f.split(2), strict=True):
        g, p = z @ head.weight.T + head.bias, z @ head.personal.T
        s = cosine_similarity(g.softmax(1), p.softmax(1))
        distances = torch.cdist(e, torch.stack([head.global_descriptor, head.local_descriptor]))
        a = torch.ones(len(z), 2, dtype=torch.float64, requires_grad=True)
        adam, taken = torch.optim.Adam([a], 1.0), 0
        while taken < 20:
            w = a.softmax(1)
            entropy = torch.special.entr((w[:, :1] * g + w[:, 1:] * p).softmax(1)).sum(1)
            adam.zero_grad()
            (s * entropy + (1 - s) * (w * distances).sum(1)).mean().backward()
            if a.grad.norm() < 1e-5:
                break
            adam.step()
            taken += 1
        expected.append(a.softmax(1)[:, 0])
        steps.add(taken)
    assert len(steps - {0, 20}) > 1
    close(weights_of(head, f), torch.cat(expected))


def test_fedthe_without_steps_sums_the_heads_and_uses_the_shared_one_globally(given, tmp_path):
    local, shared, train_loss = heads_of(given | {"the_steps": 0}, tmp_path)
    f, g, p = tensor(given["f"]), given["f"] @ given["W"].T + given["b"], given["f"] @ given["P"].T
    close(local(f), (g + p) / 2)
    close(shared(f), g)
    close(train_loss(f), g + p)


def test_fedthe_keeps_equal_weights_for_equal_heads(given, tmp_path):
    head = heads_of(given | {"P": given["W"], "b": np.zeros(4)}, tmp_path)[0]
    assert weights_of(head, tensor(given["f"])).eq(0.5).all()


@pytest.mark.parametrize("beta", [1, 0.3])
def test_fedthe_ignores_the_history_only_at_beta_one(given, beta, tmp_path):
    heads = (heads_of(given | {"the_beta": beta, "the_alpha": a}, tmp_path)[0] for a in (0.1, 0.9))
    assert torch.equal(*(head(tensor(given["f"])) for head in heads)) == (beta == 1)


def test_fedthe_with_equal_counts_trains_like_fedavg(tmp_path):
    sets = [blobs([0, 1, 2, 3] * n, seed=n) for n in (6, 9)]
    runs = [Federation(m, small_model(), sets, tmp_path, momentum=0.9) for m in (FedTHE, FedAvg)]
    for run in runs * 2:
        run.exchange()
    for name, array in runs[1].state["model"].items():
        close(runs[0].state["model"][name], array)


def test_fedthe_counts_a_client_smaller_than_a_batch_in_the_descriptor(tmp_path):
    sets = [blobs([0, 1] * 10), blobs([2] * 30, seed=1), blobs([3] * 9)]
    federation = Federation(FedTHE, blank_model(4, 3), sets, tmp_path)
    drawn = [federation.heads(k).local.personal for k in range(3)]
    assert not torch.equal(drawn[0], drawn[2])
    assert not federation.heads(0).local.global_descriptor.any()
    federation.exchange()
    head = federation.heads(2).local
    close(head.global_descriptor, (sets[0].x.mean(0) + sets[1].x.mean(0)) / 3)
    assert torch.equal(head.personal, drawn[2])
    assert not head.local_descriptor.any()


def test_fedthe_does_not_decay_the_private_rate(tmp_path):
    """The features are the inputs here, so the shared rate cannot reach P."""
    sets, heads = [blobs([0, 1, 2] * 10)], []
    for decay in (False, True):
        options = {"learning_rate_decay": decay, "learning_rate_decay_gamma": 0.5}
        federation = Federation(FedTHE, blank_model(4, 3), sets, tmp_path, **options)
        federation.exchange()
        federation.exchange()
        heads.append(federation.heads(0).local)
    assert torch.equal(heads[0].personal, heads[1].personal)
    assert not torch.equal(heads[0].weight, heads[1].weight)
