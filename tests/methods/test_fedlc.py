import numpy as np
import pytest
import torch

from fedbench.strategies import FedAvg, FedLC
from tests.methods.rounds import (
    assert_close,
    bare_site,
    changed,
    check_all,
    cnn_site,
    golden_rounds,
    golden_site,
    leaf,
    options_in,
    trained,
)
from tests.methods.support import cases

SKEWED, COMPLETE = [0, 0, 1, 3] * 5, [0, 0, 1, 2, 3] * 4


@cases("fedlc", "loss", "loss_small_cap")
def test_loss(case, tmp_path):
    given = case["inputs"]
    z, counts = leaf(given["z"]), given["class_counts"]
    options = options_in(given, FedLC.client)
    site, download = bare_site(FedLC, np.eye(len(counts)), counts, tmp_path, **options)
    client, loss = site.loss(download)
    value = loss(z, torch.tensor(given["y"]))
    value.backward()
    check_all(case, {"delta": client.margins, "loss": value, "grad_z": z.grad})


@cases("fedlc", "two_rounds")
def test_rounds(case, tmp_path):
    site, download = golden_site(FedLC, case["inputs"], case["inputs"]["global"], tmp_path)
    assert [rest for _, rest in golden_rounds(case, site, download)] == [{}, {}]


@pytest.mark.parametrize(
    ("labels", "options", "same"),
    [
        (SKEWED, {"tau": 0, "lc_missing_cap": 0}, True),
        (COMPLETE, {"tau": 0}, True),
        (SKEWED, {"tau": 0}, False),
        (COMPLETE, {}, False),
    ],
)
def test_without_margins_it_is_fedavg(tmp_path, labels, options, same):
    ours = trained(FedLC, labels, tmp_path, **options)
    assert (not changed(ours, trained(FedAvg, labels, tmp_path))) == same


def test_with_equal_counts_it_is_fedavg(tmp_path):
    labels = [0, 1, 2, 3] * 5
    assert_close(trained(FedLC, labels, tmp_path, tau=6), trained(FedAvg, labels, tmp_path), 1e-12)


@pytest.mark.parametrize("counts", [[9, 0, 3, 0], [9, 0, 0, 0]])
def test_absent_classes_get_no_gradient(tmp_path, counts):
    site, download = bare_site(FedLC, np.eye(4), counts, tmp_path)
    z = leaf([[1, 50, -2, 3], [0, 1, 2, 3]])
    site.loss(download)[1](z, torch.tensor([0, 0])).backward()
    alone = np.count_nonzero(counts) == 1
    assert z.grad.any(0).tolist() == [n > 0 and not alone for n in counts]


def test_it_predicts_without_margins(tmp_path):
    (ours, download), (fedavg, _) = (cnn_site(m, SKEWED, tmp_path) for m in (FedLC, FedAvg))
    np.testing.assert_array_equal(*(s.logits(download, ours.train.x) for s in (ours, fedavg)))
