"""A node for a stock Flower `Server`: a random id, a new client for each message, real bytes."""

import threading
import uuid

from flwr.server.client_proxy import ClientProxy

_ONE_AT_A_TIME = threading.Lock()


def _forward(method):
    def call(self, ins, timeout, group_id):
        with _ONE_AT_A_TIME:
            return getattr(self.build().to_client(), method)(ins)

    return call


class StockProxy(ClientProxy):
    def __init__(self, build):
        super().__init__(uuid.uuid4().hex)
        self.build = build

    get_properties = _forward("get_properties")
    get_parameters = _forward("get_parameters")
    fit = _forward("fit")
    evaluate = _forward("evaluate")
    reconnect = _forward("reconnect")
