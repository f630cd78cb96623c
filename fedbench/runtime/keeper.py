"""A small process that cleans up after a run, however the run ends, SIGKILL included.

Flower's SuperLink starts detached processes that nothing else would stop, and Ray's agents outlive
a killed driver by a minute. The keeper waits on a pipe from the run. When that closes, it ends the
processes in its care, and deletes their scratch folder.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
#: Seconds between two looks at what the adopted processes have started.
_WATCH = 0.5


class Keeper:
    """The run's end of the pipe. The keeper starts `command`, if any, and logs to keeper.log."""

    def __init__(
        self, folder: Path, command: Sequence[str] = (), variables: Mapping[str, str] | None = None
    ) -> None:
        self.log = folder / "keeper.log"
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(folder), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the run; the pipe tells the keeper.
            )

    def adopt(self, processes: Iterable[psutil.Process]) -> None:
        """Put more processes in its care, with all that they start."""
        assert self._process.stdin is not None
        self._process.stdin.write("".join(f"{process.pid}\n" for process in processes).encode())

    def command_has_ended(self) -> bool:
        """Whether the command was started and is gone."""
        if self._process.poll() is not None:
            return True
        children = psutil.Process(self._process.pid).children()
        return bool(children) and not any(is_running(child.pid) for child in children)

    def close(self) -> None:
        """Clean up now, and wait for it."""
        self._process.communicate(b"\n")


def is_running(pid: int) -> bool:
    """Whether a process exists and has not ended."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _keep(folder: str, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become ours.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    adopted: set[psutil.Process] = set()
    try:
        if command:
            subprocess.Popen(command, stdin=subprocess.DEVNULL)
        _watch(adopted)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill(adopted)
        while descendants := psutil.Process().children(recursive=True):
            _kill(descendants)
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)


def _watch(adopted: set[psutil.Process]) -> None:
    """Until an empty line or the end of input, gather the processes named and their descendants.

    Those cannot be looked up at the end: by then their parent may be dead.
    """
    roots = []
    with os.fdopen(0, "rb", buffering=0) as pipe:
        while True:
            if select.select([pipe], [], [], _WATCH)[0]:
                if not (line := pipe.readline().strip()):
                    return
                with suppress(psutil.NoSuchProcess):
                    roots.append(psutil.Process(int(line)))
            for root in roots:
                with suppress(psutil.NoSuchProcess):
                    adopted.update([root, *root.children(recursive=True)])


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also knows when a pid has been reused.
            process.kill()


if __name__ == "__main__":
    _keep(sys.argv[1], sys.argv[2:])
