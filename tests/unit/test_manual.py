"""Each page's commands and Python, in the page's order, on generated data and cut to one round.

Each command must write what its page says. The commands of own-code.md and deployment.md, and
`flwr run`, start other processes, so they run in tests/integration. The tutorial has
test_tutorial.py.
"""

import os
import pickle
import re
import shlex
import shutil
import tomllib
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torchvision.models import resnet18

import fedbench
from fedbench.cli import report
from fedbench.cli.main import main
from fedbench.data.locate import open_dataset
from fedbench.experiment.registry import builtin_methods
from tests.support.helpers import FEWER, ROOT, flags, read_json
from tests.support.manual import blocks, commands
from tests.support.preparing import draw_folders, write_cifar, write_idx
from tests.support.tiny_models import tiny_bert, tiny_vit

HERE = {"runtime": "inline", "device": "cpu"}
INLINE, ONE_ROUND = "--runtime inline", "--rounds 1 --local_epochs 1"
SMALL = f"--model strided-cnn {shlex.join(flags(FEWER))}"
ADAPT = f"{INLINE} --global_epoch 1 --model strided-cnn --target_share 0.5"
TINY_VIT = "--model hf:vit --input_size 16"
#: What is appended to a command that starts in this way. The first match counts.
SHORTER = {
    "sweep published --shard": "--dry_run",
    "sweep published --settings c10d03": f"{INLINE} {ONE_ROUND} {SMALL}",
    "sweep leaderboard": f"{INLINE} {ONE_ROUND} --seeds 1 --methods FedAvg,FedNCM",
    "sweep feddaf-pacs": f"{INLINE} {ONE_ROUND} --methods FedDAF,TargetOnly --min_batch_size 2",
    "sweep benchmarks/fedyoyo": f"{INLINE} {ONE_ROUND}",
    "sweep benchmarks": f"{INLINE} {ONE_ROUND} --seeds 1 --settings features",
    "sweep banking77": f"{INLINE} {ONE_ROUND} --seeds 1 --methods FedAvg,HPFL,SASP --model hf:bert",
    "sweep eurosat": f"{INLINE} {ONE_ROUND} --seeds 1 --methods FedRep,Fed3R {TINY_VIT}",
    "run --dataset photos-federation --model": f"{INLINE} {ONE_ROUND} {TINY_VIT}",
    "run --dataset eurosat": f"{INLINE} {ONE_ROUND} {TINY_VIT}",
    "sweep demo": f"{INLINE} {ONE_ROUND} --seeds 1",
    "tune published": f"{INLINE} {ONE_ROUND} --trials 1 {SMALL}",
    "tune": f"{INLINE} {ONE_ROUND} --trials 2",
    "sweep": f"{INLINE} {ONE_ROUND}",
    "bench": "--help",  # test_bench.py runs it.
    "run --preset published": f"{INLINE} {ONE_ROUND} --model strided-cnn",
    "run --algorithm FedROD --dataset c10d03": f"{INLINE} {ONE_ROUND} --model strided-cnn",
    "run": f"{INLINE} {ONE_ROUND}",
    "niid": f"{INLINE} --comm_round 1",
    "adapt --dataset PACS": f"{ADAPT} --img_size 16",
    "adapt": ADAPT,
}


@dataclass
class Typed:
    """A command that has ended: its words, what it printed, and the files that it wrote."""

    words: list[str]
    printed: str
    written: set[Path]

    def value(self, *names, default=None):
        """Return the value of the last flag that has one of these names."""
        values = [value for flag, value in pairwise(self.words) if flag in names]
        return values[-1] if values else default

    def folders_with(self, name):
        return sorted(file.parent for file in self.written if file.name == name)


def type_in(line, capsys):
    line = line.replace("$SLURM_ARRAY_TASK_ID", "1").replace("~", ".")
    typed = line.removeprefix("fedbench ")
    more = next((more for start, more in SHORTER.items() if typed.startswith(start)), "")
    words = [*shlex.split(typed, comments=True), *shlex.split(more)]
    before = modification_times()
    capsys.readouterr()
    try:
        status = main(words)
    except SystemExit as leaving:  # --help
        status = leaving.code
    printed, errors = capsys.readouterr()
    assert status == 0, errors
    return Typed(words, printed, {file for file, _ in modification_times() - before})


def modification_times():
    files = (Path(folder, name) for folder, _, names in os.walk(".") for name in names)
    return {(file, file.stat().st_mtime_ns) for file in files}


def check_help(typed):
    assert f"usage: fedbench {typed.words[0]}" in typed.printed
    assert not typed.written


