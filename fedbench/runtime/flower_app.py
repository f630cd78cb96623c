"""The `ServerApp` and `ClientApp` behind `flwr run` and `--runtime flower`.

Flower's run config must be declared in advance, so it has two keys: `config`, a file of options,
and `flags`, a command line that overrides it.
"""

import shlex
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import GetPropertiesIns
from flwr.common.constant import ErrorCode
from flwr.server import History, Server, ServerAppComponents, SimpleClientManager
from flwr.serverapp import ServerApp

from fedbench.core.errors import InputError
from fedbench.experiment.devices import resolve_device
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.flags import parse_flags, read_options
from fedbench.experiment.job import Pairs, early_options
from fedbench.protocol.roster import wait_for_nodes
from fedbench.runtime.console import Console
from fedbench.runtime.flower.relay import Relay
from fedbench.runtime.launch import ready
from fedbench.runtime.outcome import report
from fedbench.runtime.server import RunServer, handshake_errors
from fedbench.runtime.transport import Transport
from fedbench.runtime.worker import Worker, WorkerClient, cause_of
from fedbench.training.determinism import repeatable

#: Each message under way holds a thread that polls Flower.
MOST_MESSAGES = 256


def _run_config(context: Context) -> tuple[str, str]:
    return str(context.run_config["config"]), str(context.run_config["flags"])


def _options(file: str, flags: str) -> Pairs:
    try:
        argv = shlex.split(flags)
    except ValueError as error:
        raise InputError(f"cannot read the flags {flags!r}: {error}") from None
    return [*(read_options(Path(file)) if file else []), *parse_flags(argv), ("runtime", "flower")]


def run_in_app(context: Context, run: Callable[[Pairs, Console], Experiment]) -> None:
    """Call `run` with the app's options. Output is relayed if a fedbench command is waiting."""
    if events := context.run_config.get("events"):
        with Relay(Path(str(events))) as relay:
            run(_options(*_run_config(context)), relay)
    else:
        pairs = _options(*_run_config(context))
        console = Console(quiet=early_options(pairs, "quiet").quiet)
        report(run(pairs, console), console)


class _AppServer(Server):
    """Builds the run inside `fit`, which is the first place where Flower's nodes can be reached."""

    def __init__(self, context: Context) -> None:
        super().__init__(client_manager=SimpleClientManager())
        self._context = context

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        run_in_app(self._context, self._run)
        return History(), 0.0

    def _run(self, pairs: Pairs, console: Console) -> Experiment:
        experiment = Experiment.load(pairs, console.say, console.warn)
        if (model := ready(experiment, console)) is not None:
            self._probe()
            transport = Transport(self._client_manager, MOST_MESSAGES)
            run = RunServer(experiment, model, transport, console)
            run.fit(run.strategy.num_rounds, timeout=None)
        return experiment

    def _probe(self) -> None:
        """Ask one node first: with too few nodes, the handshake would wait in vain."""
        with handshake_errors():
            node = wait_for_nodes(self._client_manager, 1)[0]
            node.get_properties(GetPropertiesIns({}), timeout=None, group_id=0)


@lru_cache(maxsize=1)
def _node(file: str, flags: str) -> tuple[Experiment, Worker, str]:
    """Build what a process keeps between messages. Flower has chosen its GPU, if any."""
    experiment = Experiment.load(_options(file, flags))
    device = resolve_device(experiment.job.run.device)
    return experiment, Worker(experiment, device), device


def _client_fn(context: Context) -> Client:
    experiment, worker, _ = _node(*_run_config(context))
    num_clients = experiment.federation.manifest.num_clients
    if (nodes := context.node_config.get("num-partitions", num_clients)) != num_clients:
        raise InputError(
            f"{experiment.setting} has {num_clients} clients, but Flower runs {nodes} SuperNodes. "
            f"Pass --federation-config 'num-supernodes={num_clients}' to `flwr run`."
        )
    client_id = int(context.node_config["partition-id"])
    return WorkerClient(worker, client_id, experiment.folder.client_states).to_client()


def _repeatable_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer under the run's deterministic settings, and turn a failure into an error reply."""
    try:
        experiment, _, device = _node(*_run_config(context))
        with repeatable(experiment.job.run.threads, device):
            return call_next(message, context)
    except Exception as error:
        reason = cause_of(error)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


server = ServerApp(server_fn=lambda context: ServerAppComponents(server=_AppServer(context)))
client = ClientApp(client_fn=_client_fn, mods=[_repeatable_mod])
