import numpy as np
import pytest

from fedbench import InputError
from fedbench.data.partition import dirichlet, hold_out, train_test
from fedbench.data.sources.fedrs import draw_test_mask


@pytest.mark.parametrize("seed", range(20))
def test_dirichlet_loses_and_repeats_no_sample(seed):
    random = np.random.RandomState(seed)
    labels = random.randint(random.randint(4, 12), size=random.randint(800, 3000))
    clients, alpha = random.randint(1, 9), random.choice([0.1, 0.3, 1.0, 100.0])
    parts = dirichlet(labels, clients, alpha, 40, np.random.RandomState(seed))
    assert len(parts) == clients
    assert min(map(len, parts)) >= 40
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    again = dirichlet(labels, clients, alpha, 40, np.random.RandomState(seed))
    np.testing.assert_equal(parts, again)


def test_a_client_that_holds_its_even_part_gets_no_later_class():
    labels = np.arange(20_000) % 10
    for own in dirichlet(labels, 20, 0.1, 40, np.random.RandomState(1)):
        counts = np.bincount(labels[own], minlength=10)
        held_before = np.cumsum(counts) - counts
        assert not counts[held_before >= 1000].any()


def test_alpha_sets_the_skew():
    labels = np.arange(10_000) % 10

    def top_share(alpha):
        parts = dirichlet(labels, 10, alpha, 40, np.random.RandomState(0))
        return np.mean([np.bincount(labels[own]).max() / len(own) for own in parts])

    assert top_share(100) < 0.14 < 0.25 < top_share(0.3) < top_share(0.05)


@pytest.mark.parametrize("samples", [70_000, 30_000])
def test_a_hopeless_request_ends_and_names_what_to_change(samples):
    with pytest.raises(InputError, match="lower --num_clients"):
        dirichlet(np.arange(samples) % 10, 1000, 0.1, 40, np.random.RandomState(0))


def test_the_held_out_set_takes_a_tenth_of_each_class():
    labels = np.repeat([0, 1, 2], [100, 200, 50])
    rest, held = hold_out(labels, 0.1, np.random.RandomState(0))
    assert np.bincount(labels[held]).tolist() == [10, 20, 5]
    assert sorted([*rest, *held]) == list(range(350))


def test_the_local_split_rounds_the_training_share_down():
    train, test = train_test(np.arange(100, 141), 0.75, np.random.RandomState(0))
    assert (len(train), sorted([*train, *test])) == (30, list(range(100, 141)))


def test_fedrs_holds_out_a_quarter_with_halves_to_even():
    sizes = [1, 2, 3, 6, 10, 14, 40]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    mask = draw_test_mask(labels, np.random.RandomState(0))
    assert np.bincount(labels[mask]).tolist() == [0, 1, 1, 2, 2, 4, 10]
