import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fedbench import InputError
from fedbench.strategies import Fed3R, FedNCM
from tests.methods.features import (
    assert_ignores_the_split,
    assert_same_head,
    check_golden_head,
    close,
    fit_head,
    scattered,
)
from tests.methods.support import cases


@cases("fed3r")
def test_fed3r(case):
    check_golden_head(Fed3R, case)


def test_fed3r_ignores_the_split():
    assert_ignores_the_split(Fed3R)


def test_fed3r_is_scikit_learns_ridge_with_unit_weights():
    samples = scattered()
    z = np.column_stack([samples.x, np.ones(len(samples))])
    rows = Ridge(alpha=0.01, fit_intercept=False).fit(z, np.eye(4)[samples.y]).coef_
    rows /= np.linalg.norm(rows[:, :-1], axis=1, keepdims=True)
    assert_same_head(fit_head(Fed3R, [samples]), (rows[:, :-1], rows[:, -1]))


def test_fed3r_with_every_sample_twice_needs_twice_the_penalty():
    samples = scattered()
    twice = fit_head(Fed3R, [samples, samples], f3r_lambda=10)
    assert_same_head(twice, fit_head(Fed3R, [samples], f3r_lambda=5))


def test_fed3r_approaches_fedncm_under_a_large_penalty():
    sets = [scattered()]
    close(fit_head(Fed3R, sets, f3r_lambda=1e10)[0], fit_head(FedNCM, sets)[0], 1e-5)


def test_fed3r_needs_a_penalty():
    with pytest.raises(InputError, match="--f3r_lambda"):
        fit_head(Fed3R, [scattered()], f3r_lambda=0)
