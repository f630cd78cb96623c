"""Whole runs against plain transcriptions of the protocol, and each method's invariants."""

import copy

import numpy as np
import pytest
import torch
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg as FlowerFedAvg
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import cross_entropy

from fedbench import ClientData, InputError, Samples
from fedbench.clients import FedAvgClient, FedRODClient
from fedbench.data.npz import NpzFederation
from fedbench.messages import Bundle, Key
from fedbench.models.architectures import build_model
from fedbench.randomness import derive_seed
from fedbench.strategies.ghlda import lda
from fedbench.strategies.replies import Reply, average
from fedbench.strategies.roster import Sampler
from fedbench.training.statistics import feature_moments
from fedbench.training.tensors import weights_of
from tests.support import detail, message, npz_federation, read_json, weights


def tensors(samples):
    return torch.tensor(samples.x), torch.tensor(samples.y)


def plain_run(federation, rod, rounds, per_round, seed):
    """The reference's loop, with one model and one long-lived optimizer a client."""
    ids = range(federation.manifest.num_clients)
    server = build_model("small-cnn", (3, 8, 8), 4, seed)
    models = [copy.deepcopy(server) for _ in ids]
    heads = [copy.deepcopy(server.head) for _ in ids]
    optimizers = [
        [torch.optim.SGD(m.parameters(), 0.02, 0.9, weight_decay=0.01) for m in pair]
        for pair in zip(models, heads, strict=True)
    ]
    data, sampler = (
        [tensors(federation.shard(k, "train")) for k in ids],
        np.random.RandomState(seed),
    )
    for t in range(rounds):
        chosen = sampler.permutation(len(ids))[:per_round]
        for k in chosen:
            (x, y), model = data[k], models[k]
            model.load_state_dict(server.state_dict())
            shuffles = torch.Generator().manual_seed(derive_seed(seed, "train/shuffle", t, k))
            for _ in range(2):
                order = torch.randperm(len(y), generator=shuffles)
                for index in order[: len(y) // 16 * 16].view(-1, 16):
                    f = model.base(x[index])
                    g = model.head(f)
                    offset = torch.bincount(y, minlength=4).log() if rod else 0
                    losses = [cross_entropy(g + offset, y[index])]
                    losses.append(cross_entropy(g.detach() + heads[k](f.detach()), y[index]))
                    for loss, optimizer in zip(losses, optimizers[k], strict=True):
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
            for optimizer in optimizers[k]:
                optimizer.param_groups[0]["lr"] *= 0.7
        n = sum(len(data[k][1]) for k in chosen)
        for name, tensor in server.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(
                    sum(models[k].state_dict()[name] * len(data[k][1]) / n for k in chosen)
                )
    return server.eval(), heads


@pytest.mark.parametrize("algorithm", ["FedAvg", "FedROD"])
def test_a_whole_run_equals_the_plain_protocol(run, tmp_path, algorithm):
    federation = NpzFederation.open(npz_federation(tmp_path / "data", [35, 50, 9, 20, 33]))
    result = run(
        algorithm=algorithm,
        dataset=federation.path,
        model="small-cnn",
        global_rounds=3,
        join_ratio=0.5,
        seed=5,
        local_epochs=2,
        batch_size=16,
        local_learning_rate=0.02,
        momentum=0.9,
        weight_decay=0.01,
        learning_rate_decay=True,
        learning_rate_decay_gamma=0.7,
    )
    rod = algorithm == "FedROD"
    model, heads = plain_run(federation, rod, rounds=4, per_round=2, seed=5)
    for name, tensor in weights(result.path).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, model.state_dict()[name], rtol=1e-3, atol=1e-4)

    def logits(x, k):
        return model(x) + (heads[k](model.base(x)) if rod and k is not None else 0)

    def correct(samples, k=None):
        x, y = tensors(samples)
        return torch.bincount(y[logits(x, k).argmax(1) == y], minlength=4).tolist()

    record = {name: rows[-1].tolist() for name, rows in detail(result.path).items()}
    local = [correct(federation.shard(k, "test"), k) for k in range(5)]
    assert record["personalized_per_class_correct"] == local
    assert record["generalization_per_class_correct"] == [correct(federation.global_test())] * 5
    train = [tensors(federation.shard(k, "train")) for k in range(5)]
    loss = sum(cross_entropy(logits(x, k), y, reduction="sum") for k, (x, y) in enumerate(train))
    assert result.metrics["train_loss"] == pytest.approx(loss.item() / 147, rel=1e-3)


