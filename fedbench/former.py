"""The defaults that the first release had, which the runs that it stored keep.

Such a run is known by a config.json without `method_revision`. Asked for with the command that
began it, it is still the same run: finished if it was, and otherwise resumed as it began.
"""

from collections.abc import Mapping
from typing import Any

from fedbench.clients.adapting import AdaptingClient
from fedbench.clients.fedda import FedDAClient
from fedbench.clients.feddwa import FedDWAClient
from fedbench.clients.fedfa import FedFAClient
from fedbench.clients.moon import MOONClient
from fedbench.clients.sasp import SASPClient
from fedbench.clients.stepping import SteppingClient
from fedbench.clients.targetonly import TargetOnlyClient
from fedbench.data.settings import Setting
from fedbench.job import Job
from fedbench.storage.run_folder import UNRECORDED

_SHORT_BATCH_KEPT = {"drop_last": False, "optimizer_state": "reset"}
_ADAPTING = _SHORT_BATCH_KEPT | {
    **{"batch_size": 64, "local_learning_rate": 0.01},
    **{"target_batch_size": 16, "target_learning_rate": 0.001},
}
#: For the methods whose client derives from each class. A later entry overrides an earlier one.
_DEFAULTS: dict[type, Mapping[str, Any]] = {
    object: {"drop_last": True, "optimizer_state": "keep", **UNRECORDED},
    FedFAClient: _SHORT_BATCH_KEPT,
    SteppingClient: _SHORT_BATCH_KEPT,
    MOONClient: {"momentum": 0.9},
    AdaptingClient: _ADAPTING,
    TargetOnlyClient: _ADAPTING,
    FedDWAClient: {"local_learning_rate": 0.1, "target_learning_rate": 0.01},
    FedDAClient: {"local_learning_rate": 0.001, "target_learning_rate": 0.0001},
    SASPClient: {"sasp_prior": True},
}


def former_defaults(job: Job, setting: Setting | None) -> dict[str, Any]:
    """Return what the first release took for this job's options, where no flag gave them."""
    former: dict[str, Any] = {}
    for kind, defaults in _DEFAULTS.items():
        if issubclass(job.method.client, kind):
            former |= defaults
    of_the_setting = setting.defaults_for(job.method.__name__) if setting else {}
    for name in ("drop_last", "local_learning_rate"):  # Its rate held for every optimizer.
        if name in of_the_setting:
            former[name] = of_the_setting[name]
    taken = job.values()
    return {name: value for name, value in former.items() if name in taken}


def changed_defaults(job: Job, setting: Setting | None) -> dict[str, Any]:
    """Return those of them that the job leaves to a default, and that have changed since."""
    former, now = former_defaults(job, setting), job.values()
    return {name: v for name, v in former.items() if name not in job.chosen and now[name] != v}


def kept_defaults(job: Job, setting: Setting | None, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changed defaults that the run with the config.json `stored` began under."""
    if "format_version" not in stored or "method_revision" in stored:
        return {}
    had = {**UNRECORDED, **stored}
    return {name: v for name, v in changed_defaults(job, setting).items() if had.get(name) == v}
