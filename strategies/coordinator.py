"""Flower's side of a strategy: it picks the clients, sends the messages and checks the replies."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy as FlowerStrategy

from fedbench.clients.base import Client
from fedbench.core.errors import InputError, RoundError, RunError
from fedbench.core.messages import (
    DISSIMILARITY,
    OBSERVING,
    TRAIN,
    Bundle,
    Key,
    Scalar,
)
from fedbench.models.model import Model
from fedbench.protocol.attendance import Attendance
from fedbench.protocol.exchange import Exchange
from fedbench.protocol.harder.attacks import choose_attackers
from fedbench.protocol.harder.joining import with_joining
from fedbench.protocol.harder.layers import Layers, require_covered
from fedbench.protocol.harder.privacy import Mechanism
from fedbench.protocol.parameters import ArrayParameters
from fedbench.protocol.replies import Reply, check_shapes, not_finite
from fedbench.protocol.roster import Result, Roster, Sampler
from fedbench.protocol.stragglers import Stragglers
from fedbench.strategies.options import StrategyOptions
from fedbench.strategies.refusals import check_harder_settings

Instruction = tuple[ClientProxy, Parameters, dict[str, Scalar]]
#: What Flower passes to `aggregate_fit` and `aggregate_evaluate`.
Results = list[tuple[ClientProxy, Result]]
Failures = list[tuple[ClientProxy, Result] | BaseException]


class Coordinator(FlowerStrategy):
    """Runs the exchanges for `Strategy`, which sets and describes these attributes."""

    client: ClassVar[type[Client]]
    scores_initial_model: ClassVar[bool]
    needs_target: ClassVar[bool]
    combines_models: ClassVar[Literal["by mean", "singly", "never"]]
    admits_new_clients: ClassVar[bool]
    options: StrategyOptions
    num_clients: int
    sampler: Sampler
    stragglers: Stragglers
    target: int | None
    train_sizes: list[int]
    attendance: Attendance
    harder: Layers
    state: Bundle
    tags: dict[int, str]
    run_id: str
    _resumable_tags: dict[int, str]
    _whole: Model
    _lean: Model
    #: Whether one of fedbench's simulations runs the strategy. Only there is privacy noise seeded,
    #: and only there can attackers be given flipped labels.
    is_simulated = False

    if TYPE_CHECKING:

        def initial_state(self, model: Model) -> Bundle: ...  # noqa: D102
        def plan(self) -> list[Exchange]: ...  # noqa: D102
        def download(self, exchange: Exchange, client_id: int) -> Bundle: ...  # noqa: D102
        @property
        def accepts_plain_clients(self) -> bool: ...  # noqa: D102
        @property
        def skips_idle(self) -> bool: ...  # noqa: D102
        @property
        def also_receives(self) -> str: ...  # noqa: D102

    # The schedule.

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """The planned exchanges. Flower's round r is `exchanges[r − 1]`."""
        plan = self.plan()
        # Without private state, a new client's predictor depends on the last download alone.
        if self.harder.new_clients and self.client.has_private_state():
            plan = with_joining(plan, trains=self.options.new_client_epochs > 0)
        # Flower evaluates only after a round, so the initial model needs an empty one.
        if self.scores_initial_model and plan[0].phase == TRAIN:
            return [Exchange("start", 0, "none"), *plan]
        return plan

    @cached_property
    def privacy_mechanism(self) -> Mechanism | None:
        """What samples the clients and adds the noise, if the run has differential privacy."""
        if not (options := self.options).is_private:
            return None
        rounds = sum(exchange.is_training_round for exchange in self.exchanges)
        seed = options.seed if self.is_simulated else None
        return Mechanism(options, self.num_clients, options.join_ratio, rounds, seed)

    @property
    def num_rounds(self) -> int:
        """The number of rounds to give Flower's `ServerConfig`."""
        return len(self.exchanges)

    def exchange(self, server_round: int) -> Exchange:
        """Return the exchange that Flower's round `server_round` carries out."""
        if not 1 <= server_round <= self.num_rounds:
            raise RunError(f"this strategy has {self.num_rounds} rounds: pass its `num_rounds` on")
        return self.exchanges[server_round - 1]

    def participants(self, exchange: Exchange) -> Sequence[int]:
        """Return the ids of the clients that take part in an exchange."""
        who, target = exchange.clients, [] if self.target is None else [self.target]
        if who == "all" or (who == "scored" and not target):
            return range(self.num_clients)
        draw = self.privacy_mechanism.sample if self.privacy_mechanism else self.sampler
        sampled = draw(exchange.step) if who in ("sample", "sources") else []
        dropped = self._stragglers_in(exchange) if self.options.straggler_policy == "drop" else {}
        sources = [k for k in sampled if k not in dropped and k not in target]
        return sources if who in ("none", "sources") else sources + target

    def addressees(self, exchange: Exchange) -> Sequence[int]:
        """Return the `participants`, with new clients and without attackers where that is due."""
        if exchange.clients == "new":
            return self.harder.new_clients
        if exchange.phase not in OBSERVING:
            return self.participants(exchange)
        honest = [k for k in self.participants(exchange) if k not in self.harder.attackers]
        has_ended = exchange.phase != DISSIMILARITY and exchange.step > self.exchanges[-1].step
        return [*honest, *(self.harder.new_clients if has_ended else ())]

    def download_for(self, exchange: Exchange, client_id: int) -> Bundle:
        """Return the method's `download`. Only a new client's own can know that client's size."""
        known = self.train_sizes
        if client_id in self.harder.new_clients:
            self.train_sizes = self._every_size
        try:
            return self.download(exchange, client_id)
        finally:
            self.train_sizes = known

    def _stragglers_in(self, exchange: Exchange) -> dict[int, float]:
        slow = self.stragglers(exchange.step) if exchange.clients in ("sample", "sources") else {}
        return {k: work for k, work in slow.items() if k != self.target}

    def instructions(self, exchange: Exchange, client_ids: Iterable[int]) -> list[Instruction]:
        """Build each client's message. Equal downloads share one `Parameters`, sent only once."""
        packed: dict[tuple[int, ...], Parameters] = {}
        instructions = []
        for k in self.roster.longest_first({*client_ids} - self.attendance.gone):
            arrays, scalars = self.download_for(exchange, k).pack()
            parameters = packed.setdefault(tuple(map(id, arrays)), ArrayParameters.of(arrays))
            scalars[Key.PHASE], scalars[Key.STEP] = exchange.phase, exchange.step
            scalars[Key.SEED], scalars[Key.LOAD] = self.options.seed, self.tags.get(k, "")
            instructions.append((self.roster.nodes[k], parameters, scalars))
        return instructions

    def in_client_order(
        self, exchange: Exchange, results: Results[Result], failures: Sequence[object]
    ) -> list[tuple[int, Result]]:
        """Sort results by client id. A failure, which Flower would pass over, stops the run."""
        by_id = {self.roster.id_of(node): result for node, result in results}
        self.take_attendance(exchange, by_id.keys(), failures)
        return sorted(by_id.items())

    def take_attendance(
        self, exchange: Exchange, answered: Collection[int], failures: Sequence[object]
    ) -> None:
        """Record which clients did not reply, or stop the run if it needs them."""
        if missing := sorted({*self.addressees(exchange)} - {*answered}):
            cause = str(failures[0]) if failures else "no reply"
            if self.target in missing:
                raise RoundError(exchange, f"client {self.target}", cause)
            # The new clients' turn needs no quorum, because the server uses nothing of it.
            replies = self.num_clients if exchange.clients == "new" else len(answered)
            self.attendance.require(exchange, missing, replies, cause)
            phases = [e.phase for e in self.exchanges if e.clients != "new"]
            is_one_off = exchange.clients == "all" and phases.count(exchange.phase) == 1
            for_good = is_one_off or exchange.clients == "new"
            self.attendance.note(exchange, missing, for_good=for_good)

    # Resume points.

    def snapshot(self) -> Bundle:
        """Return what `restore` needs. Clients keep their matching states until the next call."""
        self._resumable_tags = dict(self.tags)
        bookkeeping = {"fedbench.run": self.run_id, "fedbench.tags": json.dumps(self.tags)}
        bookkeeping["fedbench.absences"] = json.dumps(self.attendance.absences)
        if self.harder.rejected:
            bookkeeping["fedbench.rejected"] = str(self.harder.rejected)
        return Bundle({**self.state.scalars, **bookkeeping}, **self.state.groups)

    def restore(self, snapshot: Bundle) -> None:
        """Return to the state in which `snapshot` was taken."""
        self.state = Bundle(snapshot.scalars, **snapshot.groups)
        self.run_id = str(self.state.scalars.pop("fedbench.run"))
        tags = json.loads(str(self.state.scalars.pop("fedbench.tags")))
        self.tags = {int(k): tag for k, tag in tags.items()}
        self._resumable_tags = dict(self.tags)
        self.attendance.absences = json.loads(str(self.state.scalars.pop("fedbench.absences")))
        self.harder.rejected = int(self.state.scalars.pop("fedbench.rejected", 0))

    # Flower's side.

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Wait for all clients, learn their ids, and return the initial weights."""
        options, everyone = self.options, self.num_clients + self.options.new_clients
        # A plain client could be neither an attacker nor a new client.
        plain = self.accepts_plain_clients and not (options.attackers or options.new_clients)
        self.roster = Roster(client_manager, everyone, plain=plain)
        self.target = self.roster.target
        check_harder_settings(self)
        if options.attackers and not (options.attacks_updates or self.is_simulated):
            raise InputError("--attack label_flip works only in fedbench's own runtimes")
        attackers = choose_attackers(options.attackers, self.num_clients, options.seed, self.target)
        self.harder.attackers = attackers
        # The number of a client's samples is among what differential privacy protects.
        self._every_size = [
            1 if options.is_private else int(own.get("num_samples", 0))
            for _, own in sorted(self.roster.properties.items())
        ]
        self.train_sizes = self._every_size[: self.num_clients]
        if not self.roster.plain:
            self.roster.require_frozen(getattr(self._lean, "frozen_checksum", None))
        elif self._lean is not self._whole:  # Plain clients exchange the whole state dict.
            self.state = self.initial_state(self._whole)
        if self.needs_target and self.target is None:
            raise InputError(f"{type(self).__name__} needs one client whose data `is_target`")
        return self._model_parameters()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the messages that start this round's exchange."""
        exchange = self.exchange(server_round)
        stragglers, drops = self._stragglers_in(exchange), self.options.straggler_policy == "drop"
        calls, addressees = [], self.addressees(exchange)
        if self.privacy_mechanism and exchange.is_training_round and not addressees:
            self.aggregate_fit(server_round, [], [])  # It must add noise, and Flower would skip it.
        for node, download, config in self.instructions(exchange, addressees):
            client_id = self.roster.id_of(node)
            config |= self.harder.orders(client_id)
            if client_id in stragglers:
                config[Key.WORK] = stragglers[client_id]
            elif drops and self.options.client_drop_rate and client_id != self.target:
                config[Key.DROPPED] = self.stragglers.times_before(exchange.step)[client_id]
            config[Key.SAVE] = f"{self.run_id}-{server_round}"
            config[Key.KEEP] = self._resumable_tags.get(client_id, "")
            calls.append((node, FitIns(download, config)))
        return calls

    def aggregate_fit(
        self, server_round: int, results: Results[FitRes], failures: Failures[FitRes]
    ) -> tuple[Parameters, dict[str, Scalar]]:
        """Pass the replies to `after_<phase>` in client order, and accept the clients' states."""
        exchange = self.exchange(server_round)
        ordered = self.in_client_order(exchange, results, failures)
        uniform = self.options.weighting == "uniform"
        names = tuple(self.state["model"]) if self.roster.plain else None
        replies = [Reply(client_id, result, uniform, names) for client_id, result in ordered]
        if exchange.clients != "new":
            check_shapes(replies, self.state, exchange)
            replies = self.harder.accepted(replies)
            self._aggregate_under_layers(exchange, replies, asked=len(ordered))
        for reply in replies:
            if Key.SAVE in reply.result.metrics:
                self.tags[reply.client_id] = str(reply.result.metrics[Key.SAVE])
        return self._model_parameters(), {}

    def _aggregate_under_layers(self, exchange: Exchange, replies: list[Reply], asked: int) -> None:
        """Let the method aggregate what the harder settings have made of the replies."""
        seen = replies
        if self.privacy_mechanism and exchange.phase == TRAIN:
            start = self.download(exchange, 0)["model"]
            seen = self.harder.noisy_means(self.privacy_mechanism, replies, start, exchange.step)
        elif self.privacy_mechanism:
            seen = []
            for reply in replies:
                require_covered(reply)
        elif asked and not replies:
            if exchange.phase == TRAIN:  # The model stays as it is.
                return
            raise RoundError(exchange, "every client", "its reply is not finite")
        elif self.harder.changes_models(exchange, replies):
            attacked = self.harder.attacked(replies)
            seen = self.harder.combined(attacked, asked, skips_idle=self.skips_idle)
        try:
            with self.privacy_mechanism.sealed() if self.privacy_mechanism else nullcontext():
                getattr(self, f"after_{exchange.phase}")(seen)
            if name := not_finite(self.state):
                raise RoundError(exchange, "the server", f"its {name} is not finite")
        except Exception:
            # Only now look for a culprit: a pass over every reply costs as much as the average.
            for reply in replies:
                if name := not_finite(reply.upload):
                    culprit = f"client {reply.client_id}"
                    raise RoundError(exchange, culprit, f"its {name} is not finite") from None
            raise

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Ask no client to evaluate, which is the job of `EvaluationStrategy`."""
        return []

    def aggregate_evaluate(
        self, server_round: int, results: Results[EvaluateRes], failures: Failures[EvaluateRes]
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Return no metrics, since no client was asked to evaluate."""
        return None, {}

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Return no metrics, since the server has no data."""
        return None

    def _model_parameters(self) -> Parameters:
        return ArrayParameters.of(list(self.state["model"].values()))