def test_sampling_is_a_function_of_the_round_and_truncates_as_the_reference_does():
    sampler = Sampler(135, 0.075, seed=1)
    assert sampler(1) == [12, 38, 116, 78, 51, 62, 44, 125, 109, 65]
    assert sampler(0) == [42, 36, 93, 5, 65, 108, 56, 17, 53, 120]
    assert Sampler(100, 0.29, seed=1).per_round == 28


def test_averaging_agrees_with_flower_and_keeps_shapes_and_types():
    results = []
    for seed, n in enumerate([3, 50, 11]):
        arrays, scalars = Bundle(
            model=weights_of(build_model("small-cnn", (3, 8, 8), 4, seed))
        ).pack()
        results.append(FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), n, scalars))
    ours = average([Reply(*pair) for pair in enumerate(results)], "model", [3, 50, 11])
    theirs, _ = FlowerFedAvg(inplace=False).aggregate_fit(1, [(None, r) for r in results], [])
    for mean, flower, sent in zip(
        ours.values(), parameters_to_ndarrays(theirs), arrays, strict=True
    ):
        np.testing.assert_allclose(mean, flower, atol=1e-7)
        assert (type(mean), mean.shape, mean.dtype) == (np.ndarray, sent.shape, sent.dtype)


def train_once(cls, labels, store, load="", **options):
    model = build_model("small-cnn", (3, 8, 8), 4, 1).double()
    train = Samples(np.random.default_rng(0).normal(size=(len(labels), 3, 8, 8)), np.array(labels))
    client = cls(0, model, ClientData(train, train, None), store=store, **options)
    arrays, _, scalars = client.fit(*message(load=load, model=weights_of(model)))
    return weights_of(model), Bundle.unpack(arrays, scalars)


def test_fedrod_with_equal_counts_is_fedavg_whatever_its_private_head(tmp_path):
    labels = [0, 1, 2, 3] * 10
    fedavg = train_once(FedAvgClient, labels, tmp_path)[1]["model"]
    first = train_once(FedRODClient, labels, tmp_path)[1]
    second = train_once(FedRODClient, labels, tmp_path, load=first.scalars[Key.SAVE])[1]
    np.testing.assert_equal(first["model"], second["model"])
    for name, array in fedavg.items():
        np.testing.assert_allclose(first["model"][name], array, atol=1e-12)


@pytest.mark.parametrize("labels", [[0, 2] * 10, [2] * 20])
def test_fedrod_leaves_the_rows_of_absent_classes_alone(tmp_path, labels):
    before, after = train_once(FedRODClient, labels, tmp_path)
    assert all(np.isfinite(array).all() for array in after["model"].values())
    for name in ("head.weight", "head.bias"):
        np.testing.assert_array_equal(after["model"][name][[1, 3]], before[name][[1, 3]])


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, False),
        ({"momentum": 0.9}, True),
        ({"momentum": 0.9, "optimizer_state": "reset"}, False),
    ],
)
def test_a_client_stores_only_what_it_must(tmp_path, options, stored):
    upload = train_once(FedAvgClient, [0, 1] * 10, tmp_path, **options)[1]
    assert (Key.SAVE in upload.scalars) == any(tmp_path.iterdir()) == stored


