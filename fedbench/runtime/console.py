"""What a run shows: a progress bar on a terminal, plain lines in a pipe, and the final table."""

import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich import box, progress
from rich.console import Console as Screen
from rich.table import Table

from fedbench.metrics import METRICS, Evaluation


class Console:
    """Shows a run. With `quiet`, it shows warnings only."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._screen = Screen(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._interactive = sys.stdout.isatty() and not quiet
        self._bar: progress.Progress | None = None
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        """Print a line."""
        if not self.quiet:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        """Print a warning, once: under Flower, the command and the server both find it."""
        if text not in self._warned:
            self._warned.add(text)
            print(f"warning: {text}", file=sys.stderr, flush=True)

    def start(self, done: int, total: int) -> None:
        """Begin to count exchanges."""
        self._first, self._total, self._started = done, total, time.monotonic()
        if self._interactive:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.fields[left]}"),
                console=self._screen,
                transient=True,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task("starting", total=total, completed=done, left="")
            self._bar.start()

    def advance(self, done: int, label: str) -> None:
        """Note that `done` exchanges are over."""
        elapsed = time.monotonic() - self._started
        left = f"about {_clock(elapsed / (done - self._first) * (self._total - done))} left"
        label = f"{done}/{self._total} {label}"
        if self._bar:
            self._bar.update(self._task, completed=done, description=label, left=left)
        else:
            self.say(f"{label}: {_clock(elapsed)} elapsed, {left}")

    def close(self) -> None:
        """Take the bar off the screen."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def table(self, metrics: Mapping[str, float | None]) -> None:
        """Show the 8 metrics."""
        rows = [(name, percent(metrics[key], 4)) for key, name in METRICS.items()]
        if self._interactive:
            table = Table("Metric", box=box.ROUNDED)
            table.add_column("Accuracy, %", justify="right")
            for row in rows:
                table.add_row(*row)
            self._screen.print(table)
        else:
            self.say("\n".join(f"{name:<8}{value:>9}" for name, value in [("Metric", "%"), *rows]))


def percent(value: float | None, decimals: int) -> str:
    """Format a fraction, or say that it is undefined."""
    return "N/A" if value is None or math.isnan(value) else f"{100 * value:.{decimals}f}"


def other_figures(row: Evaluation) -> str:
    """Format the scalars of an evaluation, and without local test sets its plain accuracies."""
    accuracies = {"train_acc": "train accuracy", "global_test_acc": "test accuracy"}
    figures = row.extras
    shown = [f"{key} {value:.4g}" for key, value in figures.items() if key not in accuracies]
    if not row.counts.local_total.any():
        shown += [f"{name} {percent(figures[key], 2)}" for key, name in accuracies.items()]
    return "".join(f"  {text}" for text in shown)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
