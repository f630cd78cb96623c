"""The shipped studies against the commands that they stand for, and the reading of a study."""

import re
from collections import Counter
from contextlib import ExitStack, chdir
from itertools import product

import numpy as np
import pandas as pd
import pytest

from benchmarks import leaderboard
from fedbench import InputError
from fedbench.cli.dialects import adapt, niid
from fedbench.cli.dialects.niid_data import deal
from fedbench.cli.main import main
from fedbench.cli.sweep import SweepOptions
from fedbench.data.prepare import write_plan
from fedbench.data.prepared import PreparedFederation
from fedbench.data.settings import find_setting
from fedbench.experiment.flags import parse_flags
from fedbench.experiment.job import Job
from fedbench.experiment.registry import builtin_methods
from fedbench.runtime.console import Console
from fedbench.study.file import Study, shipped
from fedbench.study.flags import read_command
from fedbench.study.plan import plan, shard
from tests.support.helpers import ROOT
from tests.support.manual import blocks
from tests.support.preparing import draw_folders, write_cifar

MANUAL = ROOT / "docs" / "studies.md"
PLACES = {"dataset", "goal", "output_root", "data_root"}
LINES = (ROOT / "tests" / "golden" / "benchmark-commands.txt").read_text().splitlines()[1:]
#: A study leaves these to the data and the machine, or takes them from a preset.
NOT_PRESET = {"num_classes", "num_clients", "img_size", "device", "device_id", "preset"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(*argv, warn=pytest.fail):
    return plan(read_command("sweep", "", [*map(str, argv)], SweepOptions)[0], warn)


def job_of(line):
    pairs = parse_flags(line.split())
    return Job.of(pairs, setting=find_setting(dict(pairs)["dataset"]))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("published")):
        return planned("published", "--output_root", "results", "--seeds", 2)


def written(tmp_path, text, *flags, **more):
    (path := tmp_path / "s.toml").write_text(text, encoding="utf-8")
    return {run.name: run for run in planned(path, *flags, **more)}


def differences(run, job):
    ours, theirs = run.job.values(), job.values()
    return {key for key in ours | theirs if ours[key] != theirs[key]}


def digest_of(run):
    run.data.provide(run.job.run.output_root, Console(quiet=True))
    return run.data.opened[1].manifest.digest


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("cifar"), 6000)


@pytest.mark.slow
def test_a_dry_run_of_each_has_the_manuals_number_of_runs_and_writes_nothing(tmp_path, capsys):
    counts = dict(re.findall(r"^\| \[`([\w-]+)`\]\S+ \| (\d+) \|", MANUAL.read_text("utf-8"), re.M))
    assert counts.keys() == shipped().keys()
    for fetched in ("banking77", "EuroSAT"):
        (tmp_path / "dataset" / fetched).mkdir(parents=True)
    before = [*tmp_path.rglob("*")]
    for name, count in counts.items():
        assert main(["sweep", name, "--dry_run", "--seeds", "1"]) == 0
        (out, err), seeds = capsys.readouterr(), Study.read(name).lists.seeds
        assert (out.splitlines()[-1], err) == (f"{int(count) / len(seeds):g} new", "")
    assert [*tmp_path.rglob("*")] == before


@pytest.mark.slow
def test_published_is_the_140_commands_three_times(published, monkeypatch):
    monkeypatch.chdir(published[0].job.run.output_root.parent)
    assert Study.read("published").lists.seeds == (1, 2, 3)
    runs = {run.name: run for run in published}
    for line in LINES:
        job = job_of(f"{line} --seed 2".replace("seed1", "seed2"))
        source = [job.run.backbone_ckpt.name.partition("_")[0]] if job.run.backbone_ckpt else []
        name = "_".join([*source, job.run.algorithm, job.run.goal])
        run = runs.pop(f"{job.setting.name}/seed2/{name}")
        assert differences(run, job) <= NOT_PRESET | {"dataset"}, line
    assert not runs


@pytest.mark.slow
def test_equal_epochs_differs_from_published_in_the_epochs_alone(published):
    for ours, theirs in zip(planned("equal-epochs", "--seeds", 2), published, strict=True):
        allowed = PLACES | {"preset", "local_epochs", "backbone_ckpt"}
        assert differences(ours, theirs.job) <= allowed
        assert ours.backbone or ours.job.client.local_epochs == 5


