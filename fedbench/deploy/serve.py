"""`fedbench serve`: start the SuperLink, register the nodes' keys, and carry out one run."""

import socket
from contextlib import closing

from flwr.proto.control_pb2 import RegisterNodeRequest
from flwr.supercore.control import ControlHttpClient

from fedbench.core.environ import with_variables
from fedbench.core.errors import InputError
from fedbench.core.files import write_json
from fedbench.deploy import gate
from fedbench.deploy.credentials import PublicKey, as_flower, fingerprint, require_private
from fedbench.deploy.folders import AUTHORITY, ServerFolder
from fedbench.deploy.server_app import load_experiment, remembered
from fedbench.experiment.identity import check_folder
from fedbench.experiment.job import Job, Pairs
from fedbench.runtime.console import Console
from fedbench.runtime.flower.launch import options_for_app, submit
from fedbench.runtime.flower.superlink import LinkPlan, SuperLink
from fedbench.runtime.outcome import RunResult, report
from fedbench.runtime.tracking import require_tracker


def serve(server: ServerFolder, pairs: Pairs) -> RunResult:
    """Run one experiment. Whatever can be checked without the nodes is checked at once."""
    keys, card = server.keys(), server.card
    require_private(server.path / server.KEY)
    with closing(Console(quiet=Job.of(pairs).run.quiet)) as console:
        experiment = load_experiment(server, pairs, console, remembered(server))
        folder, options = experiment.folder, experiment.job.run
        # For an unfinished run, the data's digest is known only once the nodes have joined.
        check_folder(experiment, unknown=() if folder.finished else ["data_digest"])
        if folder.finished:
            console.say("This run is already finished.")
            return report(experiment, console)
        require_tracker(options.track)
        experiment.review(experiment.model(with_backbone=True), knows_sizes=all(card.shards))
        with _superlink(server) as link:
            _register(server, link, keys)
            write_json(link.home / gate.REGISTERED, [*map(fingerprint, keys)])
            console.say(f"Waiting at {card.address} for {len(keys)} nodes")
            app, values = server.path / server.APP, options_for_app(experiment)
            del values["dataset"]  # The server's folder determines the dataset.
            submit(link, app, values, folder, console, folder=server.path)
    return report(experiment, console)


def _superlink(server: ServerFolder) -> SuperLink:
    card, authority = server.card, server.path / AUTHORITY
    listen = "127.0.0.1" if card.host in ("localhost", "127.0.0.1") else "0.0.0.0"
    try:
        socket.create_server((listen, card.port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on port {card.port}: {error.strerror}") from None
    flags = ["--host", listen, "--enable-supernode-auth", "--ssl-ca-certfile", str(authority)]
    flags += ["--ssl-certfile", str(server.path / server.CERTIFICATE)]
    flags += ["--ssl-keyfile", str(server.path / server.KEY)]
    return SuperLink(gate.__name__, flags, LinkPlan(port=card.port, authority=authority), {})


def _register(server: ServerFolder, link: SuperLink, keys: list[PublicKey]) -> None:
    """Register the keys as `flwr supernode register` does, without a process for each."""
    authority = (server.path / AUTHORITY).read_bytes()
    with with_variables({"no_proxy": "*"}):
        control = ControlHttpClient.from_server_address(link.address, False, authority, [])
    with closing(control):
        for key in keys:
            control.RegisterNode(RegisterNodeRequest(public_key=as_flower(key)))