@pytest.mark.parametrize(
    ("n", "drop_last", "steps"),
    [
        (1, True, 0),
        (9, True, 0),
        (11, True, 1),
        (1, False, 0),
        (9, False, 1),
        (11, False, 1),
        (12, False, 2),
    ],
)
def test_steps_of_tiny_clients(tmp_path, n, drop_last, steps):
    upload = train_once(FedAvgClient, [0] * n, tmp_path, drop_last=drop_last)[1]
    assert upload["model"]["base.0.1.num_batches_tracked"] == steps


def test_clients_that_take_no_step_are_named(run, tmp_path, capsys):
    folder = npz_federation(tmp_path / "data", [1, 9, 11], shape=(3, 32, 32))
    result = run(dataset=folder, batch_size=10, rounds=1)
    assert "unchanged, at their full weight: 0, 1\n" in capsys.readouterr().err
    assert np.isfinite(result.metrics["train_loss"])


def test_ghlda_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    y = random.integers(4, size=200)
    h = random.normal(size=(200, 6)) @ random.normal(size=(6, 6)) + random.normal(size=(4, 6))[y]
    weight, bias = lda(**feature_moments(torch.tensor(h), torch.tensor(y), 4), shrink=0.05)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.05).fit(h, y)
    kappa, log_prior = 196 / 200, np.log(np.bincount(y) / 200)
    np.testing.assert_allclose(weight, kappa * theirs.coef_, rtol=1e-4)
    np.testing.assert_allclose(bias - log_prior, kappa * (theirs.intercept_ - log_prior), rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 8, 8), (3, 32, 32)], ids=["small-cnn", "ResNet18"])
def test_a_head_on_a_checkpoint_equals_one_that_trains_the_same_backbone(run, tmp_path, shape):
    folder = npz_federation(tmp_path / "data", [20, 30, 10], shape=shape)
    same = {"dataset": folder, "model": "small-cnn" if shape[1] == 8 else "ResNet18"}
    same |= {"batch_size": 10, "join_ratio": 0.4, "weight_decay": 0.1}
    backbone = run(**same)
    checkpoint = next(backbone.path.glob("*.pt"))
    head = run(algorithm="GHLDA", backbone_ckpt=checkpoint, goal="x", **same)
    whole = run(algorithm="GHLDA", train_backbone=True, **same)
    torch.testing.assert_close(weights(head.path), weights(whole.path), rtol=0, atol=0)
    changed = [k for k, v in weights(head.path).items() if not v.equal(weights(backbone.path)[k])]
    assert changed == ["head.weight", "head.bias"]
    assert head.metrics["train_loss"] == whole.metrics["train_loss"]
    assert head.path.name == "FedAvg_GHLDA_x"
    config = read_json(head.path)
    assert [config[k] for k in ("backbone_source", "backbone_goal", "global_rounds")] == [
        "FedAvg",
        "g0",
        0,
    ]
    assert detail(head.path)["eval_stage_code"].tolist() == [1]


def test_a_backbone_that_does_not_belong_is_refused(run, tmp_path):
    checkpoint = next(run(rounds=1).path.glob("*.pt"))
    head = {"algorithm": "GHLDA", "backbone_ckpt": checkpoint}
    with pytest.raises(InputError, match="with seed 1, and this run has 2"):
        run(**head, seed=2)
    other = npz_federation(tmp_path / "data", [20] * 10, classes=10, shape=(1, 8, 8))
    with pytest.raises(InputError, match="with data_digest"):
        run(**head, dataset=other, model="small-cnn")
    content = torch.load(checkpoint)
    content["state_dict"]["head.bias"][0] = torch.nan
    torch.save(content, checkpoint)
    with pytest.raises(
        InputError, match=r"head.bias should be torch.float32 \[10\], but is not finite"
    ):
        run(**head)
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        run(**head)
    checkpoint.with_name("config.json").unlink()
    with pytest.raises(InputError, match=r"needs its run's config\.json"):
        run(**head)
