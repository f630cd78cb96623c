import numpy as np

from fedbench import Samples
from fedbench.strategies import FedNCM
from tests.methods.features import (
    assert_ignores_the_split,
    assert_same_head,
    check_golden_head,
    close,
    fit_head,
    scattered,
)
from tests.methods.support import cases


@cases("fedncm")
def test_fedncm(case):
    check_golden_head(FedNCM, case)


def test_fedncm_ignores_the_split():
    assert_ignores_the_split(FedNCM)


def test_fedncm_has_unit_rows_and_a_zero_row_for_dead_features():
    samples = scattered()
    samples.x[samples.y == 2] = 0
    weight, bias = fit_head(FedNCM, [samples])
    close(np.linalg.norm(weight, axis=1), [1, 1, 0, 1])
    assert not bias.any()


def test_fedncm_ignores_the_scale_of_features_and_the_size_of_classes():
    samples = scattered()
    head = fit_head(FedNCM, [samples])
    assert_same_head(fit_head(FedNCM, [Samples(7 * samples.x, samples.y)]), head)
    assert_same_head(fit_head(FedNCM, [samples, samples.take(samples.y == 1)]), head)
