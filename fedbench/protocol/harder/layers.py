"""What the harder settings do to a round's replies, before the method's server sees them.

A method knows nothing of this. Under a robust rule, each reply's model is replaced by the rule's
aggregate, so any mean of the replies gives that aggregate. Under differential privacy, the method
gets made-up replies that all hold the noisy mean, and never sees a true one.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from flwr.common import Code, FitRes, Status
from torch import nn

from fedbench.core.errors import listing
from fedbench.core.messages import TRAIN, Arrays, Bundle, Key, MistakeError, Scalar
from fedbench.protocol.exchange import Exchange
from fedbench.protocol.harder import attacks, robust
from fedbench.protocol.harder.options import HarderOptions
from fedbench.protocol.harder.privacy import Mechanism
from fedbench.protocol.harder.vectors import is_running_variance, tied_names
from fedbench.protocol.parameters import ArrayParameters
from fedbench.protocol.replies import Reply, not_finite

#: Without attackers to go by, a robust rule allows for this share of them.
ASSUMED_SHARE = 0.2


class Layers:
    """The attackers, the robust rule and the privacy mechanism of one run.

    Args:
        options: which of them there are.
        model: the model that is exchanged.
        num_clients: the number of clients that train.
    """

    def __init__(self, options: HarderOptions, model: nn.Module, num_clients: int) -> None:
        self._options, self._num_clients = options, num_clients
        self._tied = tied_names(model)
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        #: The ids of the clients that join after training.
        self.new_clients: Sequence[int] = range(num_clients, num_clients + options.new_clients)
        #: The attackers' ids. They are known once the clients have connected.
        self.attackers: set[int] = set()
        #: How many replies have been left out because they were not finite, or malformed.
        self.rejected = 0

    def assumed_attackers(self, replies: int) -> int:
        """Return how many of so many replies a robust rule allows to be attacks."""
        options = self._options
        if options.assumed_attackers is not None:
            return options.assumed_attackers
        if options.attackers:
            return -(-options.attackers * replies // self._num_clients)
        return max(1, math.floor(ASSUMED_SHARE * replies))

    def orders(self, client_id: int) -> dict[str, Scalar]:
        """Return what a client's message must say besides the method's download."""
        options, orders = self._options, dict[str, Scalar]()
        if client_id in self.new_clients:
            return {Key.JOINS: options.new_client_epochs}
        if options.rejects_replies:
            orders[Key.MAY_DIVERGE] = True
        if client_id in self.attackers and options.attack in ("sign_flip", "gaussian"):
            orders |= {Key.ATTACK: options.attack, Key.ATTACK_SCALE: options.attack_scale}
        return orders

    def accepted(self, replies: list[Reply]) -> list[Reply]:
        """Leave out and count the replies that no aggregate could use, if the run allows that."""
        if not self._options.rejects_replies:
            return replies
        usable = [*filter(_is_usable, replies)]
        if self._options.is_robust and usable:
            # An attacker must not decide which arrays the rule sees, nor what types they have.
            forms = [*map(_form, usable)]
            usual = statistics.mode(forms)
            usable = [reply for reply, form in zip(usable, forms, strict=True) if form == usual]
        self.rejected += len(replies) - len(usable)
        return usable

    def changes_models(self, exchange: Exchange, replies: list[Reply]) -> bool:
        """Whether an attack or a robust rule acts on these replies. In training, it must."""
        if not (self._options.attacks_updates or self._options.is_robust) or not replies:
            return False
        without = [reply.client_id for reply in replies if "model" not in reply.upload]
        if without and exchange.phase == TRAIN:
            raise MistakeError(
                "--aggregator and --attack act on the group `model` of a reply, and client "
                f"{without[0]} sends none"
            )
        return not without

    def attacked(self, replies: list[Reply]) -> list[Reply]:
        """Carry out the one attack that needs the honest replies. The others are the clients'."""
        honest = [reply for reply in replies if reply.client_id not in self.attackers]
        if self._options.attack != "alie" or not 0 < len(honest) < len(replies):
            return replies
        z = attacks.alie_deviations(len(replies) - len(honest), len(replies))
        model = attacks.alie(honest, self._options.attack_scale * z, self._tied)
        return [replace(r, model=model) if r.client_id in self.attackers else r for r in replies]

    def combined(self, replies: list[Reply], asked: int, *, skips_idle: bool) -> list[Reply]:
        """Put the robust rule's aggregate into every reply. `asked` includes the rejected ones."""
        counted = [r for r in replies if r.result.metrics.get(Key.STEPS, 1) or not skips_idle]
        if not self._options.is_robust or not counted:
            return replies
        attackers = self.assumed_attackers(asked) - (asked - len(replies))
        model = robust.combine(self._options.aggregator, counted, attackers, self._tied)
        return [replace(reply, model=model, is_combined=True) for reply in replies]

    def noisy_means(
        self, mechanism: Mechanism, replies: list[Reply], start: Arrays, step: int
    ) -> list[Reply]:
        """Return as many equal replies as a round has on average. Buffers stay as in `start`."""
        weights = {name: array for name, array in start.items() if name not in self._buffers}
        models = (self._covered_model(reply, start) for reply in replies)
        model = start | mechanism.release(weights, models, step, self._tied)
        arrays, scalars = Bundle({Key.STEPS: 1}, model=model).pack()
        result = FitRes(Status(Code.OK, ""), ArrayParameters.of(arrays), 1, scalars)
        return [Reply(-1, result, is_combined=True)] * max(1, round(mechanism.expected_clients))

    def _covered_model(self, reply: Reply, start: Arrays) -> Arrays:
        require_covered(reply, "model")
        model = reply.upload["model"]
        if differing := sorted(model.keys() ^ start.keys()):
            raise MistakeError(
                "--dp_clip needs clients that send back the arrays of their download's `model`, "
                f"and the two differ in {listing(differing)}"
            )
        buffers = sorted(self._buffers & start.keys())
        if changed := [name for name in buffers if not np.array_equal(model[name], start[name])]:
            raise MistakeError(
                f"--dp_clip: training changes the buffer {listing(changed)}, which is then a "
                "statistic of a client's data. Use a model without such buffers."
            )
        return model


def require_covered(reply: Reply, *covered: str) -> None:
    """Refuse a reply with anything in it but the `covered` groups and fedbench's own scalars."""
    upload = reply.upload
    others = [group for group, arrays in upload.groups.items() if arrays and group not in covered]
    others += [key for key in upload.scalars if key != Key.STEPS and not key.startswith(Key.OURS)]
    if others:
        raise MistakeError(
            f"--dp_clip: the clients also send {listing(map(repr, others))}, which the privacy "
            "guarantee would not cover"
        )


def _form(reply: Reply) -> frozenset[object]:
    model = reply.upload.groups.get("model", {})
    return frozenset((name, array.shape, array.dtype) for name, array in model.items())


def _is_usable(reply: Reply) -> bool:
    upload = reply.upload
    if Key.MAY_DIVERGE in upload.scalars:
        return False
    model = upload.groups.get("model", {})
    negative = any((model[name] < 0).any() for name in filter(is_running_variance, model))
    return not (negative or not_finite(upload))
