"""Run a command for as long as standard input stays open, then end all that it has started.

    python -m fedbench.runtime.keeper FOLDER COMMAND...

The pipe closes however its owner ends, SIGKILL included. Flower's SuperLink starts detached
processes that nothing else would stop. FOLDER is deleted at the end.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def keep(folder: str, command: list[str]) -> None:
    """Start `command`, wait for the end of input, and clean up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become ours.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        subprocess.Popen(command, stdin=subprocess.DEVNULL)
        with suppress(KeyboardInterrupt):
            os.read(0, 1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    keep(sys.argv[1], sys.argv[2:])
