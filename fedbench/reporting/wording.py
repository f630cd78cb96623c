"""Options and their values in plain words, as a paper gives them: `mu=0.1` is "μ = 0.1"."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from fedbench.reporting.options import printable, show

_NOUNS = {
    **{"local_learning_rate": "learning rate", "lr": "learning rate", "lora": "LoRA of rank"},
    **{"join_ratio": "participation rate", "dp_join_ratio": "participation rate"},
    **{"dp_target_epsilon": "target ε", "dp_delta": "δ", "dp_noise": "noise multiplier"},
    **{"dp_clip": "clipping norm", "long_tail": "imbalance ratio", "attack_scale": "attack scale"},
    **{"code_sha256": "code", "model_sha256": "model code", "method_revision": "revision"},
    **{"pretrained_sha256": "pretrained weights", "img_size": "image size", "goal": "run"},
    **{"holdout": "validation share", "global_test": "global test set", "select": "round:"},
    **{"freeze": "frozen", "dropout_p": "dropout", "mlp_widths": "layer widths"},
    "augment": "augmentation",
}
#: The options that count something, with the noun for one of it.
_COUNTS = {"rounds": "round", "dp_rounds": "round", "local_epochs": "local epoch"}
_COUNTS |= {"num_clients": "client", "new_clients": "new client", "attackers": "attacker"}
_COUNTS |= {"assumed_attackers": "assumed attacker", "rare_class_k": "rare class"}
_COUNTS |= {"num_classes": "class", "new_client_epochs": "new-client epoch"}
_SHARES = {"client_drop_rate": "{} stragglers", "label_noise": "{} label noise"}
_SHARES["noisy_clients"] = "{} of the clients noisy"
#: The options whose value says enough, and how such values are written.
_SELF_EVIDENT = ("model", "optimizer", "aggregator", "attack", "precision", "augment")
_VALUES = {
    **{"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "amsgrad": "AMSGrad"},
    **{"trimmed_mean": "trimmed mean", "krum": "Krum", "multi_krum": "Multi-Krum"},
    **{"label_flip": "label flipping", "sign_flip": "sign flipping", "alie": "ALIE"},
    **{"gaussian": "Gaussian updates", "none": "no augmentation", "crop": "crop augmentation"},
    **{"rotate": "rotation augmentation", "jitter": "colour-jitter augmentation"},
}
_PARTITIONS = {
    r"\bdirichlet:([\d.e-]+)": r"Dirichlet(\1)",
    r"\bquantity:([\d.e-]+)": r"Dirichlet(\1) over sizes",
    r"\b(?:classes|pathological):(\d+)": r"with \1 of the classes for each client",
    r"\btable:(?:.*[/\\])?": "by the class counts in ",
    r":reserve\b": " with a minimum size",
    r":unbalanced\b": ", unbalanced",
    r"^iid\b": "IID",
}


def noun(name: str) -> str:
    """Name an option or a reading, as in "learning rate"."""
    owner, dot, own = name.rpartition(".")
    words = " ".join(map(_symbol, own.split("_")))
    return printable((f"{owner}'s " if dot else "") + _NOUNS.get(own, words))


def phrase(name: str, *values: Any) -> str:
    """Give an option's value, or its alternatives, as in "5 local epochs" or "μ = 0 or 1"."""
    owner, dot, own = name.rpartition(".")
    if dot:
        return f"{printable(owner)}: {phrase(own, *values)}"
    texts = [show(value)[:8] if own.endswith("sha256") else show(value) for value in values]
    text = series(texts, "or")
    if all(value is None or isinstance(value, bool) for value in values):
        return f"{series(('with' if value else 'without' for value in values), 'or')} {noun(name)}"
    if name in _COUNTS:
        return counted(text, _COUNTS[name])
    if name in _SHARES:
        return _SHARES[name].format(series((f"{100 * float(v):g}%" for v in values), "or"))
    if name in _SELF_EVIDENT:
        return series((_VALUES.get(each, each) for each in texts), "or")
    is_symbol = len(noun(name).rpartition(" ")[2]) == 1
    return f"{noun(name)} = {text}" if is_symbol else f"{noun(name)} {text}"


def partition(text: str) -> str:
    """Write a run's `data_partition`, such as "dirichlet:0.3, seed 7", without a flag's syntax."""
    for pattern, words in _PARTITIONS.items():
        text = re.sub(pattern, words, text)
    return text


def counted(number: object, noun: str) -> str:
    """Write a number with its noun in the singular or the plural, as in "3 seeds"."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if str(number) == '1' else plural}"


def series(items: Iterable[str], conjunction: str = "and") -> str:
    """Join items as a sentence does: "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _symbol(word: str) -> str:
    """Return the Greek letter that a word spells, or else the word. Unicode spells λ "lamda"."""
    try:
        return unicodedata.lookup(f"greek small letter {word.replace('lambda', 'lamda')}")
    except (KeyError, UnicodeError):
        return word
