"""Watch a user's method at work, for the mistakes that would raise no error, or an obscure one."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fedbench.clients.base import Client
from fedbench.core.errors import RunError, listing
from fedbench.core.messages import Array, Bundle, Key, MistakeError, Scalar
from fedbench.core.randomness import seeded
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.lineage import code_of, has_own_code, own_classes
from fedbench.experiment.mistakes import definition, inherited_names, names_in
from fedbench.models.frozen import StoredFeatures
from fedbench.models.heads import Head, Heads
from fedbench.protocol.parameters import ArrayParameters, arrays_of
from fedbench.protocol.replies import Reply
from fedbench.runtime.rehearsal.attributes import Attributes, PlacedError, digest
from fedbench.runtime.rehearsal.miniature import Miniature, read_only
from fedbench.runtime.worker import Answer, Kind
from fedbench.strategies.base import Strategy

DECLARE_INPUTS = (
    "With a frozen backbone, a client's inputs are the backbone's stored features. If it needs the "
    "samples themselves, set `changes_inputs = True` in its class."
)
#: What the methods of these names must return, and how to say so.
_RESULTS: dict[str, tuple[Any, str]] = {
    "on_": (Bundle, "a Bundle, such as `Bundle(model=weights_of(self.model))`"),
    "local_update": (Bundle | None, "a Bundle or None"),
    "predictor": (Heads, "Heads, such as `Heads(Affine.of(self.model.head))`"),
    "download": (Bundle, "a Bundle, such as `self.state`"),
    "readings": (dict, "a dict of numbers"),
}


class Findings(NamedTuple):
    """What has been noticed that does not stop a new run."""

    warnings: list[str]
    #: Those of the warnings that say why a resumed run would differ from an unbroken one.
    against_resuming: list[str]


class Watched(Miniature):
    """A miniature that checks what the method's functions return, change and leave unread."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        #: The class whose code is running, and the names of the members that are likely at work.
        self.at_work: tuple[type, tuple[str, ...]] = (experiment.job.method, ())
        self._attributes = Attributes(experiment.job.method)
        self._sent, self._read = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        self._lost: list[str] = []
        self._features: set[bytes] = set()
        self._phases = {exchange.phase for exchange in self.method.exchanges}
        self._last_client: Client | None = None
        self._repeated: set[tuple[Kind, str]] = set()
        _check_results(self.method, self._phases)
        for phase in self._phases:
            self._note_reading(phase)
        self._first_attributes = _described(self.method)

    def findings(self) -> Findings:
        """Return what has been noticed so far."""
        method = self.experiment.job.method
        unread = [
            f"{definition(method, f'after_{phase}')}: in a rehearsal it never read the group "
            f"{group!r}, which the clients send"
            for phase, groups in self._sent.items()
            for group in sorted(groups - self._read[phase])
        ]
        return Findings([*self._lost, *self._attributes.warnings(), *unread], self._lost)

    def train(self, server_round: int) -> None:
        """Carry out an exchange, after noting the state from which a resume would start it."""
        self.at_work = (type(self.method), ("download", "participants"))
        if has_own_code(type(self.method)):
            self._state_before = copy.deepcopy(self.method.state)
        super().train(server_round)

    def client(self, client_id: int) -> Client:
        """Build a client whose results and attributes are watched."""
        client = self._last_client = super().client(client_id)
        if self.experiment.blueprint.stores_features:
            data = client.data
            pooled = client.pooled() if client.pooled else None
            sets = filter(None, (data.train, data.test, data.global_test, data.validation, pooled))
            self._features |= {row.tobytes() for samples in sets for row in samples.x}
        _check_results(client, self._phases)
        self._attributes.watch(client)
        return client

    def answer(
        self, kind: Kind, client_id: int, arrays: list[Array], config: dict[str, Scalar]
    ) -> Answer:
        """Let a client answer, and check what it has done on the way."""
        job, phase, before = self.experiment.job, str(config[Key.PHASE]), self.at_work
        names = ("predictor", "receive") if kind == "evaluate" else (f"on_{phase}", "local_update")
        self.at_work = (job.method.client, (*names, "loss", "predictor"))
        digests = [*map(digest, arrays)]
        ask = partial(super().answer, kind, client_id, arrays, config)
        with nn.modules.module.register_module_forward_pre_hook(self._check_inputs):
            last = self._last_client
            if last and has_own_code(job.method.client) and (kind, phase) not in self._repeated:
                self._repeated.add((kind, phase))
                answer = _whatever_was_left(ask, last)
            else:
                answer = ask()
        if digests != [*map(digest, arrays)]:
            raise MistakeError(
                "it changes its download in place, which other clients share. Work on a copy, "
                "such as `self.tensor(array)`."
            )
        self._attributes.close(predicts=kind == "evaluate")
        if job.run.runtime == "ray":  # There, a reply is read-only too.
            answer = answer._replace(arrays=[*map(read_only, answer.arrays)])
        self.at_work = before
        return answer

    def _check_inputs(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(layer, StoredFeatures) and inputs:
            rows = inputs[0].detach().float().numpy()
            if any(row.any() and row.tobytes() not in self._features for row in rows):
                raise MistakeError(f"it changes the model's inputs. {DECLARE_INPUTS}")

    def aggregate(self, server_round: int, results: list[Any]) -> None:
        """Aggregate, and compare the outcome with that of a strategy that has just been resumed."""
        method, phase = self.method, self.method.exchange(server_round).phase
        name = f"after_{phase}"
        self.at_work = (type(method), (name, "fit_head", "aggregate"))
        # Only a strategy with an attribute that has changed can have anything to lose.
        now = _described(method)
        changed = [key for key, text in now.items() if self._first_attributes.get(key) != text]
        resumed = [self._resumed(server_round, results) for _ in (1, 2) if changed]
        with seeded(0):
            super().aggregate(server_round, results)
        method.state.pack()
        # Two resumed strategies differ from each other if the server draws unseeded numbers.
        if resumed and resumed[0] == resumed[1] != _contents(method.state) and not self._lost:
            names = listing(f"`self.{key}`" for key in changed)
            self._lost.append(
                f"{definition(type(method), name)}: it depends on {names} from an earlier "
                "exchange, which a resumed run would lose. Keep that in `self.state`."
            )

    def _resumed(self, server_round: int, results: list[Any]) -> object:
        """Return the state that a new strategy would reach from this one's `state` alone."""
        method, twin = self.method, self.experiment.strategy(self.model).strategy
        twin.initialize_parameters(self.manager)
        twin.state = copy.deepcopy(self._state_before)
        vars(twin)["participants"], twin.harder = method.participants, copy.copy(method.harder)
        copies = [(node, copy.copy(result)) for node, result in results]
        for _, result in copies:
            arrays = [array.copy() for array in arrays_of(result.parameters)]
            result.parameters = ArrayParameters.of(arrays)
        try:
            with seeded(0):
                twin.configure_fit(server_round, self.parameters, self.manager)
                twin.aggregate_fit(server_round, copies, [])
            return _contents(twin.state)
        except Exception as error:  # A user's code can raise anything.
            return type(error)

    def _note_reading(self, phase: str) -> None:
        """Give `after_<phase>` its replies in a form that notes which groups are read."""
        handler, read = getattr(self.method, f"after_{phase}", None), self._read[phase]
        if handler is None:
            return

        class Noting(Reply):
            @property
            def upload(self) -> Bundle:
                upload = super().upload
                upload.groups = _NotingGroups(upload.groups, read)
                return upload

        def after(replies: Sequence[Reply]) -> None:
            groups = (pair for reply in replies for pair in reply.upload.groups.items())
            self._sent[phase] |= {g for g, arrays in groups if any(map(np.size, arrays.values()))}
            before = _contents(self.method.state)
            result = handler([Noting(**vars(reply)) for reply in replies])
            if result is not None and _contents(self.method.state) == before:
                raise MistakeError("nothing reads what it returns: put that into `self.state`")

        vars(self.method)[f"after_{phase}"] = after


class _NotingGroups(dict[str, Any]):
    def __init__(self, groups: dict[str, Any], read: set[str]) -> None:
        super().__init__(groups)
        self._read = read

    def __getitem__(self, group: str) -> Any:
        self._read.add(group)
        return super().__getitem__(group)

    def get(self, group: str, default: Any = None) -> Any:
        self._read.add(group)
        return super().get(group, default)

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "keys", "copy", "pop"):
            self._read.update(self)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[str]:  # With this, `**groups` goes through `__getitem__` too.
        return super().__iter__()


