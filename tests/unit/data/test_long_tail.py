"""`fedbench prepare --long_tail`."""

from collections import Counter

import numpy as np
import pytest

import fedbench
from fedbench.cli.main import main
from fedbench.data.partitioning.long_tail import tail_sizes
from tests.support.preparing import IID, bag_of, draw_folders, save_table


def exact_sizes(n, ratio, classes):
    """Find the largest k with k ≤ n · ratio^(−c/(C − 1)) in whole numbers, without rounding."""
    power = classes - 1
    return [
        max(k for k in range(1, n + 1) if k == 1 or k**power * ratio**c <= n**power)
        for c in range(classes)
    ]


def dealt(federation):
    """The samples that the clients hold, in their training or their test sets."""
    return Counter(bag_of(federation.pooled("train")) + bag_of(federation.pooled("test")))


@pytest.fixture
def table(tmp_path):
    """Classes of 100, 80 and 120 rows, from four sites."""
    labels = np.repeat([*"abc"], [100, 80, 120])
    x = np.random.default_rng(0).normal(size=300)
    return save_table(tmp_path / "t.csv", x=x, site=[*"pqrs"] * 75, label=labels)


def test_the_sizes_are_those_of_long_tailed_cifar():
    cifar10 = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    assert tail_sizes(5000, 100, 10).tolist() == cifar10
    assert tail_sizes(500, 100, 100).sum() == 10847


@pytest.mark.parametrize("ratio", [1, 8, 10, 27, 32, 49, 100, 125, 243, 1000])
def test_whole_sizes_are_not_lost_to_rounding(ratio):
    for n in (3, ratio, 2 * ratio, 150):
        for classes in (2, 3, 4, 6, 11):
            assert tail_sizes(n, ratio, classes).tolist() == exact_sizes(n, ratio, classes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("partition", ["natural", "dirichlet:1:reserve"])
def test_the_global_test_set_stays_and_the_rest_is_cut(prepare, table, partition, seed):
    flags = "--client_column", "site", "--partition", partition, "--num_clients", 4, "--seed", seed
    whole, cut = prepare(table, *flags), prepare(table, *flags, "--long_tail", 9)
    assert (whole.manifest.long_tail, cut.manifest.long_tail) == (None, 9)
    assert "Long tail of ratio 9" in prepare.output.out
    assert whole.manifest.origin != cut.manifest.origin
    assert np.sum(cut.manifest.train_counts + cut.manifest.test_counts, 0).tolist() == [72, 24, 8]
    before, after = whole.global_test(), cut.global_test()
    assert after.y.tolist() == before.y.tolist()
    # A table is standardised by its training rows, so the same rows differ by an affine map.
    assert np.corrcoef(after.x[:, 0], before.x[:, 0])[0, 1] == pytest.approx(1)


def test_a_report_says_that_a_ratio_was_not_reached(prepare, tmp_path):
    for ratio in (157, 158):
        data = prepare("digits", *IID, "--long_tail", ratio).path
        options = {"model": "mlp", "rounds": 1, "runtime": "inline", "goal": f"tail{ratio}"}
        fedbench.run(dataset=data, output_root=tmp_path / "runs", **options)
    assert main(["report", str(tmp_path / "runs"), "--figures=false"]) == 0
    setup = (tmp_path / "runs" / "report" / "setup.txt").read_text(encoding="utf-8")
    assert setup.count("reaches a ratio of only") == 1
    assert "reaches a ratio of only 157, and not of 158" in setup


def test_a_steeper_tail_keeps_a_subset_and_warns_where_it_ends_at_one(prepare):
    mild, steep = (prepare("digits", *IID, "--long_tail", ratio) for ratio in (10, 1000))
    assert "reaches a ratio of only 157" in prepare.output.err
    assert np.sum(steep.manifest.train_counts, 0)[-1] == 1
    assert dealt(steep) < dealt(mild)
    assert bag_of(steep.global_test()) == bag_of(mild.global_test())
    assert not dealt(prepare("digits", *IID, "--long_tail", 10, "--seed", 2)) <= dealt(mild)


def test_the_test_sets_that_clients_came_with_stay(prepare, tmp_path):
    folders = [f"{k}/{split}/{c}" for k in "pq" for split in ("train", "test") for c in "ab"]
    draw_folders(root := tmp_path / "images", folders, each=6)
    whole, cut = prepare(root), prepare(root, "--long_tail", 4)
    assert np.sum(cut.manifest.train_counts, 0).tolist() == [12, 3]
    assert bag_of(cut.global_test()) == bag_of(whole.global_test())


@pytest.mark.parametrize("target", ["shift", "q"])
def test_only_the_sources_of_a_target_are_cut(prepare, table, target):
    flags = "--client_column", "site", "--target", target, "--target_share", 0.5
    flags += IID if target == "shift" else ()
    whole, cut = prepare(table, *flags), prepare(table, *flags, "--long_tail", 4)
    smallest = np.sum(whole.manifest.train_counts[:-1], 0).min()
    assert np.sum(cut.manifest.train_counts[:-1], 0).tolist() == exact_sizes(int(smallest), 4, 3)
    for split in ("train", "test"):
        before, after = (f.shard(f.manifest.target, split) for f in (whole, cut))
        assert after.y.tolist() == before.y.tolist()


def test_a_tail_that_cannot_be_cut_is_refused(prepare, table, tmp_path):
    pooled = prepare(table, "--long_tail", 2, "--global_test", "pooled", refused=True)
    assert "use --global_test holdout" in pooled
    assert "greater than or equal to 1" in prepare(table, "--long_tail", 0.01, refused=True)
    folders = ["train/a", "train/b", "test/a", "test/b", "test/c"]
    draw_folders(root := tmp_path / "images", folders, each=3)
    assert "class c has none" in prepare(root, *IID, "--long_tail", 2, refused=True)
