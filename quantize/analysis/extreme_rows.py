"""Notes which samples drive each tensor to its least and its greatest value."""

from __future__ import annotations

import math

import numpy as np


class ExtremeRows:
    def __init__(self) -> None:
        self._records: dict[str, list[tuple[float, int]]] = {}
        self._start = self._count = 0

    def begin_batch(self, count: int) -> None:
        self._start, self._count = self._start + self._count, count

    def record(self, name: str, array: np.ndarray, low: float, high: float) -> None:
        """Takes a tensor's values in this batch, which are searched only if they set a record."""
        records = self._records.setdefault(name, [(-math.inf, 0)] * 2)
        for side, (value, find) in enumerate(((-low, np.argmin), (high, np.argmax))):
            if value > records[side][0]:
                place = int(find(array)) * self._count // array.size if value else 0
                records[side] = value, self._start + place

    def result(self, total: int) -> dict[str, tuple[int, ...]]:
        """Leaves out an end at zero, which most samples reach after a ReLU."""
        return {
            name: tuple(min(row, total - 1) for value, row in records if value)
            for name, records in self._records.items()
        }
