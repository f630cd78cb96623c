"""The server half of each method: Flower strategies, one file each."""

from typing import Any

from fedbench.exports import exported


def __getattr__(name: str) -> Any:
    return exported(__name__, name)
