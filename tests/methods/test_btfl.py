import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.nn.functional import cross_entropy

from fedbench import Samples
from fedbench.clients.btfl import entropy
from fedbench.strategies import BTFL, FedAvg
from tests.methods.features import (
    Federation,
    bare_model,
    blank_model,
    blobs,
    check_all,
    close,
    full_batches,
    small_model,
    tensor,
    with_weights,
)
from tests.methods.support import cases

#: In batches of 4: a last batch of two, one of one, less than a batch, and a single sample.
SETS = [
    blobs([0, 1] * 7),
    blobs([1, 2, 2] * 3, seed=1),
    blobs([3, 0, 3], seed=2),
    blobs([2], seed=3),
    blobs([0, 1, 2, 3] * 3, seed=4),
]


@cases("btfl", "tables_q2", "tables_q3")
def test_btfl_tables(case, tmp_path):
    given = case["inputs"]
    sampled = [Samples(np.array(z), np.zeros(len(z), np.int64)) for z in given["Z_by_client"]]
    sets = sampled + sampled[:1] * (given["N"] - len(sampled))
    model = blank_model(2, sets[0].x.shape[1])
    federation = Federation(BTFL, model, sets, tmp_path, btfl_q_level=given["q"])
    federation.strategy.sampler = lambda step: range(len(sampled))
    actual = {
        "P": [upload["table"]["table"] for upload in federation.exchange().values()],
        "Pbar": federation.state["table"]["table"],
        "G_0": federation.heads(0).local.others_table,
    }
    check_all(case, actual)


@cases("btfl", "gate_stream", "gate_shrink")
def test_btfl_gate(case, tmp_path):
    given = case["inputs"]
    z, generic, personal = (tensor(given[k]) for k in ("Z", "global_logits", "personal_logits"))
    options = {f"btfl_{name}": given[name] for name in ("kb", "update_condition", "ent_norm")}
    options |= {"btfl_q_level": given["q"], "batch_size": given["batch_size"]}
    model, train = blank_model(generic.shape[1], z.shape[1]), blobs([0], width=z.shape[1])
    federation = Federation(BTFL, model, [train], tmp_path, **options)
    federation.exchange()
    gate = replace(
        federation.heads(0).global_test,
        own_table=tensor(given["P"]),
        others_table=tensor(given["G"]),
        mean_entropies=tensor([given["Hbar_l"], given["Hbar_g"]]),
    )
    lam, votes = gate.evidence(z, entropy(generic), entropy(personal))
    priors, scores = gate.priors(votes), gate.mix(z, generic, personal)
    actual = {"lam": lam, "w": gate.global_weights(lam, priors), "ab_after_each_batch": priors[1:]}
    check_all(case, actual | {"scores": scores, "predictions": scores.argmax(1)})


@cases("btfl", "train_loss")
def test_btfl_loss(case, tmp_path):
    given = case["inputs"]
    model, train = bare_model(given["W"], given["b"]), blobs([0])
    client = Federation(BTFL, model, [train], tmp_path, btfl_sigma=given["sigma"]).client(0)
    z = tensor(given["Z"]).requires_grad_()
    loss = client.loss(z, torch.tensor(given["y"]))
    loss.backward()
    check_all(case, {"loss": loss, "grad_Z": z.grad})


def plain_entropy(logits):
    return stats.entropy(special.softmax(logits, axis=-1), axis=-1)


