"""Finds the structure that weights were trained to: pruned zeros, and clusters of equal values."""

from __future__ import annotations

import numpy as np

# With a share of zeros in this span, weights were pruned. With more, they are still untrained.
PRUNED = (0.2, 0.999)
MAX_CLUSTERS = 64
# Weights for each distinct value, in a tensor or a channel. Chance gives hardly more than one.
MIN_CLUSTER_SIZE = 2
_GLANCE = 512


def is_pruned(weights: np.ndarray) -> bool:
    share = 1 - np.count_nonzero(weights) / max(weights.size, 1)
    return bool(PRUNED[0] < share < PRUNED[1] and np.ptp(weights[weights != 0]) > 0)


def clusters(weights: np.ndarray) -> np.ndarray | None:
    """Numbers the clusters of the whole tensor, or else of each output channel, if it has any."""
    if weights.ndim < 2 or not weights.size:
        return None
    columns = weights.reshape(-1, weights.shape[-1])
    if len(np.unique(columns[:_GLANCE, 0])) > MAX_CLUSTERS:
        return None
    for groups in (columns.reshape(-1, 1), columns):
        order = np.argsort(groups, 0)
        ranked = np.take_along_axis(groups, order, 0)
        ranks = np.cumsum(np.diff(ranked, axis=0, prepend=ranked[:1]) != 0, 0, np.int32)
        count, largest = ranks.max() + 1, np.count_nonzero(groups, 0).max()
        if 2 < count <= min(MAX_CLUSTERS, largest / MIN_CLUSTER_SIZE):
            numbers = np.empty_like(ranks)
            np.put_along_axis(numbers, order, ranks + count * np.arange(groups.shape[1]), 0)
            return numbers.reshape(weights.shape)
    return None


def is_clustered(weights: np.ndarray) -> bool:
    """A scale for each output channel keeps clusters. Any other change to the weights does not."""
    return clusters(weights) is not None
