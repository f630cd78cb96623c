"""What a run's folder already holds. A run with other options is set aside, never destroyed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from fedbench.errors import InputError
from fedbench.runtime.console import Console
from fedbench.runtime.experiment import Experiment
from fedbench.storage.run_folder import RunFolder, changes, read_json
from fedbench.study.plan import Run

#: Hidden, so that reports pass over it.
SUPERSEDED = ".superseded"
State = Literal["new", "unfinished", "finished", "changed", "unchecked"]


def load(run: Run) -> Experiment:
    """Open the run's data and its backbone, which must exist."""
    return Experiment.load(run.pairs, Console(quiet=True), run.data.opened)


def state(run: Run) -> State:
    """Look without writing anything. Refuse a folder that holds something other than our run."""
    run.folder.check({}, {}, resume=True)
    if not (stored := run.folder.stored_config()):
        return "new"
    if not run.data.exists():
        return "unchecked"
    if run.backbone and state(run.backbone) != "finished":
        return "changed"
    if _differences(stored, load(run)):
        return "changed"
    return "finished" if run.folder.finished else "unfinished"


def settle(run: Run, say: Callable[[str], None]) -> None:
    """Leave in the run's folder this very run, or nothing. Its backbone must be settled first.

    If the run was set aside earlier, it comes back.
    """
    folder, root = run.folder, run.job.run.output_root
    attic = root / SUPERSEDED / run.name
    folder.check({}, {}, resume=True)
    if not (folder.config.exists() or attic.exists()):
        return
    wanted = None if run.backbone and not run.backbone.folder.finished else load(run)
    if (stored := folder.stored_config()) and (why := _differences(stored, wanted)):
        # Even heads that are not asked for now: a report would credit them to the new backbone.
        for head in _heads_on(run):
            _set_aside(head, root, ["its backbone"], say)
        _set_aside(folder, root, why, say)
    if not folder.path.exists() and (earlier := _find(attic, wanted)):
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        earlier.rename(folder.path)
        folder.tidy()
        say(f"{run.name} is back from {earlier}")


def _heads_on(run: Run) -> Iterator[RunFolder]:
    """Yield the folders beside the run's that hold a head on what it has trained so far."""
    place = run.job.run.output_root, run.data.name, run.job.strategy.seed
    for config in sorted(run.folder.path.parent.glob("*/config.json")):
        with suppress(InputError):  # Another shard is just moving it, or it is not a run's.
            if Path(str(read_json(config).get("backbone_ckpt"))).name == run.folder.terminal.name:
                yield RunFolder(*place, config.parent.name)


def _set_aside(folder: RunFolder, root: Path, why: list[str], say: Callable[[str], None]) -> None:
    name = folder.path.relative_to(root)
    attic = root / SUPERSEDED / name
    with folder.claim():
        place = next(attic / str(n) for n in count(1) if not (attic / str(n)).exists())
        attic.mkdir(parents=True, exist_ok=True)
        folder.path.rename(place)
    say(f"{name.as_posix()} has changed ({'; '.join(why)}). The old run is now {place}")


def _find(attic: Path, wanted: Experiment | None) -> Path | None:
    configs = sorted(attic.glob("*/config.json"))
    return next((c.parent for c in configs if not _differences(read_json(c), wanted)), None)


def _differences(stored: Mapping[str, Any], wanted: Experiment | None) -> list[str]:
    """A head has no experiment until its backbone is finished."""
    if wanted is None or stored.get("backbone_sha256") != wanted.identity().get("backbone_sha256"):
        return ["its backbone"]
    return [
        "its data" if key == "data_digest" else f"{key} {then} → {now}"
        for key, then, now in changes({**wanted.defaults(), **stored}, wanted.identity())
    ]
