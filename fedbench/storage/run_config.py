"""What config.json says of a run's options: which of them affect its result, and which are unused.

config.json holds every method's flags, as the reference benchmark's does. So it also lists, in
`result_options`, the ones that decide the run's row in a report. An unused option, such as the
momentum under Adam, is not among them, and a resumed run may give it another value.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from fedbench.core.files import shipped_table

#: Who has no use for some options, such as "--optimizer adam", and their names. An empty first
#: part means that the run already does what they ask for, so that the user needs no warning.
Unused = tuple[str, tuple[str, ...]]

#: The entries of config.json that record facts about the run, rather than options.
RECORDED = {
    *("format_version", "run_dir", "save_eval_detail", "algorithm_class", "pretrained_sha256"),
    *("predictor", "two_predictors", "caveat", "shares_backbone"),
    *("backbone_source", "backbone_goal", "backbone_warning", "backbone_sha256"),
    *("data_path", "data_digest", "data_partition", "data_origin", "data_warning", "target"),
    *("fedbench_version", "python_version", "torch_version", "torchvision_version"),
    *("numpy_version", "flwr_version", "device_name", "cpu_kernels"),
    *("replay_used", "lanes_used", "replay_note"),
    *("scipy_version", "sklearn_version", "node_environments", "later_environments"),
    *("method_revision", "code_sha256", "model_sha256", "plugin_ignores", "left_out_rewrites"),
    *("has_batch_norm", "idle_client_count", "pools_data", "method_variant"),
    *("model_revision", "on_frozen_backbone", "citation", "data_source", "data_noise"),
    *("long_tail", "label_noise", "noisy_clients", "data_family", "dp_randomness"),
    *("frozen_weights", "frozen_checksum", "sends_frozen", "stores_features", "crops_kernels"),
    *("result_options", "unused_options", "method_options", "head_options"),
}
#: The recorded facts on which the result depends, as it does on an option.
RESULT_FACTS = (
    *("algorithm_class", "method_revision", "code_sha256", "model_sha256"),
    *("pretrained_sha256", "target"),
)
#: The options that decide who takes part in a round.
SAMPLING_OPTIONS: tuple[str, ...] = (
    "join_ratio",
    "clients_per_round",
    "client_drop_rate",
    "straggler_policy",
)


def unrecorded_options() -> dict[str, Any]:
    """Return the options that a config.json of the first release lacks, as its run had them."""
    return dict(shipped_table("first-release.toml")["unrecorded"])


def unused_by_the_optimizer(config: Mapping[str, Any]) -> Iterator[Unused]:
    """Yield the options that the usual training loop does not read under this configuration."""
    if config.get("optimizer", "sgd") != "sgd":
        yield f"--optimizer {config['optimizer']}", ("momentum",)
    if config.get("drop_last"):
        yield "--drop_last true", ("min_batch_size",)


def unused_by_any_method(config: Mapping[str, Any]) -> Iterator[Unused]:
    """Yield the options that have no effect under this configuration, whatever the method."""
    get = config.get
    if get("backbone_source") or get("on_frozen_backbone"):
        yield "a head on a finished backbone", ("rounds", *SAMPLING_OPTIONS, "precision")
    if get("model") != "mlp":
        yield f"--model {get('model')}", ("mlp_widths", "dropout_p")
    if not get("use_projection_head"):
        yield "a model without --use_projection_head", ("out_dim",)
    if get("has_batch_norm") is False:
        yield "a model without BatchNorm", ("min_batch_size",)
    if get("target") is None:
        yield "a federation without a target", ("target_batch_size", "target_learning_rate")
    if get("optimizer", "sgd") == "sgd" and not get("momentum"):
        yield "SGD without momentum", ("optimizer_state",)
    if not get("learning_rate_decay"):
        yield "a run without --learning_rate_decay", ("learning_rate_decay_gamma",)
    if not get("client_drop_rate"):
        yield "a run without --client_drop_rate", ("straggler_policy",)
    if not get("new_clients"):
        yield "a run without --new_clients", ("new_client_epochs",)
    if not get("attackers"):
        yield "a run without --attackers", ("attack", "attack_scale")
    if get("attack") == "label_flip":
        yield "--attack label_flip", ("attack_scale",)
    if (rule := get("aggregator", "mean")) in ("mean", "median"):
        yield f"--aggregator {rule}", ("assumed_attackers",)
    if get("dp_clip") is None:
        yield "a run without --dp_clip", ("dp_delta",)
    else:
        yield "--dp_clip", ("weighting",)
    if get("clients_per_round"):
        yield "a run with --clients_per_round", ("join_ratio",)


def option_lists(
    config: Mapping[str, Any], candidates: Iterable[str], unused: Collection[str]
) -> dict[str, list[str]]:
    """Return the entries `result_options` and `unused_options`, for a run's config.json."""
    # Evaluating changes no result, unless the best evaluation is the one that is reported.
    left_out = {"seed"} if config.get("select") == "validation" else {"seed", "eval_gap"}
    names = {*candidates, *RESULT_FACTS} - left_out
    return {
        "result_options": sorted(name for name in names if name not in unused),
        "unused_options": sorted(unused),
    }
