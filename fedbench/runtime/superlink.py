"""A Flower SuperLink of our own, which leaves nothing behind."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fedbench.errors import RunError
from fedbench.files import toml_text
from fedbench.runtime.keeper import Keeper
from fedbench.runtime.process import QUIET, make_scratch_home

_START_LIMIT = 120  # seconds


def free_port() -> int:
    """Return a port on which nothing listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def flower_environment(home: Path) -> dict[str, str]:
    """Return the variables under which Flower's programs are silent and keep to `home`."""
    # Flower starts its own programs by name.
    scripts = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    return {
        **QUIET,
        "FLWR_HOME": str(home),
        "PATH": os.pathsep.join(scripts),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
    }


class SuperLink:
    """A context in which `flwr` talks to a SuperLink with its own home folder and port.

    By default it simulates its nodes, on loopback. With `authority`, the certificate that vouches
    for it, `command` starts one that speaks TLS on `port`.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        command: Sequence[str] = ("flower-superlink", "--insecure", "--simulation"),
        port: int | None = None,
        authority: Path | None = None,
    ) -> None:
        self.home, self._port = make_scratch_home(), port or free_port()
        self._command = [*command, "--port", str(self._port)]
        self._command += [] if "--host" in command else ["--host", "127.0.0.1"]
        trust = f"root-certificates = {toml_text(authority)}" if authority else "insecure = true"
        (self.home / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n\n[superlink.own]\n'
            f'address = "127.0.0.1:{self._port}"\n{trust}\n',
            encoding="utf-8",
        )
        # A proxy or a RAY_ADDRESS would lead elsewhere.
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.environment = {
            **inherited,
            **flower_environment(self.home),
            **dict.fromkeys(("HOME", "RAY_TMPDIR"), str(self.home)),
            "RAY_ADDRESS": "local",
            **variables,
        }

    def __enter__(self) -> Self:
        self._keeper = Keeper(self.home, self._command, self.environment)
        try:
            self._wait_until_listening()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.close()

    def flwr(self, *arguments: str) -> dict[str, Any]:
        """Run a `flwr` command against this SuperLink, and return its answer."""
        done = subprocess.run(
            ["flwr", *arguments, "--format", "json"],
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        try:
            answer: dict[str, Any] = json.loads(done.stdout)
        except ValueError:
            answer = {}
        if not answer.get("success"):
            raise RunError(f"`flwr {arguments[0]}` failed: {done.stdout}{done.stderr}".strip())
        return answer

    def log_tail(self) -> str:
        """Return the end of what Flower has logged."""
        return self._keeper.log_tail()

    def _wait_until_listening(self) -> None:
        started = time.monotonic()
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            if time.monotonic() - started > _START_LIMIT or self._keeper.command_has_ended():
                raise RunError(f"Flower's SuperLink did not start:\n{self.log_tail()}")
            time.sleep(0.1)
