"""Which of a run's options have no effect, given its other options and its data.

Such an option never labels a report's row and never makes a run `changed`, and a user who gives
one is told. The rules read only what config.json holds, so they also apply to stored runs. Calling
an option idle by mistake would average two experiments, so a rule that depends on what a method's
code reads is applied to the built-in methods alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any

#: The methods that come with fedbench. One that a user adds to strategies/ is still the user's.
SHIPPED = {
    *("BTFL", "CCVR", "Centralized", "Fed3R", "FedAvg", "FedAvgFT", "FedCGS", "FedCOF", "FedDA"),
    *("FedDAF", "FedDWA", "FedDrPlus", "FedETF", "FedFA", "FedGP", "FedGRC", "FedLC", "FedLog"),
    *("FedNCM", "FedNova", "FedProx", "FedROD", "FedRep", "FedTHE", "FedVLS", "FedYoYo", "GHLDA"),
    *("HPFL", "Local", "MOON", "SASP", "SCAFFOLD", "TargetOnly", "pFedFDA", "pFedGM"),
}
#: The options of local training.
TRAINING = (
    *("local_epochs", "batch_size", "optimizer", "local_learning_rate", "momentum", "weight_decay"),
    *("learning_rate_decay", "learning_rate_decay_gamma", "optimizer_state", "drop_last"),
    *("min_batch_size", "augment", "target_batch_size", "target_learning_rate", "same_initial"),
)
_SAMPLING = ("join_ratio", "clients_per_round", "client_drop_rate", "straggler_policy")
_OF_THE_TARGET = {"target_batch_size": "batch_size", "target_learning_rate": "local_learning_rate"}
#: What a built-in method never reads.
_UNREAD = {
    **dict.fromkeys(("FedRep", "FedAvgFT", "FedDAF", "FedDWA", "Local"), ("weighting",)),
    **dict.fromkeys(("FedNCM", "Fed3R", "FedCGS", "FedCOF", "GHLDA"), ("head_seed",)),
    "Centralized": (*_SAMPLING, "weighting"),
    "TargetOnly": (*_SAMPLING, "weighting", "augment"),
    "FedGRC": ("grc_feature_batch_size",),
    "SASP": ("grc_feature_batch_size", "head_seed"),
    "HPFL": ("hpfl_feature_batch_size", "head_seed"),
    "FedLog": (
        *("optimizer", "optimizer_state", "momentum", "weight_decay", "same_initial", "weighting"),
        *("local_learning_rate", "target_learning_rate", "learning_rate_decay"),
        *("learning_rate_decay_gamma", "flog_stat_batch_size"),
    ),
}
#: (a method, one of its options, a value): the options that this value switches off.
_SWITCHES: dict[tuple[str, str, Any], tuple[str, ...]] = {
    ("MOON", "loss", "l2norm"): ("temperature", "model_buffer_size"),
    ("MOON", "mu", 0): ("temperature", "model_buffer_size"),
    ("FedGRC", "cgrl_lambda_dir", 0): ("cgrl_beta", "cgrl_temperature"),
    ("FedGRC", "cgrl_lambda_rad", 0): ("cgrl_rmin", "cgrl_radial_eta"),
    ("pFedFDA", "local_beta", True): ("single_beta",),
    ("FedYoYo", "yoyo_kd_weight", 0): ("yoyo_kd_temp", "yoyo_warmup"),
    ("FedETF", "etf_personalization_rounds", 0): (
        *("etf_personalization_inner_steps", "etf_proto_lr", "etf_proj_lr"),
    ),
}
_Rule = tuple[str, tuple[str, ...]]


def idle_options(config: Mapping[str, Any]) -> dict[str, str]:
    """Return each option without effect, and what has no use for it, as in "--optimizer adam"."""
    idle: dict[str, str] = {}
    for who, names in (*_of_the_method(config), *_of_any_run(config)):
        for name in names:
            idle.setdefault(name, who)
    return idle


def builtin_name(config: Mapping[str, Any]) -> str:
    """Return the name of a run's method if it is a built-in one, and otherwise ""."""
    home = str(config.get("algorithm_class", "fedbench.strategies"))
    name = str(config["algorithm"])
    return name if home.startswith("fedbench.strategies") and name in SHIPPED else ""


def _of_the_method(config: Mapping[str, Any]) -> Iterator[_Rule]:
    get, method = config.get, builtin_name(config)
    if not method:
        declared = get("plugin_ignores")
        yield "this method", tuple(map(str, declared)) if isinstance(declared, list) else ()
        return
    if get("backbone_source"):
        yield f"{method}, which is fitted on a finished backbone,", (*TRAINING, "weighting")
    yield method, _UNREAD.get(method, ())
    if method not in ("FedROD", "FedTHE"):
        yield f"{method}, which has one predictor,", ("same_predictor",)
    if method == "TargetOnly":
        yield method, tuple(name for own, name in _OF_THE_TARGET.items() if get(own) is not None)
    for (owner, switch, value), names in _SWITCHES.items():
        if owner == method and get(switch) == value:
            yield f"--{switch} {str(value).lower()}", names
    if get("optimizer", "sgd") != "sgd" and method != "BTFL":  # Its personal head keeps SGD.
        yield f"--optimizer {get('optimizer')}", ("momentum",)
    if get("drop_last") and method != "pFedFDA":  # Its smallest clients keep their one batch.
        yield "--drop_last true", ("min_batch_size",)


def _of_any_run(config: Mapping[str, Any]) -> Iterator[_Rule]:
    get = config.get
    if get("backbone_source"):
        yield "a head on a finished backbone", ("rounds", *_SAMPLING)
    if get("model") != "mlp":
        yield f"--model {get('model')}", ("mlp_widths", "dropout_p")
    if not get("use_projection_head"):
        yield "a model without --use_projection_head", ("out_dim",)
    if get("has_batch_norm") is False:
        yield "a model without BatchNorm", ("min_batch_size",)
    if get("target") is None:
        yield "a federation without a target", tuple(_OF_THE_TARGET)
    if get("optimizer", "sgd") == "sgd" and not get("momentum"):
        yield "SGD without momentum", ("optimizer_state",)
    if not get("learning_rate_decay"):
        yield "a run without --learning_rate_decay", ("learning_rate_decay_gamma",)
    if not get("client_drop_rate"):
        yield "a run without --client_drop_rate", ("straggler_policy",)
    if get("clients_per_round"):
        yield "a run with --clients_per_round", ("join_ratio",)
    if get("idle_client_count") == 0:
        yield "a run in which every client takes a step", ("skip_idle",)
