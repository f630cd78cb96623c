"""`--runtime flower`: submit the run to a private SuperLink, follow it, and learn how it ended."""

import json
import time
from importlib.util import find_spec

from fedbench.errors import InputError, RunError
from fedbench.files import expand, write_json
from fedbench.models.fast.compiler import cache_folder
from fedbench.runtime.console import Console
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.keeper import is_running
from fedbench.runtime.relay import Events
from fedbench.runtime.resources import Allocation
from fedbench.runtime.superlink import SuperLink

#: The app only names the installed package, so the bundle holds no code.
_APP = """\
[project]
name = "fedbench-run"
version = "1.0.0"
description = "One fedbench run"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedbench"

[tool.flwr.app.components]
serverapp = "fedbench.runtime.flower_app:server"
clientapp = "fedbench.runtime.flower_app:client"

[tool.flwr.app.config]
flags = ""
config = {config}
events = {events}
"""
#: Seconds between questions to Flower about a server that has not yet spoken.
_ASK_EVERY = 20


def run_on_flower(experiment: Experiment, allocation: Allocation, console: Console) -> None:
    """Return once the run has finished. `flwr run` itself exits with 0 even if it has not."""
    if find_spec("ray") is None:
        raise InputError("Flower's simulation needs Ray, which is missing. Use --runtime inline.")
    job, num_clients = experiment.job, experiment.federation.manifest.num_clients
    workers = allocation.workers(job.run, num_clients)
    federation = {
        "num-supernodes": num_clients,
        "client-resources-num-cpus": job.run.threads,
        "client-resources-num-gpus": allocation.gpu_share(workers),
        "init-args-num-cpus": workers * job.run.threads,
        "init-args-num-gpus": len(allocation.gpus),
    }
    options = job.values() | {"device": allocation.device}
    if job.run.dataset.startswith("~"):  # The server has another HOME.
        options["dataset"] = str(expand(job.run.dataset))
    if experiment.pretrained:
        options["pretrained"] = str(experiment.pretrained.path)
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(allocation.gpus)}
    variables["XDG_CACHE_HOME"] = str(cache_folder().parent)
    follower = _Follower(console)
    try:
        with SuperLink(variables) as link:
            app = link.home / "app"
            files = {"config": link.home / "options.json", "events": link.home / "events.jsonl"}
            write_json(files["config"], options)
            app.mkdir()
            quoted = {key: json.dumps(str(path), ensure_ascii=False) for key, path in files.items()}
            (app / "pyproject.toml").write_text(_APP.format(**quoted), encoding="utf-8")
            events = Events(files["events"])
            settings = " ".join(f"{key}={value}" for key, value in federation.items())
            link.flwr("run", str(app), "--federation-config", settings)
            follower.follow(link, events)
    except KeyboardInterrupt:
        if follower.started:
            experiment.folder.mark("interrupted", "a signal")
        raise
    except RunError as error:
        if follower.started:
            experiment.folder.mark("failed", str(error))
        raise


class _Follower:
    """Shows the server's events until one says how the run ended, or the server vanishes."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._server: int | None = None
        #: Whether the server has taken the run folder.
        self.started = False

    def follow(self, link: SuperLink, events: Events) -> None:
        next_question = time.monotonic() + _ASK_EVERY
        while True:
            gone = self._server is not None and not is_running(self._server)
            if self._server is None and time.monotonic() > next_question:
                gone = link.flwr("list")["runs"][0]["status"].startswith("finished")
                next_question = time.monotonic() + _ASK_EVERY
            for kind, *arguments in events.new():
                if kind == "finished":
                    return
                if kind in ("refused", "failed"):
                    raise (InputError if kind == "refused" else RunError)(*arguments)
                if kind == "process":
                    self._server = arguments[0]
                else:
                    self.started |= kind == "start"
                    getattr(self._console, kind)(*arguments)
            if gone:
                raise RunError(f"Flower's server process ended early:\n{link.log_tail()}")
            time.sleep(0.1)
