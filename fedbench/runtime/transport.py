"""How messages reach clients. The server sees Flower's `ClientProxy` in every case."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from flwr import common
from flwr.common import Parameters
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from fedbench.errors import RunError
from fedbench.files import sync
from fedbench.messages import Scalar
from fedbench.parameters import ArrayParameters, arrays_of
from fedbench.runtime.capacity import Share
from fedbench.runtime.experiment import Experiment
from fedbench.runtime.worker import Worker
from fedbench.storage.bundles import FolderStore

_OK = common.Status(common.Code.OK, "")
_NOTHING = ArrayParameters.of([])


class AbsentError(RunError):
    """A node has stayed away."""


class Transport:
    """Flower's own messages. Its simulated nodes keep their states in the run's folder."""

    #: Whether replies wait outside the server's own memory.
    stores_replies = False

    def __init__(self, manager: ClientManager, concurrency: int) -> None:
        self.manager = manager
        #: How many messages to have under way at once.
        self.concurrency = concurrency

    def provenance(self) -> dict[str, Any]:
        """Return what config.json should say of the machines that compute."""
        return {}

    def begin(self, run_id: str) -> None:
        """Note which run the coming exchanges belong to."""

    def commit(self, tags: Mapping[int, str]) -> None:
        """Note that an exchange is over, and that these are the accepted states."""

    def persist(self, tags: Mapping[int, str], store: FolderStore) -> None:
        """See to it that these states survive a power cut."""
        for client_id, tag in tags.items():
            sync(store.path(client_id, tag))

    def announce_predictors(self, facts: Mapping[str, Any]) -> None:
        """Note what a file of predictors must know of the run, before they are asked for."""


class DirectTransport(Transport, ABC):
    """Calls `NumPyClient` methods with arrays as arrays, through one proxy a client."""

    def __init__(self, num_clients: int, concurrency: int) -> None:
        super().__init__(SimpleClientManager(), concurrency)
        for client_id in range(num_clients):
            self.manager.register(_Proxy(client_id, self))

    @abstractmethod
    def call(
        self, method: str, client_id: int, parameters: Parameters, config: dict[str, Scalar]
    ) -> Any:
        """Return what the client's `method` returns, with `fit`'s arrays as `Parameters`."""


class InlineTransport(DirectTransport):
    """Runs every client in this process: one after another, or on the lanes of a GPU."""

    def __init__(self, experiment: Experiment, device: str, gpu_share: float = 1.0) -> None:
        self._worker = Worker(experiment, device, Share.of(experiment, gpu=gpu_share))
        self._store = experiment.folder.client_states
        super().__init__(experiment.federation.manifest.num_clients, self._worker.start())

    def call(
        self, method: str, client_id: int, parameters: Parameters, config: dict[str, Scalar]
    ) -> Any:
        """Call the client here. It gets read-only views, as it would from Ray."""
        arrays = [array.view() for array in arrays_of(parameters)]
        for array in arrays:
            array.flags.writeable = False
        answer = self._worker.answer(method, client_id, self._store, arrays, config)
        return (ArrayParameters.of(answer[0]), *answer[1:]) if method == "fit" else answer

    def close(self) -> None:
        """End the worker's lanes."""
        self._worker.close()


class _Proxy(ClientProxy):
    def __init__(self, client_id: int, transport: DirectTransport) -> None:
        super().__init__(str(client_id))
        self.node_id, self._transport = client_id, transport

    def get_properties(
        self, ins: common.GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> common.GetPropertiesRes:
        answer = self._transport.call("get_properties", self.node_id, _NOTHING, ins.config)
        return common.GetPropertiesRes(_OK, answer)

    def fit(self, ins: common.FitIns, timeout: float | None, group_id: int | None) -> common.FitRes:
        answer = self._transport.call("fit", self.node_id, ins.parameters, ins.config)
        return common.FitRes(_OK, *answer)

    def evaluate(
        self, ins: common.EvaluateIns, timeout: float | None, group_id: int | None
    ) -> common.EvaluateRes:
        answer = self._transport.call("evaluate", self.node_id, ins.parameters, ins.config)
        return common.EvaluateRes(_OK, *answer)

    def get_parameters(
        self, ins: common.GetParametersIns, timeout: float | None, group_id: int | None
    ) -> common.GetParametersRes:
        status = common.Status(common.Code.GET_PARAMETERS_NOT_IMPLEMENTED, "the server has them")
        return common.GetParametersRes(status, _NOTHING)

    def reconnect(
        self, ins: common.ReconnectIns, timeout: float | None, group_id: int | None
    ) -> common.DisconnectRes:
        return common.DisconnectRes(reason="")
