"""AUROC without scikit-learn's checks, which take most of its time where it runs thousands of times."""

import numpy as np
from scipy.stats import rankdata


def aurocs(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The AUROC of each row of (..., items) scores."""
    members = truth.astype(bool)
    count = members.sum()
    rank_sums = rankdata(scores, axis=-1)[..., members].sum(axis=-1)
    return (rank_sums - count * (count + 1) / 2) / (count * (~members).sum())
