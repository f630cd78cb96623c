"""Process-wide settings that a run needs, each put back when it ends."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from torch.backends import cudnn
from torch.utils import deterministic

#: No telemetry, no update check, no installing of dependencies, and Ray on loopback alone. Under
#: `uv run`, Ray would also copy the working directory and build a new environment for its workers.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
#: Ray's sockets lie about 75 characters below its folder, and a socket's path has at most 103.
_LONGEST_TEMP = 10


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def ray_token() -> dict[str, str]:
    """Return variables under which a new Ray answers only the processes that inherit them.

    Loopback alone does not keep out the other users of a machine.
    """
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def make_scratch_home() -> Path:
    """Make a folder that only this user can open, for Ray's files and as HOME while Ray starts.

    Ray asks cloud metadata addresses where it runs, and has no switch for that. It skips the
    probe only if it finds this file in HOME.
    """
    long = len(tempfile.gettempdir()) > _LONGEST_TEMP and os.access("/tmp", os.W_OK)
    home = Path(tempfile.mkdtemp(prefix="fedbench", dir="/tmp" if long else None))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def gpu_queues() -> AbstractContextManager[None]:
    """Give each stream a queue of its own, where CUDA has 8 for all. Enter before CUDA starts."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    return environment({name: os.environ.get(name, "32")})


@contextmanager
def repeatable(threads: int, device: str = "cpu", *, strict: bool = True) -> Iterator[None]:
    """Fix what rounding depends on: the threads of PyTorch and BLAS, and a GPU's kernels.

    On a GPU, an operation that has no deterministic kernel raises an error, or without `strict`
    draws a warning.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(threads))
        torch.set_num_threads(threads)
        if device == "cuda":
            stack.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}))
            # Deterministic mode would otherwise fill each new tensor, at a kernel apiece.
            for owner, name in ((cudnn, "benchmark"), (deterministic, "fill_uninitialized_memory")):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, False)
            # `use_deterministic_algorithms` does the same, but takes a second to import a compiler.
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error" if strict else "warn")
        yield
