"""Draws a bounded number of rows from data of any length, and loses none of its extremes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantize.data.samples import SEED

_BLOCK_BYTES, _BLOCK_ROWS = 2**19, 1024  # Rows are looked at in blocks, however they arrive.
_TOP = 8  # Rows that are kept at each end of an input. The very largest may be a glitch.
_FEATURES, _FEATURE_VALUES = 256, 4096  # Beyond these, a row has no features of its own to watch.
_STANDS_OUT = 0.5  # Of a feature's span in the draw, by which a row must exceed that.
_EXTREME_SHARE = 0.25  # At most, of the draw.


class _Best:
    """Keeps, for each of several scores, the rows that score highest. Earlier rows win ties."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._chunks: list[list[np.ndarray]] = []  # Scores, positions, then the columns.
        self._bars: np.ndarray | float = -np.inf
        self._held = 0

    def add(self, scores: np.ndarray, positions: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        rows = np.flatnonzero((scores > self._bars).any(1))
        if (rows := rows[self._winners(scores[rows])]).size:
            self._chunks.append([scores[rows], positions[rows], *(x[rows] for x in columns)])
            self._held += rows.size
        if self._held >= 2 * self._count:
            self.result()

    def _winners(self, scores: np.ndarray) -> np.ndarray:
        if self._count == 1 and len(scores):
            return np.unique(scores.argmax(0))
        return np.unique(np.argsort(-scores, 0, kind="stable")[: self._count])

    def result(self) -> list[np.ndarray]:
        if len(self._chunks) > 1:
            rows = self._winners(np.concatenate([chunk[0] for chunk in self._chunks]))
            self._chunks = [[np.concatenate(parts)[rows] for parts in zip(*self._chunks)]]
        if self._chunks and len(scores := self._chunks[0][0]) >= self._count:
            self._held, self._bars = len(scores), np.sort(scores, 0)[-self._count]
        return self._chunks[0] if self._chunks else []

    def drop_columns(self, start: int) -> None:
        self._chunks = [chunk[: 2 + start] for chunk in self._chunks]


def _ends(values: np.ndarray) -> np.ndarray:
    """Returns how far up and down [rows, values, features] go, as [rows, 2 * features]."""
    highs, lows = (f.reduce(values, 1).astype(np.float64) for f in (np.fmax, np.fmin))
    return np.nan_to_num(np.hstack([highs, -lows]), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)


def _sizes(inputs: Sequence[np.ndarray]) -> np.ndarray:
    found = [_ends(x.reshape(len(x), -1, 1)) for x in inputs if x.dtype.kind in "biuf"]
    return np.hstack([np.zeros((len(inputs[0]), 0)), *found])


def _features(inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [rows, features, 2]. Each class counts as a feature, so that a rare one is kept."""
    count = len(inputs[0])
    classes = [y for y in labels if y.dtype.kind in "iu" and y.size == count]
    columns = [*inputs, *labels, *(y.reshape(-1, 1) == np.arange(_FEATURES) for y in classes)]
    found = [np.zeros((count, 0, 2))]
    for x in columns:
        width = x.shape[-1] if x.ndim > 1 else 1
        if x.dtype.kind in "biuf" and width <= _FEATURES and 0 < x[0].size <= _FEATURE_VALUES:
            found.append(np.stack(np.hsplit(_ends(x.reshape(count, -1, width)), 2), -1))
    return np.concatenate(found, 1)


class Draw:
    """A uniform choice of rows, in which a few give way to extreme rows that it would have missed.

    Each row draws a seeded ticket and the best win, so the choice does not depend on batching.
    """

    def __init__(self, limit: int, input_count: int, keeps_extremes: bool) -> None:
        self.seen = 0
        self._limit, self._input_count = limit, input_count
        self._keeps_extremes = keeps_extremes
        self._random = np.random.default_rng(SEED)
        self._uniform, self._largest, self._by_feature = _Best(limit), _Best(_TOP), _Best(1)
        self._waiting: list[list[np.ndarray]] = []
        self._scored = 0

    def add(self, columns: Sequence[np.ndarray]) -> None:
        """Offers rows: the inputs, then any labels. The caller may reuse its buffers."""
        row_bytes = max(1, sum(x.nbytes for x in columns) // len(columns[0]))
        size = max(1, min(_BLOCK_BYTES // row_bytes, _BLOCK_ROWS))
        for start in range(0, len(columns[0]), size):
            block = [np.asarray(x[start : start + size]) for x in columns]
            self.seen += len(block[0])
            is_enough = self.seen - self._scored >= size
            self._waiting.append(block if is_enough else [x.copy() for x in block])
            if is_enough:
                self._score()

    def _score(self) -> None:
        if not self._waiting:
            return
        columns = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*self._waiting)]
        positions, count = np.arange(self._scored, self.seen), self.seen - self._scored
        self._waiting, self._scored = [], self.seen
        self._uniform.add(-self._random.random((count, 1)), positions, columns)
        if self._keeps_extremes:
            self._largest.add(_sizes(columns[: self._input_count]), positions, columns)
            self._by_feature.add(self._features(columns).reshape(count, -1), positions, columns)

    def _features(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return _features(columns[: self._input_count], columns[self._input_count :])

    def drop_labels(self) -> None:
        self._score()
        self._uniform.drop_columns(self._input_count)
        self._largest.drop_columns(self._input_count)
        held, self._by_feature = self._by_feature.result(), _Best(1)
        if held:  # Their scores included the labels'.
            inputs = held[2 : 2 + self._input_count]
            self._by_feature.add(self._features(inputs).reshape(len(held[1]), -1), held[1], inputs)

    def result(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the winners' positions among all rows, in order, and their columns."""
        self._score()
        tickets, *drawn = self._uniform.result()
        if self.seen > self._limit and (missed := self._missed(drawn[1:])):
            _, firsts = np.unique(missed[0], return_index=True)
            rows = np.sort(firsts)[: int(_EXTREME_SHARE * self._limit)]
            # The worst tickets give way, in place: the draw may be most of the memory in use.
            for column, extremes in zip(drawn, missed):
                column[np.argsort(tickets[:, 0])[: len(rows)]] = extremes[rows]
            order = np.argsort(drawn[0])
            drawn = [column[order] for column in drawn]
        return drawn[0], drawn[1:]

    def _missed(self, drawn: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the positions and columns of the rows that go beyond the draw, farthest first."""
        found = []
        if largest := self._largest.result():
            excess = (largest[0] - _sizes(drawn[: self._input_count]).max(0)).max(1)
            rows = np.argsort(-excess)[: np.sum(excess > 0)]
            found.append([column[rows] for column in largest[1:]])
        if by_feature := self._by_feature.result():
            ends = self._features(drawn).max(0)
            bars = ends + _STANDS_OUT * ends.sum(1, keepdims=True)
            rows = np.flatnonzero((by_feature[0] > bars.ravel()).any(1))
            found.append([column[rows] for column in by_feature[1:]])
        return [np.concatenate(parts) for parts in zip(*found)]