def _whatever_was_left(ask: Callable[[], Answer], last: Client) -> Answer:
    """Return a client's answer, which must not depend on what the `last` one left in the model."""
    left, answer = copy.deepcopy(last.model.state_dict()), ask()

    def differs_from(weights: dict[str, Tensor]) -> bool:
        last.model.load_state_dict(weights)
        other = ask()
        return repr((other.loss, other.scalars, *map(digest, other.arrays))) != expected

    expected = repr((answer.loss, answer.scalars, *map(digest, answer.arrays)))
    # A client that draws unseeded numbers differs from the same weights too.
    if differs_from(last.initial_model.state_dict()) and not differs_from(left):
        raise MistakeError(
            "it uses the weights that another client has left in `self.model`. First load its own "
            "or the download's, as in `load_weights(self.model, weights)`."
        )
    return answer


def _check_results(half: Strategy | Client, phases: Collection[str]) -> None:
    """Make each of the user's methods in `_RESULTS` refuse to return anything else."""

    def checked(name: str, function: Callable[..., Any], kind: Any, wanted: str) -> Any:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            try:
                if not isinstance(result, kind):
                    raise MistakeError(f"it returns {_kind_of(result)}, and must return {wanted}")
                _check_contents(result)
            except RunError as error:
                raise PlacedError(f"{definition(type(half), name)}: {error}") from None
            return result

        return call

    own, ours = own_classes(type(half)), inherited_names(type(half))
    for name in {name for cls in own for name in code_of(cls)}:
        is_handler = isinstance(half, Client) and name in {f"on_{phase}" for phase in phases}
        if rule := _RESULTS.get("on_" if is_handler else name if name in ours else ""):
            vars(half)[name] = checked(name, getattr(half, name), *rule)


def _kind_of(value: object) -> str:
    return "None" if value is None else f"an object of type {type(value).__name__}"


def _check_contents(result: object) -> None:
    if isinstance(result, Bundle):
        result.pack()
    if isinstance(result, Heads) and not isinstance(result.local, Head):
        raise MistakeError(
            f"its Heads hold {_kind_of(result.local)}, and must hold a `Head`, such as "
            "`Affine.of(layer)`"
        )


def _contents(state: Bundle) -> object:
    arrays, scalars = state.pack()
    return [*map(digest, arrays)], repr(scalars)


def _described(strategy: Strategy) -> dict[str, str]:
    """Describe the attributes that the user's code mentions, so that a change of one shows."""
    members = (m for cls in own_classes(type(strategy)) for m in code_of(cls).values())
    names = {name for member in members for name in names_in(member)} - {"state"}
    return {name: _outline(value) for name, value in vars(strategy).items() if name in names}


def _outline(value: object) -> str:
    """Return a text that changes with the value, or with the state of an optimizer or generator."""
    if isinstance(value, nn.Module):
        return repr([float(tensor.double().sum()) for tensor in value.state_dict().values()])
    inner = getattr(getattr(value, "bit_generator", value), "state", None)
    return repr(value) + repr(inner)