class PlainClient:
    """The method step by step, for q = 3, batches of 4 and the options of `OPTIONS`."""

    def __init__(self, model, samples, personal, table):
        self.model, self.x, self.y = (
            copy.deepcopy(model),
            tensor(samples.x),
            torch.tensor(samples.y),
        )
        self.personal, self.table = personal.clone().requires_grad_(), table.numpy()
        self.mean_l = self.mean_g = math.log(4)
        self.sgd = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    def train(self, received, head_orders, orders):
        model, x, y = self.model.train(), self.x, self.y
        model.load_state_dict(received)
        ordered = [batch for batch in torch.arange(len(y)).split(4) if len(batch) > 1]
        if ordered:
            z = torch.cat([model.base(x[batch]) for batch in ordered]).detach()
            codes = np.round(2 * np.tanh(z.numpy()))
            self.table = np.array([(codes == level).mean(0) for level in range(3)])
        sgd = torch.optim.SGD([self.personal], 0.3, momentum=0.9, weight_decay=0.01)
        for batch in (batch for order in head_orders for batch in full_batches(order, 4)):
            sgd.zero_grad()
            cross_entropy(model.base(x[batch]).detach() @ self.personal.T, y[batch]).backward()
            sgd.step()
        if ordered:
            self.mean_l = plain_entropy((z @ self.personal.T).detach().numpy()).mean()
            self.mean_g = plain_entropy(model.head(z).detach().numpy()).mean()
        model.load_state_dict(received)
        for batch in (batch for order in orders for batch in full_batches(order, 4)):
            self.sgd.zero_grad()
            z = model.base(x[batch])
            (cross_entropy(model.head(z), y[batch]) + 0.01 / 32 * z.abs().sum()).backward()
            self.sgd.step()
        self.sgd.param_groups[0]["lr"] *= 0.5

    def scores(self, features, generic, mean_table):
        others, m = (5 * mean_table - self.table) / 4, np.linspace(0.01, 0.99, 100)
        a, b, rows = 1, 1, []
        for start in range(0, len(features), 4):
            density = stats.beta.pdf(m, a, b)
            for z, g in zip(features[start : start + 4], generic[start : start + 4], strict=True):
                p = self.personal.detach().numpy() @ z
                h_g, h_l, codes = plain_entropy(g), plain_entropy(p), np.round(2 * np.tanh(z))
                s_l, s_g = (
                    sum(math.log(0.4 * table[int(v), j] + 0.2) for j, v in enumerate(codes))
                    for table in (self.table, others)
                )
                u_l = math.exp((h_l - self.mean_l) / self.mean_l)
                u_g = math.exp((h_g - math.log(100)) / math.log(100))
                tau = math.exp((s_l * u_l - s_g * u_g) / len(z))
                lam = 1 + math.tanh(tau - 1) if tau >= 1 else 1 / (1 + math.tanh(1 / tau - 1))
                w = integrate.trapezoid(density * m / (m + (1 - m) * lam), m)
                rows.append(w * special.log_softmax(g) + (1 - w) * special.log_softmax(p))
                a += s_l < s_g and h_g < self.mean_g and h_l > self.mean_l
                b += s_l > s_g and h_l < self.mean_l and h_g > self.mean_g
            if (t := a + b) > 5:
                a, b = 1 + a / t * 5 / 10, 1 + b / t * 5 / 10
        return np.array(rows)


OPTIONS = {"batch_size": 4, "local_epochs": 2, "local_learning_rate": 0.1, "momentum": 0.9}
OPTIONS |= {"weight_decay": 0.01, "learning_rate_decay": True, "learning_rate_decay_gamma": 0.5}
OWN = {"btfl_q_level": 3, "btfl_personal_lr": 0.3, "btfl_personal_epochs": 2}


