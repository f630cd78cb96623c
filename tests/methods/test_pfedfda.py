import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedbench.clients.pfedfda import Adaptation, Gaussians, folds_of
from fedbench.strategies import pFedFDA
from tests.methods.features import (
    Federation,
    blank_model,
    blobs,
    check_all,
    close,
    full_batches,
    small_model,
    tensor,
)
from tests.methods.support import cases

#: In batches of 6: a remainder and a class of one, whole batches, less than a batch, one sample.
SETS = [
    blobs([0, 1] * 10 + [3]),
    blobs([1, 2, 2] * 6, seed=1),
    blobs([3, 0, 3, 0, 3], seed=2),
    blobs([2], seed=3),
]


def serve(action, counts, means, covariance, folder, **options):
    """Return `action(client)` for a client with these counts that has received these Gaussians."""
    classes, width = np.shape(means)
    train = blobs(np.arange(classes).repeat(counts), width=width)
    federation = Federation(pFedFDA, blank_model(classes, width), [train], folder, **options)
    federation.state["gaussians"] = {"means": np.array(means), "covariance": np.array(covariance)}
    return federation.serve(0, lambda c, download: c.receive(download) or action(c, download))


@cases("pfedfda", "lda_head")
def test_pfedfda_head(case, tmp_path):
    given = case["inputs"]

    def train(client, download):
        client.batches = lambda _: [torch.arange(2)]
        client.sgd = lambda name, trained: None
        client.train = lambda loss, *_: losses.append(loss(z, torch.tensor(given["y"])))
        head = client.on_train(download)["model"]
        return {"pi": client.adaptation.prior, "W": head["head.weight"], "b": head["head.bias"]}

    z, losses = tensor(given["Z"]).requires_grad_(), []
    actual = serve(train, given["class_counts"], given["mu"], given["Sigma"], tmp_path)
    losses[0].backward()
    check_all(case, actual | {"loss": losses[0], "grad_Z": z.grad})


@cases("pfedfda", "estimate")
def test_pfedfda_estimate(case):
    given = case["inputs"]
    z, y, means = tensor(given["Z"]), torch.tensor(given["y"]), tensor(given["mu_global"])
    adaptation = Adaptation(Gaussians(means, None), y.bincount(minlength=len(means)))
    check_all(case, dict(zip(("mu", "Sigma"), adaptation.estimate(z, y), strict=True)))


ADAPT = ("interior", "two_betas", "stops_on_boundary", "no_folds", "flat")


@cases("pfedfda", *(f"adapt_{name}" for name in ADAPT))
def test_pfedfda_adaptation(case, tmp_path):
    given = case["inputs"]
    z, y = tensor(given["Z"]), torch.tensor(given["y"])

    def adapt(client, _):
        actual = dict(zip(("mu", "Sigma"), client.adapt(z, y), strict=True))
        actual["beta_mu"], actual["beta_Sigma"] = client.beta
        if folds := folds_of(y, client.seed):
            actual["fold_of_kept_rows"] = torch.isin(torch.cat(folds).sort().values, folds[1])
            objective = client.adaptation.objective(z, y, folds)
            half = [0.5] * (2 - given["single_beta"])
            actual["J_at_half"], actual["grad_J_at_half"] = objective(*half)
        return actual

    shared = given["class_counts"], given["mu_global"], given["Sigma_global"]
    options = {name: given[name] for name in ("seed", "single_beta")}
    check_all(case, serve(adapt, *shared, tmp_path, **options))


class PlainClient:
    """The method step by step, with its own defaults for SGD, and without scikit-learn."""

    def __init__(self, model, samples, betas):
        self.model, self.x, self.y = (
            copy.deepcopy(model),
            tensor(samples.x),
            torch.tensor(samples.y),
        )
        self.prior = (self.y.bincount(minlength=4).double() / len(samples) + 1e-4) / (1 + 4e-4)
        self.sgd = torch.optim.SGD(self.model.base.parameters(), 0.05, 0.5, weight_decay=5e-4)
        self.size, self.betas, self.found = min(6, len(samples)), betas, []

    def receive(self, weights, means, covariance):
        self.model.load_state_dict(weights)
        self.means, self.covariance = means, covariance

    def lda(self, means, covariance):
        shrunk = (1 - 1e-4) * covariance + 1e-4 * covariance.trace() / 6 * tensor(np.eye(6))
        weight = means @ shrunk.inverse()
        return weight, -0.5 * (means * weight).sum(1) + self.prior.log()

    def mixed(self, beta, z, y):
        rows = [z[y == c].mean(0) if (y == c).sum() >= 2 else self.means[c] for c in range(4)]
        scatter = sum(torch.outer(f - rows[c], f - rows[c]) for f, c in zip(z, y, strict=True))
        covariance = scatter / max(len(z) - 1, 1) + 1e-4 + torch.eye(6)
        return (
            beta[0] * torch.stack(rows) + (1 - beta[0]) * self.means,
            beta[-1] * covariance + (1 - beta[-1]) * self.covariance,
        )

    def adapt(self, z, y):
        fold, random, before = np.full(len(y), -1), np.random.RandomState(1), 0
        for c in dict.fromkeys(y.tolist()):
            if (m := int((y == c).sum())) >= 2:
                own = np.sort(np.arange(before, before + m) % 2)
                random.shuffle(own)
                fold[y.numpy() == c], before = own, before + m
        if not before:
            return self.means, self.covariance
        beta = tensor([0.5] * self.betas).requires_grad_()

        def objective():
            beta.grad, j = None, 0
            for held, rest in ((fold == 0, fold == 1), (fold == 1, fold == 0)):
                weight, bias = self.lda(*self.mixed(beta.clamp(0, 1), z[rest], y[rest]))
                j = j + cross_entropy(z[held] @ weight.T + bias, y[held])
            j.backward()
            return j.detach()

        lbfgs = torch.optim.LBFGS([beta], 1, 1, 26, 0, 1e-9, line_search_fn="strong_wolfe")
        for _ in range(10):
            old, old_j = beta.detach().clone(), lbfgs.step(objective)
            change = abs(objective() - old_j)
            if beta.grad.abs().max() <= 1e-3 or change <= 1e-9 or (beta - old).abs().max() <= 1e-9:
                break
        self.found += beta.tolist()
        return self.mixed(beta.detach().clamp(0, 1), z, y)

    def train(self, orders):
        model, seen = self.model.train(), []
        weight, bias = self.lda(self.means, self.covariance)
        model.head.load_state_dict({"weight": weight, "bias": bias})
        if len(self.y) == 1:
            return self.means, self.covariance
        batches = [batch for order in orders for batch in full_batches(order, self.size)]
        for batch in batches:
            self.sgd.zero_grad()
            seen.append(model.base(self.x[batch]))
            cross_entropy(seen[-1] @ weight.T + bias, self.y[batch]).backward()
            self.sgd.step()
        return self.adapt(torch.cat(seen).detach(), self.y[torch.cat(batches)])

    def head(self, order):
        rows = torch.cat(full_batches(order, self.size))
        return self.lda(*self.adapt(self.model.base.eval()(self.x[rows]).detach(), self.y[rows]))


