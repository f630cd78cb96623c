"""What the figures show, read back from their lines and images."""

import warnings
from contextlib import suppress
from itertools import combinations, product

import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FT2Font
from matplotlib.transforms import Affine2D

from fedbench.reporting import figures
from fedbench.reporting.analysis import analyse
from fedbench.reporting.figures import clients, curves, drawings, scatter
from fedbench.reporting.figures.style import house_style, save
from fedbench.reporting.grouping import gather
from tests.support.helpers import ROOT
from tests.support.report_folders import CORRECT, UNSEEN, write_run, write_seeds


@pytest.fixture(autouse=True)
def style():
    with house_style():
        yield


def analyses(root):
    return analyse(gather(root).tables, (), None, 0.6)


def points(axes, label):
    (line,) = (line for line in axes.lines if line.get_label() == label)
    return sorted(np.round(line.get_xydata(), 6).tolist())


def test_the_front_holds_the_rows_that_none_betters(tmp_path):
    for name, (local, unseen) in {"A": (0.9, 0.1), "B": (0.6, 0.6), "C": (0.5, 0.5)}.items():
        for seed, luck in enumerate((-0.02, 0.02)):
            write_run(tmp_path, name, seed, local + luck, metrics={UNSEEN: unseen})
    (axes,) = scatter.trade_off(*analyses(tmp_path)).figure.axes
    assert points(axes, "Method, on the Pareto front") == [[60, 60], [90, 10]]
    assert points(axes, "Method") == [[50, 50]]
    assert {text.get_text() for text in axes.texts if text.get_weight() == "bold"} == {"A", "B"}
    bar = axes.collections[0].get_segments()[0]
    assert bar[:, 0] == pytest.approx([90 - 8**0.5, 90 + 8**0.5])


def test_pooling_the_data_pushes_no_method_off_the_front(tmp_path):
    write_run(tmp_path, "Centralized", local=0.9, metrics={UNSEEN: 0.9})
    (alone,) = scatter.trade_off(*analyses(tmp_path)).figure.axes
    write_run(tmp_path, "A", local=0.6, metrics={UNSEEN: 0.5})
    drawing = scatter.trade_off(*analyses(tmp_path))
    (axes,) = drawing.figure.axes
    assert points(axes, "Method, on the Pareto front") == [[60, 50]]
    assert points(axes, "Method") == points(alone, "Method") == [[90, 90]]
    assert "the front leaves it out" in drawing.caption


def test_domain_adaptation_has_no_front(tmp_path):
    write_run(tmp_path, target=0, metrics={"target_acc": 1, "target_auc": 1, "target_kappa": 1})
    assert scatter.trade_off(*analyses(tmp_path)) is None


def test_28_crowded_labels_do_not_overlap(tmp_path):
    random = np.random.default_rng(0)
    for index in range(28):
        local, unseen = random.normal(0.6, 0.004 if index < 14 else 0.1, 2)
        write_run(tmp_path, f"FedYoYo + Head{index}", local=local, metrics={UNSEEN: unseen})
    (axes,) = scatter.trade_off(*analyses(tmp_path)).figure.axes
    boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) == 28
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.slow
def test_no_line_lends_its_label_to_a_point_that_it_passes(tmp_path):
    runs = pd.read_csv(ROOT / "benchmarks" / "results" / "leaderboard.csv")
    runs = runs[runs.method.isin(runs.groupby("method").f25.mean().nlargest(30).index)]  # A crowd.
    for _, run in runs.iterrows():
        write_run(tmp_path, run.method, run.seed, run.local_test_acc, metrics={UNSEEN: run[UNSEEN]})
    (axes,) = scatter.trade_off(*analyses(tmp_path)).figure.axes
    to_points = axes.transData + Affine2D().scale(72 / axes.figure.dpi)
    dots = to_points.transform(100 * runs.groupby("method")[["local_test_acc", UNSEEN]].mean())
    lines = [to_points.transform(line) for line in axes.collections[-1].get_segments()]
    assert len(lines) > 10
    for start, end in lines:
        others = dots[np.linalg.norm(dots - start, axis=1) > 10]
        outer_half = np.linspace((start + end) / 2, end, 50)
        assert np.linalg.norm(others[:, None] - outer_half, axis=2).min() > 2.25  # a dot's radius