def test_btfl_rounds_and_predictors_match_a_plain_transcription(tmp_path):
    """Client 0 trains twice, 1 only in the first round, and 4 never."""
    model, schedule = small_model(), [[0, 1, 3], [0, 2]]
    federation = Federation(BTFL, model, SETS, tmp_path, **OPTIONS, **OWN)
    federation.strategy.sampler = schedule.__getitem__
    first = [federation.serve(k, lambda c, _: (c.personal.weight.data, c.table)) for k in range(5)]
    clients = [PlainClient(model, own, *drawn) for own, drawn in zip(SETS, first, strict=True)]
    shared = copy.deepcopy(model.state_dict())
    for sampled in schedule:
        federation.exchange()
        for k in sampled:
            orders = federation.orders[k, "head"], federation.orders[k, "shuffle"]
            assert list(map(len, orders)) == [2, 2]
            clients[k].train(shared, *orders)
        sizes = {k: len(SETS[k]) for k in sampled}
        for name in [name for name, value in shared.items() if value.is_floating_point()]:
            weighted = (n * clients[k].model.state_dict()[name] for k, n in sizes.items())
            shared[name] = sum(weighted) / sum(sizes.values())
            close(federation.state["model"][name], shared[name])
    mean_table = (clients[0].table + clients[2].table) / 2
    final = with_weights(model, federation.state["model"]).eval().requires_grad_(False)
    z = final.base(tensor(blobs([0, 1, 2, 3] * 15 + [0], seed=9).x))
    for k, plain in enumerate(clients):
        heads = federation.heads(k)
        close(heads.train_loss(z), final.head(z))
        close(heads.global_test(z), plain.scores(z.numpy(), final.head(z).numpy(), mean_table))


@pytest.fixture
def trained(tmp_path):
    sets = [SETS[0], SETS[1], SETS[4]]
    federation = Federation(BTFL, small_model(), sets, tmp_path, **OPTIONS, **OWN)
    federation.exchange()
    return federation


@pytest.fixture
def z():
    return tensor(blobs([0, 1, 2, 3] * 20, width=6).x).relu()


def test_btfl_tables_are_shares_and_the_others_table_is_their_mean(trained):
    gates = [trained.heads(k).local for k in range(3)]
    for gate in gates:
        close(gate.own_table.sum(0), np.ones(6))
    close(gates[0].others_table, (gates[1].own_table + gates[2].own_table) / 2)


def test_btfl_on_one_client_compares_it_with_itself(tmp_path):
    federation = Federation(BTFL, small_model(), SETS[:1], tmp_path)
    federation.exchange()
    gate = federation.heads(0).local
    assert torch.equal(gate.others_table, gate.own_table)


def test_btfl_without_its_penalty_trains_the_shared_model_like_fedavg(tmp_path):
    btfl = Federation(BTFL, small_model(), SETS, tmp_path, btfl_sigma=0, **OPTIONS, **OWN)
    fedavg = Federation(FedAvg, small_model(), SETS, tmp_path, **OPTIONS)
    for federation in (btfl, fedavg) * 2:
        federation.exchange()
    np.testing.assert_equal(btfl.state["model"], fedavg.state["model"])


def test_btfl_weighs_the_heads_equally_without_evidence(trained):
    w = trained.heads(0).local.global_weights(tensor([0.5, 1, 2, 4]), tensor([[1, 1], [1, 1]]))
    close(w[1], 0.49)
    assert w.diff().lt(0).all()


def test_btfl_depends_on_the_order_of_batches_but_not_within_them(trained, z):
    gate = trained.heads(0).global_test
    scores, within = gate(z), torch.arange(len(z)).view(-1, 4).flip(1).flatten()
    assert torch.equal(gate(z), scores)
    close(gate(z[within]), scores[within])
    assert not torch.allclose(gate(z.flip(0)).flip(0), scores)


def test_btfl_reshuffles_the_local_stream_at_each_evaluation(trained, z):
    heads = trained.heads(0)
    order = torch.randperm(
        len(z), generator=torch.Generator().manual_seed(heads.local.shuffle_seed)
    )
    close(heads.local(z)[order], heads.global_test(z[order]))
    assert trained.heads(0).local == heads.local
    assert not torch.allclose(trained.heads(0, step=5).local(z), heads.local(z))


def test_btfl_takes_the_limits_where_the_reference_gives_nan(trained, z):
    gate, ones = trained.heads(0).local, torch.ones(len(z), dtype=torch.float64)
    certain = replace(gate, mean_entropies=tensor([0, 1]), kappa=4)
    close(certain.evidence(z, ones, ones)[0], ones / 5)
    assert certain.evidence(z, ones, 0 * ones)[0].isfinite().all()
    assert replace(gate, others_table=-torch.ones(3, 6))(z).isfinite().all()