@pytest.mark.parametrize("single_beta", [1, 0])
def test_pfedfda_rounds_and_predictors_match_a_plain_transcription(single_beta, tmp_path):
    model, schedule = small_model(), [[0, 1, 3], [0, 2]]
    options = {"batch_size": 6, "local_epochs": 2, "local_learning_rate": 0.05}
    federation = Federation(pFedFDA, model, SETS, tmp_path, single_beta=single_beta, **options)
    federation.strategy.sampler = schedule.__getitem__
    clients = [PlainClient(model, own, 2 - single_beta) for own in SETS]
    weights = copy.deepcopy(model.state_dict())
    shared = tensor(federation.state["gaussians"]["means"]), tensor(np.eye(6))
    assert 0 <= shared[0].min() < 0.2 < 0.8 < shared[0].max() < 1
    for sampled in schedule:
        uploads, sent = federation.exchange(), {}
        for k in sampled:
            clients[k].receive(weights, *shared)
            assert len(federation.orders[k, "shuffle"]) == (2 if len(SETS[k]) > 1 else 0)
            sent[k] = clients[k].train(federation.orders[k, "shuffle"])
            absent = np.bincount(SETS[k].y, minlength=4) == 0
            received = federation.downloads[k]["gaussians"]["means"]
            np.testing.assert_array_equal(
                uploads[k]["gaussians"]["means"][absent], received[absent]
            )
        shares = {k: len(SETS[k]) / sum(len(SETS[j]) for j in sampled) for k in sampled}
        for name in [name for name, value in weights.items() if value.is_floating_point()]:
            weights[name] = sum(p * clients[k].model.state_dict()[name] for k, p in shares.items())
            close(federation.state["model"][name], weights[name], 1e-7)
        shared = [sum(p * sent[k][i] for k, p in shares.items()) for i in range(2)]
        close(federation.state["gaussians"]["means"], shared[0], 1e-7)
        close(federation.state["gaussians"]["covariance"], shared[1], 1e-7)
        for message in (*uploads.values(), federation.state):
            covariance = message["gaussians"]["covariance"]
            close(covariance, covariance.T)
            assert np.linalg.eigvalsh(covariance).min() >= 1 - 1e-3
    for k, plain in enumerate(clients):
        heads = federation.heads(k)
        plain.receive(weights, *shared)
        weight, bias = plain.head(*federation.orders[k, "shuffle"])
        close(heads.local.weight, weight, 1e-7)
        close(heads.local.bias, bias, 1e-7)
        assert heads.global_test is heads.train_loss is None
    assert any(0.01 < beta < 0.99 for plain in clients for beta in plain.found)


@pytest.mark.parametrize("scale", [1, 50])
def test_pfedfda_with_local_beta_ignores_the_global_covariance(scale, tmp_path):
    def compare(client, download):
        head, own = client.predictor(download).local, client.adaptation
        expected = own.lda(own.estimate(client.features(), client.labels))
        close(head.weight, expected.weight)
        close(head.bias, expected.bias)

    serve(compare, [9, 0, 10, 1], np.ones((4, 3)), scale * np.eye(3), tmp_path, local_beta=True)


@pytest.mark.parametrize("failure", ["error", "nan"])
def test_pfedfda_falls_back_on_the_beta_of_its_last_training(failure, tmp_path, monkeypatch):
    def search(*_, **__):
        if failure == "error":
            raise torch.linalg.LinAlgError
        return tensor([np.nan])

    def beta(client, download):
        client.predictor(download)
        return client.beta.tolist()

    federation = Federation(pFedFDA, small_model(), SETS[:1], tmp_path)
    monkeypatch.setattr(Adaptation, "search", search)
    assert federation.serve(0, beta) == [0.5, 0.5]
    monkeypatch.setattr(Adaptation, "search", lambda *_, **__: tensor([0.25]))
    federation.exchange()
    monkeypatch.setattr(Adaptation, "search", lambda *_, **__: tensor([0.75]))
    assert federation.serve(0, beta) == [0.75, 0.75]
    monkeypatch.setattr(Adaptation, "search", search)
    assert federation.serve(0, beta) == [0.25, 0.25]
