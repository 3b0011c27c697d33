"""Keeps pruned zeros and clusters through training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from quantize.analysis import structure

Constraint = Callable[[Any], tf.Tensor]


class _Projection(keras.constraints.Constraint):
    """Moves each cluster to its mean, so that its weights learn as one, and zeros back to zero."""

    def __init__(
        self, is_kept: np.ndarray, clusters: np.ndarray | None, first: Constraint | None
    ) -> None:
        self._is_kept, self._clusters, self._first = is_kept, clusters, first

    def __call__(self, weights: Any) -> tf.Tensor:
        weights = tf.convert_to_tensor(self._first(weights) if self._first else weights)
        if self._clusters is not None:
            means = tf.math.unsorted_segment_mean(weights, self._clusters, self._clusters.max() + 1)
            weights = tf.gather(means, self._clusters)
        return tf.where(self._is_kept, weights, 0.0)


def keeping_structure(value: np.ndarray, own: Constraint | None) -> Constraint | None:
    """Returns a variable's `own` constraint, followed by one for the structure of its value."""
    if value.ndim < 2 or value.dtype != np.float32:
        return own
    clusters = structure.clusters(value)
    if clusters is None and not structure.is_pruned(value):
        return own
    return _Projection(value != 0, clusters, own)
