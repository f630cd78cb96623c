"""Start a private Ray instance: sized to the allocation, on loopback, and silent."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from fedbench.errors import InputError, RunError
from fedbench.runtime.keeper import Keeper
from fedbench.runtime.process import QUIET, environment, make_scratch_home

_SMALLEST_STORE = 256 * 2**20  # bytes


@contextmanager
def private_ray(cpus: int, gpus: tuple[str, ...], store_bytes: int) -> Iterator[None]:
    """Run Ray for the length of the block. One that the caller has started is used as it is."""
    with environment(QUIET), ExitStack() as stack:
        try:
            import ray  # It reads the switches above when it is imported.
        except ImportError as error:
            raise InputError(f"Ray cannot be imported ({error}). Use --runtime inline.") from None
        if not ray.is_initialized():
            home = make_scratch_home()
            stack.enter_context(closing(Keeper(home)))
            stack.callback(ray.shutdown)
            _stay_on_loopback(stack)
            _start(home, cpus, gpus, store_bytes)
        yield


def _start(home: Path, cpus: int, gpus: tuple[str, ...], store_bytes: int) -> None:
    import ray

    # What does not fit is spilled to disk.
    store = max(_SMALLEST_STORE, min(store_bytes, psutil.virtual_memory().available // 4))
    for_workers = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(sys.path)}
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    with environment({"HOME": str(home), **visible}), _own_sigterm_handler():
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=len(gpus),
                object_store_memory=store,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": for_workers},
                _temp_dir=str(home / "ray"),
            )
        except Exception as error:
            raise RunError(f"Ray did not start ({error}). Try --runtime inline.") from error


def _stay_on_loopback(stack: ExitStack) -> None:
    """Apply the switch even if the caller imported Ray before it was set."""
    from ray._private import ray_constants

    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """Undo Ray's handler, which exits with status 15 and no word."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
