"""Samples that fit a model, and the seeded choice of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.errors import DataError


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Arrays whose first axis counts samples."""

    inputs: tuple[np.ndarray, ...]  # One per model input, in its order and type.
    labels: Any = None  # An array or a nest of arrays.
    notes: tuple[str, ...] = ()  # What was left out of the data, for the report of `export`.

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, rows: np.ndarray) -> Samples:
        """Returns a copy of some rows, given by position or by a mask."""
        labels = self.labels
        labels = None if labels is None else tf.nest.map_structure(lambda y: y[rows], labels)
        return Samples(tuple(x[rows] for x in self.inputs), labels, self.notes)

    def tuning_order(self, is_series: bool) -> np.ndarray:
        """Returns the order in which tuning draws rows. A stateful model's must stay a series."""
        return (
            np.arange(len(self)) if is_series else np.random.default_rng(0).permutation(len(self))
        )

    def batches(self, size: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields the inputs in order. The last batch may be smaller."""
        for start in range(0, len(self), size):
            yield tuple(array[start : start + size] for array in self.inputs)


def check_limit(max_samples: int) -> None:
    if not isinstance(max_samples, int | np.integer) or max_samples < 1:
        raise DataError(f"max_samples must be a whole number of at least 1, not {max_samples!r}.")


class Choice:
    """Keeps a uniform choice of rows, in their order, and holds at most twice its limit.

    Each row draws a seeded ticket and the lowest win, so the choice does not depend on batching.
    """

    def __init__(self, limit: int) -> None:
        self.seen = 0
        self._limit = limit
        self._random = np.random.default_rng(0)
        self._bar = 1.0
        self._held = 0
        self._chunks: list[list[np.ndarray]] = []  # Tickets, positions, then the columns.

    def add(self, columns: Sequence[np.ndarray]) -> None:
        """Offers rows. Those that may win are copied, so the caller can reuse its buffers."""
        tickets = self._random.random(len(columns[0]))
        rows = self._lowest(tickets)
        rows = rows[tickets[rows] < self._bar]
        if rows.size:
            copies = [np.asarray(column[rows]) for column in columns]
            self._chunks.append([tickets[rows], rows + self.seen, *copies])
            self._held += rows.size
        self.seen += tickets.size
        if self._held >= 2 * self._limit:
            self._compact()

    def drop_columns(self, start: int) -> None:
        """Forgets the columns from `start` on."""
        self._chunks = [chunk[: 2 + start] for chunk in self._chunks]

    def result(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the winners' positions among all rows, and their columns."""
        self._compact()
        _, positions, *columns = self._chunks[0]
        return positions, columns

    def _lowest(self, tickets: np.ndarray) -> np.ndarray:
        if tickets.size <= self._limit:
            return np.arange(tickets.size)
        return np.sort(np.argpartition(tickets, self._limit)[: self._limit])

    def _compact(self) -> None:
        if len(self._chunks) > 1:
            rows = self._lowest(np.concatenate([chunk[0] for chunk in self._chunks]))
            self._chunks = [[np.concatenate(parts)[rows] for parts in zip(*self._chunks)]]
            self._held = rows.size
            if self._held == self._limit:
                self._bar = self._chunks[0][0].max()


def choose(count: int, limit: int) -> np.ndarray:
    """Returns a seeded choice of at most `limit` positions below `count`, in order."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, limit), replace=False))
