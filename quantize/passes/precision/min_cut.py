"""Chooses which units are wide, for the least sum of error and time, by a minimum cut."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

Unit = TypeVar("Unit", bound=Hashable)
_WIDE, _NARROW = 0, 1  # The source and the sink. An edge is cut if it goes from wide to narrow.
_CAPACITY = 2**29  # SciPy counts in int32, and an edge's residual may be twice its capacity.


class Labelling(Generic[Unit]):
    def __init__(self) -> None:
        self._numbers: dict[Unit, int] = {}
        # The error, the nanoseconds and the price of cutting each edge.
        self._edges: dict[tuple[int, int], np.ndarray] = collections.defaultdict(
            lambda: np.zeros(3)
        )
        self._fixed: dict[Unit, bool] = {}
        self._implied: list[tuple[int, int]] = []

    def _number(self, unit: Unit) -> int:
        return self._numbers.setdefault(unit, len(self._numbers) + 2)

    def add(self, unit: Unit, error: float = 0, time: float = 0, price: float = 0) -> None:
        """A unit adds `error` if it is narrow, and otherwise `time` and `price`."""
        self._edges[_WIDE, self._number(unit)][0] += error
        self._edges[self._number(unit), _NARROW] += 0, time, price

    def link(self, source: Unit, reader: Unit, error: float, time: float) -> None:
        """Unlike widths add `time`, and a narrow reader of a wide source adds `error`."""
        pair = self._number(source), self._number(reader)
        self._edges[pair] += error, time, 0
        self._edges[pair[::-1]][1] += time

    def imply(self, first: Unit, second: Unit) -> None:
        """The first can only be wide with the second."""
        self._implied.append((self._number(first), self._number(second)))

    def fix(self, unit: Unit, is_wide: bool) -> None:
        self._number(unit)
        self._fixed[unit] = is_wide

    def solve(self, rate: float, unit_time: float) -> frozenset[Unit]:
        """Returns the fewest wide units that minimise `rate * error + time / unit_time + price`."""
        if not self._edges:
            return frozenset()
        errors, times, prices = np.array(list(self._edges.values())).T
        costs = times / unit_time + prices
        unpayable = 2 * costs.sum() + 1
        capacities = np.minimum(rate * errors + costs, unpayable / 2) * (_CAPACITY / 8 / unpayable)
        fixed = [
            (_WIDE, self._numbers[u]) if w else (self._numbers[u], _NARROW)
            for u, w in self._fixed.items()
        ]
        hard = fixed + self._implied
        data = np.concatenate([np.ceil(capacities), np.full(len(hard), _CAPACITY)]).astype(np.int32)
        size = len(self._numbers) + 2
        ends = np.array([*self._edges, *hard], np.int32).T
        graph = sparse.csr_array((data, ends), (size, size))
        residual = graph - csgraph.maximum_flow(graph, _WIDE, _NARROW).flow
        reached = set(csgraph.breadth_first_order(residual > 0, _WIDE, return_predecessors=False))
        return frozenset(u for u, n in self._numbers.items() if self._fixed.get(u, n in reached))

    def widest(self) -> frozenset[Unit]:
        return frozenset(unit for unit in self._numbers if self._fixed.get(unit, True))

    def value(self, wide: Collection[Unit]) -> tuple[float, float]:
        """Returns the error and the added time of a choice."""
        side = {_WIDE, *map(self._numbers.__getitem__, wide)}
        cut = [costs for (a, b), costs in self._edges.items() if a in side and b not in side]
        error, time, _ = np.sum([np.zeros(3), *cut], 0)
        return float(error), float(time)

    def price(self, wide: Collection[Unit]) -> float:
        return float(sum(self._edges[self._numbers[unit], _NARROW][2] for unit in wide))
