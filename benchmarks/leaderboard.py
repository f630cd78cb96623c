"""Choose every method's learning rate for the leaderboard, on validation data.

Each method that trains gets up to four short trials. It tries the two middle rates, and then goes
on in the direction of the better one for as long as its score rises. A head has no trials, because
it is fitted on its backbone.

The result is the preset `leaderboard`. The same command continues an interrupted search.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import pandas as pd

from fedbench.core.errors import has_diverged
from fedbench.storage.run_folder import read_json
from fedbench.strategies.head import is_head
from fedbench.study.file import Study

#: The rates in the order in which they are tried, on the way down and on the way up.
DOWN, UP = (0.02, 0.005, 0.00125), (0.08, 0.32, 1.28)
#: A trial is scored on a tenth of each client's training samples, and reads no test sample.
TRIAL = {"holdout": 0.1, "seeds": 1, "rounds": 6, "cgrl_warmup": 2, "yoyo_warmup": 2}


def rate_option(method: str, rate: float) -> tuple[str, float]:
    """Return the option that is a method's rate, and its value. FedLog trains with Adam."""
    return ("flog_lr", rate / 10) if method == "FedLog" else ("local_learning_rate", rate)


def trials(root: Path, methods: Iterable[str], rate: float, flags: list[str]) -> pd.Series:
    """Try each method at one rate, and return the scores on validation data."""
    folder, names = root / str(rate), [*methods]
    options: dict[str, object] = {**TRIAL, "eval_gap": 100, "save_predictors": False}
    options |= dict(rate_option(method, rate) for method in names)
    options |= {"methods": ",".join(names), "output_root": folder}
    if names:
        command = [sys.executable, "-m", "fedbench", "sweep", "leaderboard", *flags]
        # A trial that diverges makes the sweep fail, so `score` looks at each trial instead.
        subprocess.call([*command, *(f"--{name}={value}" for name, value in options.items())])
    runs = folder / "fashion" / "seed1"
    return pd.Series({name: score(runs / f"{name}_leaderboard") for name in names}, dtype=float)


def score(folder: Path) -> float:
    """Return a trial's Local accuracy, or 0 if it diverged. Any other failure ends the search."""
    if (metrics := folder / "metrics.json").exists():
        return float(read_json(metrics)["local_test_acc"])
    if (failure := folder / "failure.json").exists() and has_diverged(read_json(failure)["cause"]):
        return 0.0
    sys.exit(f"error: the trial {folder} did not finish. Fix the cause, and run this again.")


def search(root: Path, methods: list[str], flags: list[str]) -> pd.DataFrame:
    """Return the scores [method, rate], with NaN for the rates that a method has not tried."""
    scores = pd.DataFrame({rate: trials(root, methods, rate, flags) for rate in (DOWN[0], UP[0])})
    for last, rate in (*pairwise(DOWN), *pairwise(UP)):
        improving = scores.idxmax(axis="columns") == last
        scores[rate] = trials(root, scores.index[improving], rate, flags)
    return scores.sort_index(axis="columns")


def preset(scores: pd.DataFrame) -> str:
    """Return a preset with each method's best rate."""
    lines = ["# The leaderboard's learning rates, as benchmarks/leaderboard.py chose them."]
    lines += ['extends = "published"', "", "[methods]"]
    for method, rate in scores.idxmax(axis="columns").items():
        name, value = rate_option(str(method), float(rate))
        lines.append(f"{method}.{name} = {value:g}")
    return "\n".join([*lines, ""])


def main() -> None:
    """Run the trials, and write their scores and the preset. Other flags go to `fedbench sweep`."""
    parser = argparse.ArgumentParser("python -m benchmarks.leaderboard", description=__doc__)
    parser.add_argument("--output_root", type=Path, default=Path("results/leaderboard-rates"))
    given, flags = parser.parse_known_args()
    study, root = Study.read("leaderboard"), given.output_root
    trained = [label for label in study.lists.methods if not is_head(study.method(label))]
    scores = search(root, trained, flags)
    if hopeless := [*scores.index[scores.max(axis="columns") == 0]]:
        sys.exit(f"error: every trial of {', '.join(hopeless)} diverged. It needs a lower rate.")
    scores.round(6).to_csv(root / "leaderboard-rates.csv", index_label="method")
    (root / "leaderboard.toml").write_text(preset(scores), encoding="utf-8")
    print(f"The scores and the preset are in {root}")


if __name__ == "__main__":
    main()