#: NIID-Bench's leaderboard: partition and other flags, model, parties, rounds, FedProx's μ.
LEADERBOARD = {
    "label2": ({"partition": "noniid-#label2"}, "simple-cnn", 10, 50, 0.01),
    "label2-100c": ({"partition": "noniid-#label2"}, "simple-cnn", 100, 500, 0.001),
    "dir0.5": ({"partition": "noniid-labeldir"}, "simple-cnn", 10, 50, 0.001),
    "dir0.1-vgg": ({"partition": "noniid-labeldir", "beta": 0.1}, "vgg", 10, 100, 0.01),
    "dir0.5-100c": ({"partition": "noniid-labeldir"}, "simple-cnn", 100, 500, 0.001),
    "noise0.1": ({"noise": 0.1}, "simple-cnn", 10, 50, 0.01),
    "noise0.1-resnet": ({"noise": 0.1}, "resnet", 10, 100, 0.01),
    "quantity0.5": ({"partition": "iid-diff-quantity"}, "simple-cnn", 10, 50, 0.01),
    "homo-100c": ({}, "simple-cnn", 100, 500, 0.01),
}


def niid_options(run):
    flags, model, parties, rounds, mu = LEADERBOARD[run.data.name]
    given = {"dataset": "cifar10", "datadir": run.job.run.data_root, "epochs": 10, "rho": 0.9}
    given |= {"model": model, "n_parties": parties, "sample": 10 / parties, "comm_round": rounds}
    given |= {"alg": run.algorithm, "mu": mu, "init_seed": run.job.strategy.seed}
    return niid.NiidOptions.parse(given | flags)


def test_niid_bench_has_the_options_of_fedbench_niid():
    runs = planned("niid-bench")
    assert Counter(run.data.name for run in runs) == dict.fromkeys(LEADERBOARD, 4 * 3)
    for run in runs:
        assert differences(run, Job.of([*niid.translate(niid_options(run)).items()])) <= PLACES


@pytest.mark.slow
def test_niid_bench_has_the_data_of_fedbench_niid(cifar, tmp_path):
    for run in planned("niid-bench", "--data_root", cifar, "--methods", "FedAvg", "--seeds", 2):
        if run.data.name == "dir0.5":  # It has the published partition, which the next test checks.
            continue
        with ExitStack() as stack:
            pool, made = deal(niid_options(run), stack, print)
            theirs = write_plan(pool, made, tmp_path / run.data.name, "cifar10", print)
        assert digest_of(run) == theirs.manifest.digest, run.data.name


def published_counts():
    """Return the counts [client, class] of NIID-Bench's balanced Dirichlet 0.5 with seed 2020."""
    random, counts = np.random.RandomState(2020), np.zeros((10, 10), int)
    for label in range(10):
        random.shuffle(np.arange(5000))
        shares = random.dirichlet([0.5] * 10) * (counts.sum(1) < 5000)
        ends = (np.cumsum(shares / shares.sum()) * 5000).astype(int)[:-1]
        counts[:, label] = np.diff(ends, prepend=0, append=5000)
    return counts


@pytest.mark.slow
def test_niid_benchs_seeds_share_the_published_partition(tmp_path):
    root = write_cifar(tmp_path / "cifar", 60_000)
    runs = planned("niid-bench", "--data_root", root, "--settings", "dir0.5")
    assert len({run.data.dataset for run in runs}) == 1
    digest_of(runs[0])
    federation = runs[0].data.opened[1]
    counts = [np.bincount(federation.shard(k, "train").y, minlength=10) for k in range(10)]
    np.testing.assert_array_equal(counts, published_counts())


def test_the_leaderboard_has_every_method_that_needs_no_target():
    runs = planned("leaderboard", "--seeds", 1)
    wanted = {name for name, method in builtin_methods().items() if not method.needs_target}
    assert {run.algorithm for run in runs} == wanted
    with_prior = {run.algorithm for run in runs if run.job.method_variant}
    assert with_prior == {"SASP", "GHLDA"}


def test_the_leaderboard_trains_each_method_at_the_rate_of_its_best_trial():
    scores = pd.read_csv(ROOT / "benchmarks" / "results" / "leaderboard-rates.csv", index_col=0)
    trained = [run for run in planned("leaderboard", "--seeds", 1) if not run.backbone]
    rates = {run.algorithm: run.job.values()["local_learning_rate"] for run in trained}
    (fedlog,) = (run for run in trained if run.algorithm == "FedLog")
    rates["FedLog"] = 10 * fedlog.job.values()["flog_lr"]
    assert rates == pytest.approx(scores.idxmax(axis="columns").astype(float).to_dict())


