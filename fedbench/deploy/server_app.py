"""A deployment's `ServerApp`: it checks each node's data, and then runs the usual server loop."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from flwr import common
from flwr.app import Context
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid, ServerApp

from fedbench.core.errors import InputError, RunError, listing
from fedbench.core.files import write_bytes
from fedbench.core.messages import EVALUATE, Key
from fedbench.data.locate import recorded_setting
from fedbench.deploy.folders import DATA_CHANGED, ServerFolder, Shard
from fedbench.deploy.node_app import DATA, FAREWELL, INTRODUCTION, Introduction
from fedbench.deploy.nodes import Nodes
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.job import Job, Pairs
from fedbench.protocol.replies import Reply, not_finite
from fedbench.runtime.console import Console
from fedbench.runtime.dispatch import dispatch
from fedbench.runtime.environment import environment, note_environment
from fedbench.runtime.flower_app import MOST_MESSAGES, run_in_app
from fedbench.runtime.launch import ready
from fedbench.runtime.server import RunServer
from fedbench.runtime.transport import AbsentError, Transport
from fedbench.storage.bundles import FolderStore

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    def run(pairs: Pairs, console: Console) -> Experiment:
        server = ServerFolder(str(context.run_config["folder"]))
        planned = load_experiment(server, pairs, console, remembered(server))
        nodes = Nodes(grid, server.keys(), planned.job.run.node_timeout, console.warn)
        nodes.briefing = _briefing(planned)
        met = _meet(server, nodes, planned.job, console)
        experiment = load_experiment(server, pairs, console, [node.shard for node in met])
        nodes.admit = lambda k: _readmit(experiment, met[k], _introduction(server, nodes, k))
        name = f"{experiment.folder.path.name}_seed{experiment.job.strategy.seed}"
        if (model := ready(experiment, console)) is not None:
            run = RunServer(experiment, model, _NodeTransport(nodes, met, name), console)
            run.fit(run.strategy.num_rounds, timeout=None)
            _release_states(nodes, [*run.strategy.strategy.tags])
        return experiment

    run_in_app(context, run)


def load_experiment(
    server: ServerFolder, pairs: Pairs, console: Console, shards: list[Shard] | None
) -> Experiment:
    """Return the experiment, refusing any option that a deployment cannot honour."""
    fixed = [("dataset", server.card.dataset), ("runtime", "flower")]
    name, federation = server.federation(shards)
    setting = recorded_setting(federation)
    asked = Job.of([*fixed, *pairs], console.warn, setting)
    if refused := [f"--{key}" for key, value in fixed if getattr(asked.run, key) != value]:
        raise InputError(f"{server.path} settles {listing(refused)}")
    if asked.run.ray_address:
        raise InputError("--ray_address is for simulations")
    experiment = Experiment.of(asked, console.say, (name, federation))
    if experiment.job.strategy.attackers:
        raise InputError(
            "--attackers is for simulations. To tell a robust rule how many attackers to allow "
            "for, give --assumed_attackers."
        )
    pooling = {
        experiment.algorithm: asked.method.client.pools_data,
        "--global_test pooled": experiment.job.run.global_test == "pooled",
        "--holdout": experiment.job.run.holdout,
    }
    if needy := [name for name, pools in pooling.items() if pools]:
        raise InputError(
            f"{needy[0]} needs all clients' samples in one place, so only a simulation has it"
        )
    return experiment


def remembered(server: ServerFolder) -> list[Shard] | None:
    """Return the shards that the nodes last reported, if every node has joined before."""
    met = [_last_seen(server, k) for k in range(len(server.card.shards))]
    return [node.shard for node in met if node] if all(met) else None


def _briefing(experiment: Experiment) -> dict[str, Any]:
    """Return what a node needs to build its client. The preset is already in the options."""
    weights = experiment.pretrained
    return {
        "options": experiment.job.values() | {"preset": None},
        "pretrained": weights and [weights.path.name, weights.sha256],
        "code": experiment.code,
        "blueprint": asdict(experiment.blueprint),
    }


def _introduction(server: ServerFolder, nodes: Nodes, k: int) -> Introduction:
    """Ask client k's node what it holds, and refuse a node that does not belong there."""
    answer = nodes.proxy(k).get_properties(common.GetPropertiesIns({}), None, 0)
    node = Introduction.model_validate_json(str(answer.properties.get(INTRODUCTION)))
    card, shard = server.card, node.shard
    if node.client_id != k:
        raise InputError(f"it says that it is client {node.client_id}, who has another key")
    if node.federation != card.manifest.digest:
        raise InputError("its folder belongs to another federation")
    if not shard.own and shard.digest != card.shards[k]:
        dealt = shard.digest in card.shards
        whose = f"client {card.shards.index(shard.digest)}" if dealt else "another federation"
        raise InputError(f"it holds the shard of {whose}")
    if node.global_digest != card.global_digest:
        raise InputError("it holds the global test set of another federation")
    if {len(shard.train_counts), len(shard.test_counts)} != {card.manifest.num_classes}:
        raise InputError(f"its data does not have {card.manifest.num_classes} classes")
    return node


def _readmit(experiment: Experiment, before: Introduction, now: Introduction) -> None:
    """Require a returning node to have the same data and device, and record new libraries."""
    if now.shard.digest != before.shard.digest:
        raise RunError("its node has come with other data than the run began with: check --data")
    if before.environment and now.properties["device"] != before.properties["device"]:
        raise RunError(f"its node computed on {before.properties['device']} when the run began")
    before.files_digest = now.files_digest
    nodes = [*[None] * now.client_id, now.environment]
    note_environment(experiment.folder, {"node_environments": nodes})