def test_a_head_pays_for_its_backbone(tmp_path):
    backbone = write_run(tmp_path, local=0.5)
    write_run(tmp_path, "CCVR", local=0.7, on=backbone, metrics={"total_comm_bytes": 1000})
    write_run(tmp_path, "Local", local=0.9, metrics={"total_comm_bytes": 0})
    drawing = scatter.traffic(*analyses(tmp_path))
    axes = drawing.figure.axes[0]
    assert points(axes, "Head on a backbone, on the Pareto front") == [[2_001_000, 70]]
    assert points(axes, "Method, on the Pareto front") == [[2_000_000, 50]]
    assert "no traffic or it is unknown: 1." in drawing.caption


def test_a_curve_is_the_mean_after_so_many_rounds(tmp_path):
    write_run(tmp_path, seed=1, curve=[0.1, 0.5, 0.8])
    write_run(tmp_path, seed=2, curve=[0.3, 0.7, 0.8])
    axes = curves.learning(*analyses(tmp_path)).figure.axes[0]
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[5, 20], [10, 60], [11, 80]])
    band = axes.collections[0].get_paths()[0].vertices
    assert sorted({*band[band[:, 0] == 5, 1]}) == pytest.approx([20 - 200**0.5, 20 + 200**0.5])
    assert [text.get_text() for text in axes.texts] == ["10"]


def test_panels_without_numbers_share_the_limits_of_those_with(tmp_path):
    for index in range(9):
        write_run(tmp_path, f"M{index}", local=index / 10)
    with h5py.File(tmp_path / "toy" / "seed1" / "M0_g" / "data" / "detail.h5", "r+") as file:
        file["eval/loop_round_idx"][:] = [50, 100, 100]
    panels = curves.learning(*analyses(tmp_path)).figure.axes
    ((left, right, *limits),) = {(*axes.get_xlim(), *axes.get_ylim()) for axes in panels}
    assert (left, limits) == (0, [0, 100])
    assert right >= 101
    assert [len(axes.get_xticks()) > 0 for axes in panels] == [False] * 8 + [True]


def test_a_figure_says_how_many_seeds_and_who_trained_longer(tmp_path):
    write_seeds(tmp_path, "A", [0.1, 0.2], local_epochs=5)
    for name in "BC":
        write_seeds(tmp_path, name, [0.1, 0.2, 0.3])
    said = scatter.trade_off(*analyses(tmp_path)).caption
    assert "means over 2 to 3 seeds" in said
    assert "Unequal local epochs: 5 for A; 1 for the rest." in said
    for seed in (1, 2):
        (tmp_path / "toy" / f"seed{seed}" / "B_g" / "data" / "detail.h5").unlink()
    assert "means over 1 to 3 seeds" in curves.learning(*analyses(tmp_path)).caption


def test_a_crossing_is_a_line_in_its_curves_style_and_no_point(tmp_path):
    write_run(tmp_path, "A", curve=[0.7, 0.7, 0.7])
    write_run(tmp_path, "B", curve=[0.1, 0.8, 0.8])
    axes = curves.learning(*analyses(tmp_path)).figure.axes[0]
    a, b, target, *crossings = axes.lines
    assert [(*line.get_xdata(), line.get_ydata()[1]) for line in crossings] == [
        (10, 10, 80),
        (5, 5, 70),
    ]
    assert [line.get_color() for line in crossings] == [b.get_color(), a.get_color()]
    assert [line.is_dashed() for line in crossings] == [True, False]
    assert {line.get_marker() for line in axes.lines} == {"None"}
    assert (target.get_ydata()[0], axes.get_ylim()[0] > 0) == (60, True)


def test_the_map_marks_unseen_and_rare_cells(tmp_path):
    write_run(tmp_path)
    axes = clients.class_maps(*analyses(tmp_path)).figure.axes[0]
    np.testing.assert_allclose(axes.images[0].get_array(), 10 * CORRECT)
    unseen, rare = ({(k, c) for c, k in line.get_xydata()} for line in axes.lines)
    assert unseen == {(0, 1), (0, 3), (1, 0), (1, 2), (1, 3), (2, 3)}
    assert rare == {(0, 0), (0, 2), (1, 1), (2, 0), (2, 2)}
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Class", "Client")


def test_the_spread_is_over_clients(tmp_path):
    write_run(tmp_path)
    _, unseen, rare = clients.spread(*analyses(tmp_path)).figure.axes
    # Unseen: 1 of 20, 9 of 30, 3 of 10. Rare: 16 of 20, 9 of 10, 12 of 20.
    for axes, (lowest, median, highest) in ((unseen, (5, 30, 30)), (rare, (60, 80, 90))):
        assert axes.collections[1].get_segments()[0][:, 0] == pytest.approx([lowest, highest])
        assert axes.lines[0].get_xdata() == pytest.approx([median])


