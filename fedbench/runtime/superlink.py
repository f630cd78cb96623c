"""A private Flower SuperLink in simulation mode, on loopback, that leaves nothing behind."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from typing import Any, Self

from fedbench.errors import RunError
from fedbench.runtime.keeper import Keeper
from fedbench.runtime.process import QUIET, make_scratch_home

_START_LIMIT = 120  # seconds


class SuperLink:
    """A context in which `flwr` talks to a SuperLink with its own home folder and port."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.home = make_scratch_home()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        (self.home / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n\n[superlink.own]\n'
            f'address = "127.0.0.1:{self._port}"\ninsecure = true\n'
        )
        # Flower starts its own programs by name; a proxy or a RAY_ADDRESS would lead elsewhere.
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        scripts = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
        self.environment = {
            **inherited,
            **QUIET,
            **dict.fromkeys(("HOME", "FLWR_HOME", "RAY_TMPDIR"), str(self.home)),
            "RAY_ADDRESS": "local",
            "PATH": os.pathsep.join(scripts),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
            **variables,
        }

    def __enter__(self) -> Self:
        command = ["flower-superlink", "--insecure", "--simulation"]
        command += ["--host", "127.0.0.1", "--port", str(self._port)]
        self._keeper = Keeper(self.home, command, self.environment)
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
        return "\n".join(self._keeper.log.read_text(errors="replace").splitlines()[-20:])

    def _wait_until_listening(self) -> None:
        started = time.monotonic()
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            if time.monotonic() - started > _START_LIMIT or self._keeper.command_has_ended():
                raise RunError(f"Flower's SuperLink did not start:\n{self.log_tail()}")
            time.sleep(0.1)
