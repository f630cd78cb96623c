"""`--track`, with the real TensorBoard and Weights & Biases, offline."""

import json
import sys

import h5py
import pytest

from fedbench import InputError
from tests.support import assert_same_run


def curve(folder, key):
    with h5py.File(folder / "data" / "summary.h5") as file:
        return file[f"rs_{key}"][()].tolist()


def test_tensorboard_gets_the_runs_curves(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = run(track="tensorboard", rounds=3, eval_gap=2).path
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for key in ("train_loss", "f25", "client_unseen_class_acc"):
        assert [event.step for event in events.Scalars(key)] == [2, 3]
        assert [event.value for event in events.Scalars(key)] == pytest.approx(curve(folder, key))
    assert_same_run(folder, run(rounds=3, eval_gap=2).path)


@pytest.mark.slow
def test_wandb_offline_gets_them_too(run, monkeypatch, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb"))
    try:
        folder = run(track="wandb", rounds=3, eval_gap=2).path
    finally:
        wandb.teardown()
    content, at, rows = next(folder.glob("wandb/offline-*/*.wandb")).read_bytes(), 7, []
    while at < len(content):  # LevelDB's log: a checksum, a length, a kind, then the record.
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        history = Record.FromString(content[at + 7 : (at := at + 7 + size)]).history
        rows += [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in history.item}]
    rows = [*filter(None, rows)]
    assert [row["round"] for row in rows] == [2, 3]
    assert [row["f25"] for row in rows] == pytest.approx(curve(folder, "f25"))


@pytest.mark.parametrize("failing", ["__init__", "add_scalar", "close"])
def test_a_trackers_failure_never_ends_a_run(failing, run, monkeypatch, capsys):
    def fail(*_):
        raise OSError("the disk is gone")

    monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{failing}", fail)
    assert run(track="tensorboard").metrics["train_loss"] > 0
    said = capsys.readouterr().err
    assert said.count("goes on without --track tensorboard. OSError: the disk is gone") == 1


def test_a_missing_tracker_is_named_before_the_run(run, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"--track wandb needs the `wandb` extra"):
        run(track="wandb")
    assert not options["output_root"].exists()