def test_four_trials_find_the_best_of_six_rates(monkeypatch):
    def trials(root, peaks, rate, flags):  # Each method is named by the rate that suits it.
        return pd.Series({peak: -abs(np.log(rate / peak)) for peak in peaks}, dtype=float)

    monkeypatch.setattr(leaderboard, "trials", trials)
    peaks = [0.00125, 0.005, 0.02, 0.08, 0.32, 1.28]
    scores = leaderboard.search(None, peaks, [])
    assert scores.idxmax(axis="columns").tolist() == peaks
    assert scores.count(axis="columns").tolist() == [4, 4, 3, 3, 4, 4]


def test_the_straggler_studies_are_their_commands():
    common = "-m cnn -gr 200 -jr 0.3 -lbs 20 -ls 10 -lr 0.05 -ld True -ldg 0.99"
    methods = ["FedAvg", "FedProx -mu 0", "FedProx -mu 0.001"]
    grid = product(["Cifar10_iid", "Cifar10_niid"], [0, 0.5, 0.9], methods)
    by_mu = [("Cifar10_niid", 0.3, f"FedProx -mu {mu}") for mu in (0.001, 0.01, 0.1, 1)]
    runs = [*planned("stragglers"), *planned("stragglers-mu")]
    for data, rate, method in [*grid, *by_mu]:
        job = job_of(f"{common} -data {data} -cdr {rate} -algo {method}")
        alike = (run for run in runs if run.job.method is job.method)
        runs.remove(next(run for run in alike if differences(run, job) <= PLACES - {"dataset"}))
    assert not runs


DOMAINS = {
    "PACS": ("PACS/kfold", ["art_painting", "cartoon", "photo", "sketch"]),
    "VLCS": ("VLCS", ["Caltech101", "LabelMe", "SUN09", "VOC2007"]),
    "office_caltech10": ("Office_Caltech10", ["amazon", "caltech10", "dslr", "webcam"]),
}


def assert_adapts_alike(runs, output_root, **flags):
    options = adapt.AdaptOptions.parse({"data_root": runs[0].job.run.data_root, **flags})
    [(path, _, study)] = adapt._federations(options, output_root, quiet=True)
    assert digest_of(runs[0]) == PreparedFederation.open(path).manifest.digest
    for run in runs:
        own = options.model_copy(update={"k": run.options.get("k", options.k)})
        job = Job.of([*adapt.translate(own, run.algorithm, study).items()])
        assert differences(run, job) <= PLACES, run.name


