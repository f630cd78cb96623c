"""What every method's client shares: phases, private state, randomness, training and scoring."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from flwr.client import NumPyClient
from torch import Tensor, nn

from fedbench.config import Options, option, options_class
from fedbench.data.samples import ClientData, Samples
from fedbench.errors import InputError, RunError
from fedbench.messages import Array, Bundle, Key, Scalar
from fedbench.models.model import Model, smallest_batch
from fedbench.predictor import Heads, score
from fedbench.randomness import derive_seed, seeded
from fedbench.state import PrivateState, Stateful, StateStore
from fedbench.storage.bundles import FolderStore
from fedbench.training.batches import Resident, cut
from fedbench.training.loop import Loss, descend
from fedbench.training.sgd import SGD
from fedbench.training.workspace import Workspace

T = TypeVar("T", bound=Stateful)


class ClientOptions(Options):
    """Local training."""

    local_epochs: int = option(1, "passes over the client's data in a round", "-ls", ge=1)
    batch_size: int = option(10, "samples in a training step", "-lbs", ge=1)
    local_learning_rate: float = option(0.005, "the rate of SGD", "-lr", ge=0)
    momentum: float = option(0.0, "the momentum of SGD", "-mom", ge=0, lt=1)
    weight_decay: float = option(0.0, "decay of every parameter", "-wd", ge=0)
    learning_rate_decay: bool = option(
        False, "lower a client's rate after each round that it trains in", "-ld"
    )
    learning_rate_decay_gamma: float = option(0.99, "the factor of that decay", "-ldg", gt=0)
    optimizer_state: Literal["keep", "reset"] = option(
        "keep", "whether a client's momentum carries over to its next round"
    )
    drop_last: bool = option(True, "leave out the incomplete last batch of a pass")

    def shortest_batch(self, model: nn.Module) -> int:
        """Return the fewest samples that make a training step."""
        if self.batch_size < smallest_batch(model):
            raise InputError("--batch_size 1: BatchNorm cannot train on one sample; use 2 or more")
        return self.batch_size if self.drop_last else smallest_batch(model)


class Client(NumPyClient):
    """The client half of a method.

    A subclass answers each phase `p` of its strategy in a method `on_p(download) -> upload`, and
    says how it predicts in `predictor`. Flower may build a new client for every message, so
    whatever must outlive one is declared with `@private`.

    Args:
        client_id: this client's number, from 0.
        model: the initial model, on the device to compute on. It is copied, never changed.
        data: this client's samples.
        store: where private state is kept; by default, files in this folder.
        **options: the fields of the class's `options`.
    """

    #: What is scored, in a few words for the results.
    predicts_with: ClassVar[str]
    options: ClientOptions

    def __init__(
        self,
        client_id: int,
        model: Model | Workspace,
        data: ClientData,
        *,
        store: StateStore | str | os.PathLike[str] = "fedbench-state",
        **options: Any,
    ) -> None:
        self.client_id, self.data = client_id, data
        self.options = options_class(type(self)).parse(options)  # type: ignore[assignment]
        self._workspace = model if isinstance(model, Workspace) else Workspace(model)
        self._store = FolderStore(Path(store)) if isinstance(store, str | os.PathLike) else store
        self.model, self.initial_model = self._workspace.model, self._workspace.initial
        self.device = self._workspace.device
        self.num_classes = self.model.head.out_features
        #: n_c: this client's training samples of each class, on the device.
        self.class_counts = torch.tensor(data.train.label_counts(self.num_classes)).to(self.device)
        self._shortest_batch = self.options.shortest_batch(self.model)

    # What a method defines.

    def predictor(self, download: Bundle) -> Heads:
        """Put this client's backbone into `self.model`, and return the heads over it."""
        raise NotImplementedError

    # What a method uses.

    @property
    def step(self) -> int:
        """The training round t, from 0."""
        return int(self._orders[Key.STEP])

    def generator(self, purpose: str) -> torch.Generator:
        """Return this message's CPU generator for `purpose`; no other draws can affect it."""
        if purpose not in self._generators:
            self._generators[purpose] = torch.Generator().manual_seed(self._seed(purpose))
        return self._generators[purpose]

    def batches(self) -> Sequence[Tensor]:
        """Return the indices of one pass over a fresh shuffle of the training samples."""
        order = torch.randperm(len(self.data.train), generator=self.generator("shuffle"))
        return cut(order.to(self.device), self.options.batch_size, self._shortest_batch)

    def sgd(self, name: str, trained: nn.Module) -> SGD:
        """Return the optimizer `name` for this round, with its momentum and its decayed rate."""
        options, rate = self.options, self.options.local_learning_rate
        if options.learning_rate_decay:
            rounds = self._state.keep(f"{name}.rounds", lambda: torch.tensor(0))
            rate *= options.learning_rate_decay_gamma ** int(rounds)
            rounds += 1
        optimizer = SGD(trained.parameters(), rate, options.momentum, options.weight_decay)
        if options.momentum and options.optimizer_state == "keep":
            return self._state.keep(f"{name}.momentum", lambda: optimizer)
        return optimizer

    def train(self, loss: Loss, optimizer: SGD, epochs: int) -> None:
        """Minimise `loss(x, y)` over `epochs` passes, with the model in training mode."""
        self.model.train()
        data = Resident(self.data.train, self.device, self._workspace.dtype)
        descend(loss, optimizer, data, (self.batches() for _ in range(epochs)))

    def features(self, samples: Samples) -> Tensor:
        """Return the evaluation-mode features [n, d] of `samples` under the present backbone."""
        return self._workspace.extractor()(samples)

    # Flower's side.

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        """Tell the server who this is: Flower's own node ids are random."""
        cuda = self.device.type == "cuda"
        return {
            "client_id": self.client_id,
            "num_samples": len(self.data.train),
            "device": self.device.type,
            "gpu": torch.cuda.get_device_name(self.device) if cuda else "",
        }

    def fit(
        self, parameters: list[Array], config: dict[str, Scalar]
    ) -> tuple[list[Array], int, dict[str, Scalar]]:
        """Answer one exchange, and save the new private state under the server's tag."""
        download = Bundle.unpack(parameters, config)
        phase = str(config[Key.PHASE])
        if (handler := getattr(self, f"on_{phase}", None)) is None:
            raise RunError(f"{type(self).__name__} has no phase {phase!r}")
        with self._serving(download):
            arrays, scalars = handler(download).pack()
            if (state := self._state.updated()) is not None:
                keep = {str(config[Key.LOAD]), str(config[Key.KEEP])}
                self._store.save(self.client_id, str(config[Key.SAVE]), state, keep)
                scalars[Key.SAVE] = config[Key.SAVE]
        return arrays, len(self.data.train), scalars

    def evaluate(
        self, parameters: list[Array], config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score the predictor: the training loss, and per-class counts. No state changes."""
        download = Bundle.unpack(parameters, config)
        with self._serving(download):
            self.model.eval()
            heads = self.predictor(download)
            loss, counts = score(heads, self._workspace.extractor(), self.data, self.num_classes)
        # Flower lets `evaluate` return no arrays.
        rows: dict[str, Scalar] = {key: row.astype("<i8").tobytes() for key, row in counts.items()}
        return loss, len(self.data.train), rows

    @contextmanager
    def _serving(self, download: Bundle) -> Iterator[None]:
        self._orders = download.scalars
        tag = str(self._orders[Key.LOAD])
        self._state = PrivateState(
            lambda: self._store.load(self.client_id, tag) if tag else Bundle()
        )
        self._generators: dict[str, torch.Generator] = {}
        with seeded(self._seed("global"), self.device):
            yield

    def _seed(self, purpose: str) -> int:
        seed, phase = int(self._orders[Key.SEED]), self._orders[Key.PHASE]
        return derive_seed(seed, f"{phase!s}/{purpose}", self.step, self.client_id)


class private(Generic[T]):  # noqa: N801 (a decorator, like `property`)
    """Declare a module or tensor as a client's own state.

    The decorated method makes its first value, and its random draws depend on the seed and the
    client alone. Change it in place; it carries over once the server accepts the reply.
    """

    def __init__(self, initial: Callable[[Any], T]) -> None:
        self._initial, self._name = initial, initial.__name__
        self.__doc__ = initial.__doc__

    def __get__(self, client: Client | None, owner: type) -> T:
        if client is None:
            return self  # type: ignore[return-value]

        def first_value() -> T:
            seed = derive_seed(int(client._orders[Key.SEED]), self._name, 0, client.client_id)
            with seeded(seed, client.device):
                return self._initial(client)

        return client._state.keep(self._name, first_value)

    def __set__(self, client: Client, value: T) -> None:
        # `self.x += 1` assigns the same object; any other would be lost with the client.
        if value is not self.__get__(client, type(client)):
            raise AttributeError(f"{self._name} is private state: change it in place")