def test_the_straggler_grid_has_rates_down_and_data_across(tmp_path):
    for column, data in enumerate(("iid", "niid")):
        for rate in (0, 0.9):
            for place, (name, mu) in enumerate([("FedAvg", 0), ("FedProx", 0), ("FedProx", 1)]):
                curve = [(100 * column + 10 * rate + place) / 1000] * 3
                where = {"setting": data, "data_digest": data, "goal": f"{rate}-{mu}"}
                write_run(tmp_path, name, curve=curve, mu=mu, client_drop_rate=rate, **where)
    accuracy, loss = curves.stragglers(analyses(tmp_path))
    assert {
        axes.get_title(): [round(line.get_ydata()[0], 6) for line in axes.lines]
        for axes in accuracy.figure.axes
    } == {
        "iid: 0% stragglers": [0, 0.1, 0.2, 60],
        "niid: 0% stragglers": [10, 10.1, 10.2, 60],
        "iid: 90% stragglers": [0.9, 1, 1.1, 60],
        "niid: 90% stragglers": [10.9, 11, 11.1, 60],
    }
    names = [text.get_text() for text in accuracy.figure.legends[0].texts]
    assert names == ["FedAvg", "FedProx mu=0", "FedProx mu=1"]
    lines = accuracy.figure.axes[0].lines[:3]
    assert [line.is_dashed() for line in lines] == [True, True, False]
    assert loss.figure.axes[0].lines[0].get_ydata().tolist() == [2, 1.5, 1]


def test_each_mu_gets_accuracy_and_loss(tmp_path):
    for mu in (1, 0.01, 0.1):
        write_run(tmp_path, "FedProx", curve=[mu] * 3, mu=mu, goal=str(mu))
    (drawing,) = curves.option_sweeps(*analyses(tmp_path))
    assert [(a.get_title(), a.lines[0].get_ydata()[0]) for a in drawing.figure.axes[::2]] == [
        ("FedProx mu=0.01", 1),
        ("FedProx mu=0.1", 10),
        ("FedProx mu=1", 100),
    ]
    assert {axes.get_ylabel() for axes in drawing.figure.axes[1::2]} == {"Training loss"}
    assert drawing.name == "mu"


def test_any_option_of_a_methods_own_is_swept_but_no_common_one(tmp_path):
    for value in (0.1, 0.2):
        write_run(tmp_path, "FedLC", tau=value, goal=str(value))
        write_run(tmp_path, "FedAvg", local_learning_rate=value, goal=str(value))
    found = curves.option_sweeps(*analyses(tmp_path))
    assert [(each.name, each.title) for each in found] == [("tau", "FedLC for each tau")]


def test_figures_of_one_kind_get_files_of_their_own(tmp_path, monkeypatch):
    for name, mu in product(("FedProx", "MOON"), (0.1, 1)):
        write_run(tmp_path, name, mu=mu, goal=str(mu))
    monkeypatch.setattr(figures, "drawings", curves.option_sweeps)
    monkeypatch.setattr(figures, "save", lambda drawing: drawing.name)
    assert figures.of_table(*analyses(tmp_path)) == ["mu", "mu_2"]


def test_a_legend_keeps_a_name_that_starts_with_an_underscore(tmp_path):
    write_run(tmp_path, "_Mine")
    (legend,) = curves.learning(*analyses(tmp_path)).figure.legends
    assert [text.get_text() for text in legend.texts] == ["_Mine"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_every_figure_takes_any_name_and_carries_the_caveat(tmp_path):
    for index in range(9):
        name = rf"_$\nonsense{{${index}中" + ("long" * 20 if index % 2 else "")
        write_run(tmp_path, name, local=index / 10, caveat="a reconstruction")
    with house_style():
        found = list(drawings(*analyses(tmp_path)))
        assert [d.name for d in found] == ["pareto", "curves", "traffic", "classes", "clients"]
        for drawing in found:
            assert "† a reconstruction." in drawing.caption
            assert not drawing.figure.texts
            assert save(drawing).png.startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["联邦学习", "संघीय"])
def test_a_script_that_the_system_has_a_font_for_is_drawn(tmp_path, name):
    def has_it(path):
        with suppress(OSError, RuntimeError):
            return all(FT2Font(path).get_char_index(ord(letter)) for letter in name)

    if not any(map(has_it, findSystemFonts())):
        pytest.skip("this system has no font for the script")
    write_run(tmp_path, name)
    with house_style(name):
        warnings.simplefilter("error")  # Matplotlib warns of each letter that it cannot draw.
        assert b"LastResort" not in save(curves.learning(*analyses(tmp_path))).pdf
