"""Start a private Ray instance, on loopback and silent, or join somebody's cluster."""

import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

from fedbench.config import RunOptions
from fedbench.errors import InputError, RunError
from fedbench.runtime.keeper import Keeper
from fedbench.runtime.process import QUIET, environment, make_scratch_home

_SMALLEST_STORE = 256 * 2**20  # bytes


@contextmanager
def private_ray(cpus: int, gpus: tuple[str, ...], store_bytes: int) -> Iterator[None]:
    """Run Ray for the length of the block. One that the caller has started is used as it is."""
    with environment(QUIET), ExitStack() as stack:
        ray = _import_ray()
        if not ray.is_initialized():
            home = make_scratch_home()
            stack.enter_context(closing(Keeper(home)))
            stack.callback(ray.shutdown)
            _stay_on_loopback(stack)
            _start(home, cpus, gpus, store_bytes)
        yield


@contextmanager
def joined_ray(address: str, modules: Sequence[Path] = ()) -> Iterator[None]:
    """Be part of a running cluster for the length of the block, and send it these modules."""
    outward = {k: v for k, v in QUIET.items() if k != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    with environment(outward), ExitStack() as stack:
        ray = _import_ray()
        if not ray.is_initialized():
            _knock(address)
            stack.callback(ray.shutdown)
            try:
                with _own_sigterm_handler():
                    ray.init(
                        address=address,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        runtime_env={"py_modules": [*map(str, modules)]} if modules else None,
                    )
            except Exception as error:
                raise InputError(
                    f"--ray_address {address}: {error}\nThis machine must be a node of the cluster."
                ) from None
        yield


def own_modules(options: RunOptions) -> list[Path]:
    """Return the user's files or packages behind --algorithm and --model, unless installed."""
    references = (name for name in (options.algorithm, options.model) if name and ":" in name)
    found = []
    for module in {sys.modules[name.partition(":")[0].partition(".")[0]] for name in references}:
        path = Path(next(iter(getattr(module, "__path__", [module.__file__]))))
        if module.__name__ != "fedbench" and not {"site-packages", "dist-packages"} & {*path.parts}:
            found.append(path)
    return found


def _knock(address: str) -> None:
    """Refuse at once an address where nothing listens: Ray would try for many minutes."""
    if address == "auto":
        return
    if not (parts := re.fullmatch(r"\[?([^/]+?)]?:(\d{1,5})", address)):
        raise InputError(f"--ray_address {address}: expected the head's HOST:PORT, or `auto`")
    try:
        socket.create_connection((parts[1], int(parts[2])), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"--ray_address {address}: no cluster answers there ({error})") from None


def _import_ray() -> Any:
    """Import it only now, because it reads its switches from the environment."""
    try:
        import ray
    except ImportError as error:
        raise InputError(f"Ray cannot be imported ({error}). Use --runtime inline.") from None
    return ray


def _start(home: Path, cpus: int, gpus: tuple[str, ...], store_bytes: int) -> None:
    import ray

    # What does not fit is spilled to disk, each object to a file of its own: in a shared file, a
    # client's lasting state would keep the space of passing replies.
    store = max(_SMALLEST_STORE, min(store_bytes, psutil.virtual_memory().available // 4))
    for_workers = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(sys.path)}
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    with (
        environment({"HOME": str(home), "RAY_max_fused_object_count": "1", **visible}),
        _own_sigterm_handler(),
    ):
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