def check_methods(typed):
    assert all(name in typed.printed for name in builtin_methods())


def check_prepare(typed):
    (folder,) = typed.folders_with("labels.png")
    if out := typed.value("--out"):
        assert folder == Path(out)
    else:
        assert folder.parent == Path("dataset/prepared")
    manifest = open_dataset(str(folder.resolve()), Path("dataset"), print)[1].manifest
    if num_clients := typed.value("--num_clients"):
        assert manifest.num_clients == int(num_clients)
    if typed.value("--target"):
        assert manifest.target == manifest.num_clients - 1
    if typed.value("--client_column"):
        assert manifest.num_clients == 3
        assert "age" in typed.printed


def check_run(typed):
    (folder,) = typed.folders_with("metrics.json")
    config = read_json(folder)
    assert config["algorithm"] == typed.value("--algorithm", "-algo", default="FedAvg")
    assert read_json(folder, "metrics.json")["train_loss"] > 0
    assert f"{folder}\n" in typed.printed
    if typed.value("--replay"):
        assert (config["replay_used"], config["lanes_used"]) == (True, int(typed.value("--lanes")))


def check_niid(typed):
    (folder,) = typed.folders_with("metrics.json")
    metrics = read_json(folder, "metrics.json")
    assert min(metrics["global_test_acc"], metrics["train_acc"]) > 0
    assert metrics["local_test_acc"] is None
    assert Path(read_json(folder)["data_path"]).is_relative_to(
        Path("results/federations").resolve()
    )


def check_adapt(typed):
    folders = typed.folders_with("metrics.json")
    num_methods = 7 if typed.value("--algorithm") == "all" else 1
    num_targets = 4 if typed.value("--target") == "all" else 1
    runs_by_data = Counter(Path(read_json(folder)["data_path"]) for folder in folders)
    assert [*runs_by_data.values()] == [num_methods] * num_targets
    assert all("federations" in data.parts for data in runs_by_data)
    assert all(0 <= read_json(folder, "metrics.json")["target_acc"] <= 1 for folder in folders)


def size_of(entry):
    """The methods that an entry of --methods adds: a family's, one, or for -NAME minus one."""
    members = [method for method in builtin_methods().values() if method.family == entry]
    return len(members) or (-1 if entry.startswith("-") else 1)


def check_sweep(typed):
    if "--dry_run" in typed.words:
        name = typed.words[1]
        runs = (
            420 if name == "published" else sum(map(size_of, typed.value("--methods").split(",")))
        )
        assert re.search(
            rf"^{name}: (\d+ of )?{runs} runs in .*results/{name}$", typed.printed, re.M
        )
        assert not typed.written
        return
    (root,) = typed.folders_with("study.json")
    assert root == Path(
        typed.value("--output_root", default=f"results/{Path(typed.words[1]).stem}")
    )
    runs = read_json(root, "study.json")["runs"]
    assert typed.folders_with("metrics.json")
    assert all((root / run / "metrics.json").is_file() for run in runs)
    assert root / "report" / "index.html" in typed.written
    column = "AUC" if typed.words[1] == "feddaf-pacs" else "Global"  # A target has other metrics.
    assert column in typed.printed


def check_tune(typed):
    preset = Path(typed.value("--out", default="results/published/tuned.toml"))
    assert preset in typed.written
    text = preset.read_text()
    assert all(method in text for method in typed.value("--methods", default="FedAvg").split(","))
    assert "local_learning_rate" in str(tomllib.loads(text))


def check_report(typed):
    names = {file.relative_to("results/report").as_posix() for file in typed.written}
    assert names >= {"index.html", "tables.md", "tables.tex", "tables.csv", "comparisons.csv"}
    kinds = {Path(name).suffix for name in names if name.startswith("figures/")}
    assert kinds == {".pdf", ".png", ".txt", ".tex"}
    assert "FedROD" in typed.printed


def check_predict(typed):
    labelled = re.findall(r"^(\S+\.(?:jpg|png))\s+\d\s+\S+$", typed.printed, re.M)
    assert sorted(labelled) == sorted(["photo.jpg", *map(str, Path("more-photos").iterdir())])


def check_export(typed):
    assert typed.written == {Path(typed.value("--out"))}
    graph = onnx.load(typed.value("--out")).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["images", "logits"]


def check_new(typed):
    assert {file.suffix for file in typed.written} == {".py", ".toml"}


