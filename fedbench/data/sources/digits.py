"""The 8×8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from fedbench.data.samples import Normalisation, Samples
from fedbench.data.sources.pool import Pool


def read_digits() -> Pool:
    """Return all 1,797 images. Their pixels run from 0 to 16."""
    from sklearn.datasets import load_digits  # a second to import

    digits = load_digits()
    x, y = digits.images[:, None].astype(np.uint8), digits.target.astype(np.int64)
    samples = Samples(x, y, Normalisation(mean=(0.5,), std=(0.5,), scale=16))
    return Pool(samples, [str(name) for name in digits.target_names], complete_size=len(y))
