"""A training round of each method on one core, against itself with `--fast_path false`.

Each has its published c10d03 options, on two clients of 256 images. The round is the second,
because some losses begin only then; the first is cut to one epoch. Beside it stand the final
exchanges and the evaluation.
"""

from itertools import count

from benchmarks.common import Bench, Stepped, seconds, show, show_ratio
from fedbench.messages import Key
from fedbench.runtime.process import repeatable

METHODS = (
    *("FedRep", "FedROD", "FedLC", "FedTHE", "FedETF", "FedFA", "pFedFDA", "FedVLS", "FedDrPlus"),
    *("BTFL", "FedYoYo", "FedLog", "pFedGM", "FedGRC"),
)
TARGET = 2.5


def measure(bench: Bench) -> None:
    """Print each method's ratio."""
    dataset, goals = bench.even(2, 256, 85, 600), count()
    options = {"dataset": dataset, "output_root": bench.folder, "preset": "published", "rounds": 2}
    with repeatable(1, bench.device):
        for method in METHODS:
            plain, fast = (
                Stepped(bench.device, **options, algorithm=method, fast_path=on, goal=next(goals))
                for on in (False, True)
            )
            training = [r for r, e in enumerate(fast.exchanges, 1) if e.phase == "train"]
            for r in range(1, training[1]):
                for run in (plain, fast):
                    run.fit(r, {Key.WORK: 0.0})
            show_ratio(method, *(seconds(run.fit, training[1]) for run in (plain, fast)), TARGET)
            rest = sum(seconds(fast.fit, r + 1) for r in range(training[1], len(fast.exchanges)))
            show("", f"        then {rest:.2f} s, and {seconds(fast.evaluate):.2f} s to evaluate")
