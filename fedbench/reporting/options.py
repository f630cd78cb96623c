"""Which entries of config.json bear on a result. An unknown one does, so it keeps runs apart."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from fedbench.idle import builtin_name, idle_options
from fedbench.storage.run_folder import UNRECORDED

#: What changes no result, or only its rounding, or is known by a digest or by another entry.
_INCIDENTAL = {
    *("runtime", "workers", "resume", "quiet", "ckpt_every", "track", "ray_address", "goal"),
    *("device", "device_id", "device_name", "cpu_kernels", "threads", "fast_path"),
    *("algorithm", "preset", "pretrained", "save_predictors", "min_replies", "node_timeout"),
    *("dataset", "data_root", "data_path", "data_digest", "data_partition", "data_warning"),
    *("output_root", "run_dir", "global_rounds", "dissimilarity", "save_eval_detail"),
    *("backbone", "backbone_ckpt", "backbone_source", "backbone_goal", "backbone_sha256"),
    *("backbone_warning", "predictor", "two_predictors", "caveat", "shares_backbone"),
    *("replay", "lanes", "replay_used", "lanes_used", "replay_note"),
    *("seed", "head_seed", "hpfl_query_seed"),
    *("format_version", "fedbench_version", "python_version", "torch_version"),
    *("torchvision_version", "numpy_version", "flwr_version", "scipy_version", "sklearn_version"),
    *("node_environments", "later_environments", "left_out_rewrites", "plugin_ignores"),
    *("has_batch_norm", "idle_client_count", "data_origin"),
}
#: The terms on which methods compete, with their usual values. Each combination is a table.
CONDITIONS: dict[str, Any] = {
    "model": "ResNet18",
    "model_sha256": None,
    "pretrained_sha256": None,
    "num_clients": None,
    "num_classes": None,
    "img_size": None,
    "target": None,
    "holdout": 0,
    "global_test": "file",
    "rare_class_k": 2,
    "select": "last",
    "client_drop_rate": 0,
}
#: config.json holds every method's flags. These are the ones that only some methods read. A method
#: that is not listed is taken to read them all, so a new one needs no entry.
_OWN_FLAGS = {
    **dict.fromkeys(("FedAvg", "FedROD", "FedNova", "Local", "Centralized"), ""),
    **dict.fromkeys(("FedAvgFT", "TargetOnly"), ""),
    **dict.fromkeys(("FedDA", "FedGP"), "warmup_rounds|fixed_beta"),
    "BTFL": "btfl_.*",
    "CCVR": "train_backbone|ccvr_.*",
    "Fed3R": "train_backbone|f3r_.*",
    "FedCGS": "train_backbone|cgs_.*",
    "FedCOF": "train_backbone|fcof_.*",
    "FedDAF": "source_weights|k|mu",
    "FedDWA": "top_k",
    "FedDrPlus": "drp_.*",
    "FedETF": "etf_.*",
    "FedFA": "fedfa_.*",
    "FedGRC": "(cgrl|mms|sasp|grc)_.*",
    "FedLC": "tau|lc_.*",
    "FedLog": "flog_.*",
    "FedNCM": "train_backbone",
    "FedProx": "mu|adaptive_mu|skip_idle",
    "FedRep": "plocal_epochs",
    "FedTHE": "the_.*",
    "FedVLS": "lamda",
    "FedYoYo": "yoyo_.*|asd_aug",
    "GHLDA": "train_backbone|ghlda_.*",
    "HPFL": "train_backbone|hpfl_.*",
    "MOON": "mu|temperature|loss|model_buffer_size|skip_idle",
    "SASP": "train_backbone|(mms|sasp|grc)_.*",
    "SCAFFOLD": "server_learning_rate",
    "pFedFDA": "single_beta|local_beta",
    "pFedGM": "pfedgm_.*",
}
#: The reference's config.json does not say which methods these are.
REFERENCE_TWO_PREDICTORS = ("FedROD", "FedTHE")
_SHORT = {"local_learning_rate": "lr", "pretrained_sha256": "pretrained"}
_SHORT |= {"code_sha256": "code", "model_sha256": "model_code", "method_revision": "revision"}
#: At these values an entry is left out, so that runs which are older than it share their row.
_AS_BEFORE = UNRECORDED | {"method_revision": 1}


def bearing(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options on which a run's result depends, short of its seed and its data."""
    method = builtin_name(config)
    # Evaluating changes no result, unless the best evaluation is the one reported.
    idle = {*idle_options(config), *(() if config.get("select") == "validation" else ["eval_gap"])}
    last = config.get("global_rounds")
    entries = {"rounds": last + 1 if isinstance(last, int) else None, **config}
    return {
        name: value
        for name, value in entries.items()
        if value not in (None, _AS_BEFORE.get(name)) and name not in idle and _bears(method, name)
    }


@cache
def _bears(method: str, name: str) -> bool:
    if name in _INCIDENTAL:
        return False
    return is_common(name) or bool(re.fullmatch(_OWN_FLAGS.get(method, ".*"), name))


@cache
def is_common(name: str) -> bool:
    """Whether an option is not known to belong to particular methods."""
    return not any(own and re.fullmatch(own, name) for own in _OWN_FLAGS.values())


def show(value: Any) -> str:
    """Write an option's value as a flag would give it. Unequal numbers never look alike."""
    if isinstance(value, list):
        return ",".join(map(show, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return printable(repr(value).removesuffix(".0") if isinstance(value, float) else str(value))


def assignment(name: str, value: Any) -> str:
    """Write `name=value` for a label."""
    owner, dot, own = name.rpartition(".")
    text = show(value)[:8] if own.endswith("sha256") else show(value)
    return printable(f"{owner}{dot}{_SHORT.get(own, own)}={text}")


def printable(text: str) -> str:
    """Spell out control characters, and bytes of a file name that are not text."""
    return text if text.isprintable() else "".join(_visible(c) for c in text)


def _visible(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
