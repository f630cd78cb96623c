"""A method in one file: momentum on the server, and clients that stay near their own past.

fedbench run --algorithm my_method:Steady --pull 0.1 --server_momentum 0.5
fedbench check my_method:Steady
"""

import copy

import numpy as np

from fedbench import Bundle, option
from fedbench.clients import ClientOptions, FedAvgClient, private
from fedbench.strategies import FedAvg, StrategyOptions, average


class SteadyClientOptions(ClientOptions):
    """Each option becomes a flag. `search` is the range that `fedbench tune` tries."""

    pull: float = option(0.01, "the weight of the distance", ge=0, search=(1e-3, 1.0))


class SteadyClient(FedAvgClient):
    """Minimises CE + pull · ‖W − W_previous‖², where W is the head's weight."""

    options: SteadyClientOptions

    @private
    def previous(self):
        """The head as this client last trained it. It outlives the round, and never leaves."""
        return copy.deepcopy(self.initial_model.head).requires_grad_(False)

    def loss(self, x, y):
        distance = (self.model.head.weight - self.previous.weight).square().sum()
        return super().loss(x, y) + self.options.pull * distance

    def local_update(self, download):
        super().local_update(download)
        self.previous.load_state_dict(self.model.head.state_dict())


class SteadyOptions(StrategyOptions):
    server_momentum: float = option(0.3, "β", ge=0, lt=1)


class Steady(FedAvg):
    """v ← β v + (mean − w) and w ← w + v, for the head. The backbone is averaged."""

    client = SteadyClient
    options: SteadyOptions

    def download(self, exchange, client_id):
        return Bundle(model=self.state["model"])  # By default, the whole `state` would travel.

    def after_train(self, replies):
        old, new = self.state["model"], average(replies, "model")
        velocity = dict(self.state.groups.get("velocity", {}))
        for name in ("head.weight", "head.bias"):
            kept = self.options.server_momentum * velocity.get(name, np.float32(0))
            velocity[name] = kept + new[name] - old[name]
            new[name] = old[name] + velocity[name]
        self.state["model"], self.state["velocity"] = new, velocity  # `state` is all that resumes.