def _meet(server: ServerFolder, nodes: Nodes, job: Job, console: Console) -> list[Introduction]:
    """Return every node's introduction. With `min_replies`, one that is away may join later."""

    def meet(k: int) -> Introduction | None:
        try:
            node = _introduction(server, nodes, k)
        except AbsentError:
            return None
        except (InputError, RunError, ValueError) as error:
            raise InputError(f"the node with client {k}'s key: {error}") from error
        if differences := node.environment.items() - environment("").items():
            named = listing(sorted(map(" ".join, differences)))
            console.warn(f"client {k} has {named}, so it may round differently")
        write_bytes(server.last_seen(k), node.model_dump_json().encode())
        return node

    everyone = range(len(server.card.shards))
    met = dispatch([partial(meet, k) for k in everyone], MOST_MESSAGES)
    away = [k for k in everyone if not met[k]]
    known = [met[k] or _last_seen(server, k) or _as_dealt(server, k) for k in everyone]
    if away and (len(met) - len(away) < (job.strategy.min_replies or len(met)) or not all(known)):
        raise RunError(f"client {listing(away)} did not join within {job.run.node_timeout:g} s")
    properties = next(filter(None, met)).properties
    return [
        met[k] or _placeholder(server, node, properties)
        for k, node in enumerate(filter(None, known))
    ]


def _last_seen(server: ServerFolder, k: int) -> Introduction | None:
    with suppress(OSError, ValueError):
        return Introduction.model_validate_json(server.last_seen(k).read_bytes())
    return None


def _as_dealt(server: ServerFolder, k: int) -> Introduction | None:
    card, manifest = server.card, server.card.manifest
    if (digest := card.shards[k]) is None:
        return None
    shard = Shard(
        digest=digest,
        train_counts=manifest.train_counts[k],
        test_counts=manifest.test_counts[k],
        validation_counts=manifest.validation_counts if k == manifest.target else None,
    )
    return Introduction(
        client_id=k, federation=manifest.digest, global_digest=card.global_digest, shard=shard
    )


def _placeholder(server: ServerFolder, node: Introduction, others: dict[str, Any]) -> Introduction:
    """Complete an absent node's introduction with the properties of a node that is present."""
    k, target = node.client_id, server.card.manifest.target
    own = {"client_id": k, "num_samples": sum(node.shard.train_counts), "is_target": k == target}
    return node.model_copy(update={"properties": others | own, "environment": {}})


def _release_states(nodes: Nodes, client_ids: list[int]) -> None:
    """Tell the nodes to delete their private state, which only a resume would have needed."""

    def tell(k: int) -> None:
        with suppress(RunError):
            if nodes.connection(k):
                nodes.proxy(k).get_properties(common.GetPropertiesIns({}), None, 0)

    nodes.briefing[FAREWELL] = True
    dispatch([partial(tell, k) for k in client_ids], MOST_MESSAGES)


class _NodeTransport(Transport):
    """The transport to real nodes, which keep their own states and predictors."""

    def __init__(self, nodes: Nodes, met: list[Introduction], name: str) -> None:
        super().__init__(SimpleClientManager(), MOST_MESSAGES)
        self._nodes, self._met, self._name = nodes, met, name
        for node in met:
            self.manager.register(_NodeProxy(nodes, node))

    def provenance(self) -> dict[str, Any]:
        return {"node_environments": [node.environment or None for node in self._met]}

    def begin(self, run_id: str) -> None:
        """Name the run so that no other with the same goal can replace a node's files."""
        self._nodes.briefing["run"] = f"{self._name}_{run_id[:8]}"

    def persist(self, tags: Mapping[int, str], store: FolderStore) -> None:
        """Do nothing, because a node syncs each state to its disk before it answers."""

    def announce_predictors(self, facts: Mapping[str, Any]) -> None:
        self._nodes.briefing["facts"] = facts


class _NodeProxy(GridClientProxy):
    """Refuses a reply that was computed on other data, or has a value that is not finite."""

    def __init__(self, nodes: Nodes, met: Introduction) -> None:
        plain = nodes.proxy(met.client_id)
        super().__init__(met.client_id, plain.grid, plain.run_id)
        self._met = met

    def get_properties(
        self, ins: common.GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> common.GetPropertiesRes:
        return common.GetPropertiesRes(common.Status(common.Code.OK, ""), self._met.properties)

    def fit(self, ins: common.FitIns, timeout: float | None, group_id: int | None) -> common.FitRes:
        result = super().fit(ins, timeout, group_id)
        self._require_its_data(result.metrics)
        if ins.config[Key.PHASE] == EVALUATE:  # A predictor may rule a class out with −∞.
            return result
        if Key.MAY_DIVERGE in ins.config:  # The strategy will leave such a reply out.
            return result
        if name := not_finite(Reply(self.node_id, result).upload):
            raise RunError(f"its {name} is not finite")
        return result

    def evaluate(
        self, ins: common.EvaluateIns, timeout: float | None, group_id: int | None
    ) -> common.EvaluateRes:
        result = super().evaluate(ins, timeout, group_id)
        self._require_its_data(result.metrics)
        return result

    def _require_its_data(self, scalars: dict[str, Any]) -> None:
        if scalars.pop(DATA, None) != self._met.files_digest:
            raise RunError(DATA_CHANGED)
