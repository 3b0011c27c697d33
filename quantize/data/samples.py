"""Samples that fit a model, and the seeded choice of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.errors import DataError

# Not a seed that users pick: a draw with the very numbers that made the data would be biased.
SEED = 0x5A3D_91C7_E04B


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Arrays whose first axis counts samples."""

    inputs: tuple[np.ndarray, ...]  # One per model input, in its order and type.
    labels: Any = None  # An array or a nest of arrays.
    notes: tuple[str, ...] = ()  # What was left out of the data, for the report of `export`.
    # Marks the few samples that are far larger than the rest, and to which the model reacts. No
    # range may clip them, and they must not hide the error on the others.
    rare: np.ndarray | None = None
    is_by_position: bool = False  # Whether the data gave several inputs without their names.

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, rows: np.ndarray) -> Samples:
        """Returns a copy of some rows, given by position or by a mask."""
        labels = self.labels
        labels = None if labels is None else tf.nest.map_structure(lambda y: y[rows], labels)
        rare = None if self.rare is None else self.rare[rows]
        return Samples(tuple(x[rows] for x in self.inputs), labels, self.notes, rare)

    def joined(self, other: Samples) -> Samples:
        """Returns these samples, followed by others that were taken from the same data."""
        ours, theirs = (self.inputs, self.labels), (other.inputs, other.labels)
        inputs, labels = tf.nest.map_structure(
            lambda a, b: None if a is None else np.concatenate([a, b]), ours, theirs
        )
        return Samples(inputs, labels, self.notes)

    def tuning_order(self, is_series: bool) -> np.ndarray:
        """Returns the order in which tuning draws rows. A stateful model's must stay a series."""
        return (
            np.arange(len(self))
            if is_series
            else np.random.default_rng(SEED).permutation(len(self))
        )

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields the inputs in order. The last batch may be smaller."""
        for start in range(0, len(self), size):
            yield tuple(array[start : start + size] for array in self.inputs)


def check_limit(max_samples: int) -> None:
    if not isinstance(max_samples, int | np.integer) or max_samples < 1:
        raise DataError(f"max_samples must be a whole number of at least 1, not {max_samples!r}.")


def choose(count: int, limit: int) -> np.ndarray:
    """Returns a seeded choice of at most `limit` positions below `count`, in order."""
    return np.sort(np.random.default_rng(SEED).choice(count, min(count, limit), replace=False))
