"""Flower's SuperLink behind a gate: `python -m fedbench.deploy.gate FLAGS OF flower-superlink`.

A stock SuperLink lets anybody who reaches its port register a key, and submit code for the server
and every node to run. The gate leaves other machines the nodes' own routes, which need a key.
"""

import ipaddress
import json
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

#: In FLWR_HOME: the fingerprints of the registered keys. Until it exists, nodes are told to wait.
REGISTERED = "registered.json"
#: Tells a node whether its key is known, and which start of the SuperLink this is.
KNOCK = "/fedbench/knock"
_OF_NODES = "/v1/fleet/"


class Gate:
    """An ASGI application around the SuperLink's."""

    def __init__(self, app: Any, registered: Path) -> None:
        self._app, self._registered, self._start = app, registered, secrets.token_hex(8)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[..., Any]) -> None:
        """Answer a request, or pass it on."""
        answer = None if scope["type"] == "lifespan" else self._answer(scope)
        if answer is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": answer[0], "headers": []})
            await send({"type": "http.response.body", "body": answer[1].encode()})

    def _answer(self, scope: dict[str, Any]) -> tuple[int, str] | None:
        path = scope["path"]
        if path != KNOCK and not path.startswith(_OF_NODES):
            caller = ipaddress.ip_address(scope["client"][0])
            here = (getattr(caller, "ipv4_mapped", None) or caller).is_loopback
            return None if here else (403, "only the server's own machine may ask this")
        if not self._registered.exists():
            return 503, "the server is starting"
        if path != KNOCK:
            return None
        key = parse_qs(scope["query_string"].decode(errors="replace")).get("key", [""])[0]
        known = key in json.loads(self._registered.read_bytes())
        return (200, self._start) if known else (404, "the key is not registered")


def main() -> None:
    """Run `flower-superlink`, which hands its application to uvicorn."""
    import uvicorn
    from flwr.superlink.cli import flower_superlink

    serve: Any = uvicorn.run

    def behind_gate(app: Any, **settings: Any) -> None:
        gate = Gate(app, Path(os.environ["FLWR_HOME"], REGISTERED))
        serve(gate, **settings | {"access_log": False})

    uvicorn.run = behind_gate
    flower_superlink()


if __name__ == "__main__":
    main()