@pytest.mark.slow
def test_feddafs_shift_is_that_of_fedbench_adapt(cifar, tmp_path):
    runs = planned("feddaf-shift", "--data_root", cifar)
    cells = {
        f"shift_noise{noise}_target_share{share}": {"noise": noise, "target_share": share}
        for noise, share in product([0.3, 0.6, 0.9], [0.05, 0.25, 0.5])
    }
    assert {(run.data.name, run.algorithm) for run in runs} == {*product(cells, adapt.METHODS)}
    for name in ("shift_noise0.3_target_share0.5", "shift_noise0.6_target_share0.05"):
        assert_adapts_alike([run for run in runs if run.data.name == name], tmp_path, **cells[name])
    runs = planned("feddaf-k", "--data_root", cifar)
    assert [run.job.client.k for run in runs] == [-10, -5, -1, 0, 1, 5, 10]
    assert_adapts_alike(runs, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", DOMAINS)
def test_feddafs_domains_are_those_of_fedbench_adapt(name, tmp_path):
    place, domains = DOMAINS[name]
    draw_folders(tmp_path / "data" / place, [f"{d}/{c}" for d in domains for c in "ab"], each=25)
    runs = planned("feddaf-domains", "--data_root", "data", "--settings", name)
    assert [run.algorithm for run in runs] == [*adapt.METHODS]
    assert_adapts_alike(runs, tmp_path, dataset=name)


def test_the_manuals_example(tmp_path):
    runs = written(tmp_path, blocks(MANUAL, "toml")[0])
    assert len(runs) == 3 * (4 + 2 * 5)
    on_digits = [name.rpartition("/")[2] for name in runs if name.startswith("digits/seed2/")]
    assert on_digits == ["FedAvg_s", "FedProx_s_mu1", "FedAvg_CCVR_s", "FedGRC_s_with-prior"]
    assert runs["digits/seed2/FedGRC_s_with-prior"].job.client.sasp_prior is True
    assert {run.job.strategy.rounds for run in runs.values() if not run.backbone} == {10}


def test_later_tables_win_whatever_the_spelling(tmp_path):
    text = """
        settings = ["Cifar10/dir_a03_20c_gtest10", "digits"]
        methods = ["fedavg", "FedROD"]
        options = { LR = 1, global-rounds = 3, c10d03.local_learning_rate = 2, FEDAVG.lr = 3 }
    """
    runs = written(tmp_path, text.replace("FEDAVG.lr = 3", "FEDAVG = { lr = 3, digits.lr = 4 }"))
    assert {name: run.job.client.local_learning_rate for name, run in runs.items()} == {
        **{"digits/seed1/FedROD_s": 1, "c10d03/seed1/FedROD_s": 2},
        **{"c10d03/seed1/FedAvg_s": 3, "digits/seed1/FedAvg_s": 4},
    }
    assert {run.job.strategy.rounds for run in runs.values()} == {4}
    runs = written(tmp_path, text, "-lr", 5, "-gr", 1, "--rounds", 9, "-gr", 6).values()
    assert {(r.job.client.local_learning_rate, r.job.strategy.rounds) for r in runs} == {(5, 7)}


def test_a_variant_starts_from_its_methods_options(tmp_path):
    text = """
        methods = ["mild"]
        [options]
        FedProx = { mu = 1, lr = 2, digits = { mu = 3, momentum = 0.5 } }
        mild = { algorithm = "fedprox", mu = 0.1 }
    """
    [client] = (run.job.client for run in written(tmp_path, text).values())
    assert (client.local_learning_rate, client.momentum) == (2, 0.5)
    assert written(tmp_path, text)["digits/seed1/FedProx_s_mild"].job.strategy.mu == 0.1


def test_a_preset_cannot_put_a_run_on_another_device_than_the_studys(tmp_path):
    (tmp_path / "p.toml").write_text('[methods.FedProx]\ndevice = "cpu"')
    with pytest.raises(InputError, match="its preset sets device"):
        written(tmp_path, ONE, "--preset", "p.toml")
    assert written(tmp_path, ONE, "--preset", "p.toml", "--device", "cpu")


def test_a_grid_names_its_runs_by_value_and_only_for_methods_that_read_it(tmp_path):
    text = 'methods = ["FedProx", "FedLog"]\n[options]\nmu = [0, 1e-5]\nlr = [1.0]\n'
    text += "mlp_widths = [8, 4]\nFedLog.mlp_widths = [[8], [8, 4]]\n"
    runs = written(tmp_path, text)
    assert [name.rpartition("/")[2] for name in runs] == [
        *("FedProx_s_local_learning_rate1_mu0", "FedProx_s_local_learning_rate1_mu1e-05"),
        *("FedLog_s_mlp_widths-8", "FedLog_s_mlp_widths-8-4"),
    ]
    assert [run.job.run.mlp_widths for run in runs.values()] == [(8, 4), (8, 4), (8,), (8, 4)]
    assert runs.keys() < written(tmp_path, text.replace("[0, 1e-5]", "[2, 1e-5, 0.0]")).keys()
    assert [*written(tmp_path, text, "--mu", "0.0", "--methods", "FedProx")] == [*runs][:1]
    heard = []
    written(tmp_path, text, "--methods", "FedAvg", warn=heard.append)
    planned("demo", "--methods", "FedAvg", warn=heard.append)
    assert heard == ["none of these methods reads mu"]


def test_a_head_goes_on_each_run_of_its_backbone_and_takes_its_model(tmp_path):
    text = """
        methods = ["Fed3R"]
        [options]
        lr = [0.1, 0.2]
        holdout = [0, 0.5]
        model = "linear"
        Fed3R = { backbone = "wide", f3r_lambda = [1, 2] }
        wide = { algorithm = "FedProx", model = "mlp", lr = 0.3 }
    """
    runs = [*written(tmp_path, text).values()]
    heads = [run for run in runs if run.backbone]
    assert (len(runs), len(heads)) == (6, 4)
    name = "FedProx_Fed3R_s_wide_holdout0.5_local_learning_rate0.3_f3r_lambda2"
    assert heads[-1].folder.path.name == name
    for head in heads:
        assert runs.index(head.backbone) < runs.index(head)
        assert (head.job.run.model, head.job.run.holdout) == ("mlp", head.backbone.job.run.holdout)


def test_shards_share_out_the_runs_and_keep_heads_with_their_backbones():
    runs = planned("published", "--settings", "c10d03")
    for count in (1, 7, 300):
        shares = [shard(runs, index, count) for index in range(1, count + 1)]
        assert Counter(run for share in shares for run in share) == Counter(runs)
        assert all(run.backbone in share for share in shares for run in share if run.backbone)
        trained = [sum(not run.backbone for run in share) for share in shares]
        assert max(trained) - min(trained) <= 1


ONE = 'methods = ["FedProx"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a line such as methods"),
        ('method = ["FedAvg"]', "Did you mean methods?"),
        ('methods = ["FedAgv"]', "Did you mean FedAvg?"),
        ("methods = []", "at least 1"),
        (ONE + "format_version = 2", "format version 2"),
        (ONE + "seeds = 3", "seeds must be a list"),
        (ONE + "seeds = [1, 1]", "an entry twice"),
        (ONE + "rounds = 3", "put it under [options]"),
        (ONE + 'settings = ["c10d3"]', "Did you mean c10d03?"),
        (ONE + "[options]\nseeds = [1, 2]", "above the study's first table"),
        (ONE + "[options]\nseed = 2", "list it in `seeds`"),
        (ONE + "[options]\nroundz = 2", "Did you mean rounds?"),
        (ONE + "[options]\nlr = 1\nlocal_learning_rate = 2", "local_learning_rate twice"),
        (ONE + "[options]\nmu = [0.1, -1]", "FedProx on digits: --mu -1"),
        (ONE + "[options]\nmu = []", "an empty list"),
        (ONE + "[options]\ntimes = 3", "run once for each --seed"),
        (ONE + '[options]\ndevice = ["cpu", "cuda"]', "cannot be a list"),
        (ONE + "[options.FedPorx]\nmu = 1", "Did you mean FedProx?"),
        (ONE + "[options.digit]\nmu = 1", "Did you mean digits?"),
        (ONE + "[options.FedProx.digit]\nmu = 1", "Did you mean digits?"),
        (ONE + "[options.digits.FedProx]\nmu = 1", "[options.METHOD.SETTING]"),
        (ONE + "[options.FedProx]\nworkers = 1", "the same for the whole study"),
        (ONE + '[options."a/b"]\nalgorithm = "FedAvg"', "letters, digits"),
        (ONE + '[options.MOON]\nalgorithm = "FedAvg"', "that no method has"),
        (ONE + '[prepare.digits]\nsource = "digits"', "that no setting has"),
        (ONE + '[prepare.a]\nsource = "digits"\nclients = 2', "Did you mean num_clients?"),
        (ONE + '[prepare.a]\nsource = "digits"\npartition = "iidd"', "iid"),
        (ONE + 'settings = ["a"]\n[prepare.a]\nsource = "cifar1"', "Did you mean cifar10?"),
        (ONE + 'settings = ["a"]\n[prepare.a]\nseed = 1', "needs a `source`"),
        ('methods = ["CCVR"]', "needs exactly one of"),
        ('methods = ["CCVR"]\noptions.backbone = "Local"', "Local trains no backbone"),
        ('methods = ["CCVR"]\noptions.backbone = "CCVR"', "CCVR trains no backbone"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(text, message, tmp_path, capsys):
    (tmp_path / "s.toml").write_text(text)
    assert main(["sweep", "s.toml"]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "first name a study"),
        ("publshed", "Did you mean published?"),
        ("demo --shard 0/2", "from 1 to N"),
        ("demo --round 2", "Did you mean --rounds?"),
        ("demo --rounds 0", "--rounds '0'"),
        ("niid-bench --settings dir05", "Did you mean dir0.5?"),
    ],
)
def test_a_bad_command_line_is_refused(line, message, capsys):
    assert main(["sweep", *line.split()]) == 2
    assert message in capsys.readouterr().err
