"""Lays out a graph with one layer a row, in the order of execution, and branches in lanes."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Sequence

ROW = 28  # Pixels.
_LANE, _MARGIN, _MAX_WIDTH = 18, 14, 200


@dataclasses.dataclass(frozen=True)
class Drawing:
    width: float
    points: list[tuple[float, float]]  # Each layer's centre.
    edges: str  # An SVG path.


def _lanes(sources: Sequence[Sequence[int]]) -> list[int]:
    """A layer holds its lane until its last reader, so no edge runs through another layer."""
    last_reader = {source: row for row, own in enumerate(sources) for source in own}
    lanes: list[int] = []
    free: list[int] = []
    count = 0
    for row, own in enumerate(sources):
        for source in own:
            if last_reader[source] == row:
                heapq.heappush(free, lanes[source])
        lanes.append(heapq.heappop(free) if free else count)
        count = max(count, lanes[-1] + 1)
        if row not in last_reader:
            heapq.heappush(free, lanes[-1])
    return lanes


def draw(sources: Sequence[Sequence[int]]) -> Drawing:
    """`sources` has the rows that each row reads."""
    sources = [[source for source in own if source < row] for row, own in enumerate(sources)]
    lanes = _lanes(sources)
    span = max(lanes, default=0)
    pitch = min(_LANE, _MAX_WIDTH / max(span, 1))
    points = [(round(_MARGIN + n * pitch, 1), (row + 0.5) * ROW) for row, n in enumerate(lanes)]
    edges = []
    for (x, y), own in zip(points, sources):
        for x0, y0 in map(points.__getitem__, own):
            edges.append(f"M{x0} {y0}V{y - ROW}C{x0} {y - ROW / 2} {x} {y - ROW / 2} {x} {y}")
    return Drawing(2 * _MARGIN + span * pitch, points, "".join(edges))
