"""A whole data set, before it is dealt to clients."""

from dataclasses import dataclass

from fedbench.data.samples import Samples


@dataclass(frozen=True)
class Pool:
    """The official training and test samples together."""

    samples: Samples
    class_names: list[str]
    #: How many samples the complete data set has.
    complete_size: int