CHECKS = {
    "new": check_new,
    "methods": check_methods,
    "prepare": check_prepare,
    "run": check_run,
    "niid": check_niid,
    "adapt": check_adapt,
    "sweep": check_sweep,
    "tune": check_tune,
    "report": check_report,
    "predict": check_predict,
    "export": check_export,
}


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """The files that the manual supposes its reader to have."""
    root, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    write_cifar(root / "dataset", 6000)
    write_idx(root / "dataset" / "FashionMNIST" / "raw", *images(random, 2000, (28, 28), 10))
    (hundred := root / "cifar-100-python").mkdir()
    for name, count in (("train", 3000), ("test", 100)):
        x, y = images(random, count, (3072,), 100)
        (hundred / name).write_bytes(pickle.dumps({"data": x, "fine_labels": y.tolist()}, 2))
    (hundred / "meta").write_bytes(pickle.dumps({"fine_label_names": [*range(100)]}, 2))

    draw_folders(root / "photos", "abcde", each=200)
    domains = ("art_painting", "cartoon", "photo", "sketch")
    draw_folders(root / "PACS" / "kfold", [f"{d}/{c}" for d in domains for c in "ab"], each=60)
    copies = {
        "data": "dataset",
        "dataset/PACS": "PACS",
        "more-photos": "photos/a",
    }
    for copy, source in (copies | {"photo.jpg": "photos/a/0.png"}).items():
        (root / copy).symlink_to(root / source)
    columns = {"age": range(90), "hospital": [*"xyz"] * 30, "outcome": ["ill", "well"] * 45}
    pd.DataFrame(columns).to_csv(root / "patients.csv", index=False)
    questions = {"text": [f"where is card {i}?" for i in range(300)], "intent": [*"abc"] * 100}
    pd.DataFrame(questions).to_csv(root / "questions.csv", index=False)
    (root / "dataset" / "banking77").mkdir()
    for split, count in (("train", 3000), ("test", 60)):
        rows = {"text": [f"{split} {i}" for i in range(count)]}
        rows["category"] = [f"intent{i % 30}" for i in range(count)]
        pd.DataFrame(rows).to_csv(root / "dataset" / "banking77" / f"{split}.csv", index=False)
    draw_folders(root / "dataset" / "EuroSAT", "abcdefghij", each=120)
    (root / "my-study.toml").write_text(blocks(ROOT / "docs" / "studies.md", "toml")[0])
    shutil.copytree(ROOT / "benchmarks", root / "benchmarks")

    weights, revision = root / "hub" / "models--timm--resnet18.a1_in1k", "0" * 40
    (weights / "snapshots" / revision).mkdir(parents=True)
    (weights / "refs").mkdir()
    (weights / "refs" / "main").write_text(revision)
    save_file(resnet18().state_dict(), weights / "snapshots" / revision / "model.safetensors")
    return root


def images(random, count, shape, classes):
    return random.integers(256, size=(count, *shape), dtype=np.uint8), np.arange(count) % classes


@pytest.fixture(autouse=True)
def reader(belongings, tmp_path, monkeypatch):
    shutil.copytree(belongings, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("it went for a download"))


def pages():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if commands(page) and page.stem not in ("deployment", "own-code", "tutorial"):
            marks = () if page.stem == "data" else pytest.mark.slow
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", [*pages()])
def test_a_pages_commands_write_what_it_says(page, tmp_path, capsys, monkeypatch):
    if page.name in ("predictors.md", "reports.md"):  # They begin with a finished run.
        (tmp_path / "RUN").symlink_to(fedbench.run(algorithm="FedROD", rounds=1, **HERE).path)
    if page.name in ("results.md", "studies.md"):  # Figures take longer than these studies.
        whole_report = report.main
        monkeypatch.setattr(report, "main", lambda argv: whole_report([*argv, "--figures=false"]))
    if page.name in ("results.md", "models.md"):
        tiny_bert(tmp_path / "bert")
        tiny_vit(tmp_path / "vit")
    for line in commands(page):
        typed = type_in(line, capsys)
        check = check_help if "--help" in typed.words else CHECKS[typed.words[0]]
        check(typed)


@pytest.mark.slow
def test_the_pages_python_works(monkeypatch, capsys):
    run, names = fedbench.run, {"images": torch.zeros(3, 1, 8, 8)}
    monkeypatch.setattr(fedbench, "run", lambda **given: run(**given, **HERE))
    for page in ("README.md", "docs/predictors.md", "docs/reports.md"):
        exec("".join(blocks(ROOT / page, "python")), names)
    assert re.search(r"^0\.\d+ .*/FedROD_\d+$", capsys.readouterr().out, re.M)
    assert (len(names["labels"]), sorted(names["runs"]["method"])) == (3, ["FedROD", "FedRep"])
