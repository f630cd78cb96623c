import numpy as np
import pytest

from fedbench import InputError
from fedbench.strategies import FedCOF, FedNCM
from tests.methods.features import (
    assert_same_head,
    check_golden_head,
    close,
    fit_head,
    scattered,
    split,
)
from tests.methods.support import cases


@cases("fedcof")
def test_fedcof(case):
    check_golden_head(FedCOF, case)


def head_of(first_term, samples):
    """The head for G = first term + N g gᵀ: unit rows and no bias."""
    grand = samples.x.mean(0)
    sums = np.eye(4)[samples.y].T @ samples.x
    rows = np.linalg.solve(first_term + len(samples) * np.outer(grand, grand), sums.T).T
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), np.zeros(4)


def test_fedcof_depends_on_the_split_but_not_on_the_order_of_clients():
    samples = scattered()
    sets = split(samples, 6)
    head = fit_head(FedCOF, sets)
    assert_same_head(fit_head(FedCOF, sets[::-1]), head)
    assert np.abs(fit_head(FedCOF, split(samples, 6, seed=1))[0] - head[0]).max() > 0.01


def test_fedcof_on_one_client_has_only_the_default_shrinkage():
    samples = scattered()
    assert_same_head(fit_head(FedCOF, [samples]), head_of((len(samples) - 4) * np.eye(5), samples))


def test_fedcof_with_one_sample_a_client_finds_the_within_class_scatter():
    samples = scattered(n=24)
    centred = samples.x - np.array([samples.x[samples.y == c].mean(0) for c in samples.y])
    head = fit_head(FedCOF, split(samples, 24), fcof_gamma=0)
    assert_same_head(head, head_of(centred.T @ centred, samples))


def test_fedcof_approaches_fedncm_for_a_large_gamma():
    sets = split(scattered(), 3)
    close(fit_head(FedCOF, sets, fcof_gamma=1e8)[0], fit_head(FedNCM, sets)[0], 1e-5)


def test_fedcof_refuses_a_negative_gamma():
    with pytest.raises(InputError, match="--fcof_gamma"):
        fit_head(FedCOF, [scattered()], fcof_gamma=-1)
