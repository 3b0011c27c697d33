"""Outputs that list what a model selected, such as detections, in an order that rounding changes.

Their rows are matched to the float model's before they are compared: boxes by their overlap.
"""

from __future__ import annotations

import math
import re

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from graph_transforms.graph import GraphDef

MIN_OVERLAP = 0.5  # Intersection over union, as in PASCAL VOC.
_MOST_ROWS = 2000  # Matching takes cubic time.
_SUPPRESSING = re.compile(r".*NonMaxSuppression.*|TFLite_Detection_PostProcess.*")
_CHOOSING = re.compile(r"TopK.*|Where|Unique.*")
# Other ops after a choice, as in a mixture of experts, may give a result with a fixed order again.
_KEEPING_ROWS = re.compile(
    r"Gather.*|Reshape|Squeeze|ExpandDims|Identity.*|Cast|(Strided)?Slice|Floor(Div|Mod)|Mul|"
    r"ConcatV2|Pack"
)
_RANDOM, _ANY = re.compile(r".*(Random|Multinomial|TruncatedNormal).*"), re.compile(".*")
_MOST_PORTS = 16
Rows = tuple[np.ndarray, np.ndarray]  # The float model's, and the file's.


def _downstream(graph_def: GraphDef, starts: re.Pattern[str], through: re.Pattern[str]) -> set[str]:
    """Returns the tensors of some types of op, and those that they reach through others."""
    found: set[str] = set()
    for node in graph_def.node:
        is_reached = any((x if ":" in x else f"{x}:0") in found for x in node.input)
        if starts.fullmatch(node.op) or (is_reached and through.fullmatch(node.op)):
            # The largest values come in a fixed order, whichever places they were in.
            first = int(node.op.startswith("TopK") and not is_reached)
            found.update(f"{node.name}:{port}" for port in range(first, _MOST_PORTS))
    return found


def selected_tensors(graph_def: GraphDef) -> set[str]:
    suppressed = _downstream(graph_def, _SUPPRESSING, _ANY)
    return suppressed | _downstream(graph_def, _CHOOSING, _KEEPING_ROWS)


def random_tensors(graph_def: GraphDef) -> set[str]:
    """Returns those that differ from one run to the next, and so have nothing to be matched to."""
    return _downstream(graph_def, _RANDOM, _ANY)


def holds_boxes(values: np.ndarray, is_batch: bool) -> bool:
    """A row is four coordinates, perhaps followed by a score and a class."""
    return values.dtype.kind == "f" and values.ndim == 2 + is_batch and 4 <= values.shape[-1] <= 6


def _corners(boxes: Rows) -> list[np.ndarray]:
    """Takes boxes whose last two numbers are often the smaller for a place and a size."""
    wanted = boxes[0]
    if np.sum(wanted[:, 2:4] < wanted[:, :2]) > 0.1 * len(wanted):
        return [np.hstack([x[:, :2] - x[:, 2:4] / 2, x[:, :2] + x[:, 2:4] / 2]) for x in boxes]
    return [x[:, :4] for x in boxes]


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.maximum(corners[..., 2:] - corners[..., :2], 0).prod(-1)


class Matching:
    """Pairs the rows of one run's selection with the float model's."""

    def __init__(self, wanted: np.ndarray, actual: np.ndarray, is_batch: bool) -> None:
        """With `is_batch`, the first axis counts samples, whose rows must not be mixed."""
        self.has_boxes = holds_boxes(wanted, is_batch)
        depth = wanted.ndim - 1 if self.has_boxes else min(1 + is_batch, wanted.ndim)
        self._shapes = wanted.shape[:depth], actual.shape[:depth]
        rows = self._rows(wanted, actual)
        places = [np.arange(min(len(x), _MOST_ROWS)) for x in rows]
        if self.has_boxes:
            corners = _corners(rows)
            places = [p[_areas(x[p]) > 0] for p, x in zip(places, corners)]  # Padding has no area.
            a, b = corners[0][places[0], None], corners[1][None, places[1]]
            shared = np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1)
            costs = 1 - _areas(shared) / (_areas(a) + _areas(b) - _areas(shared))
            is_match = costs <= 1 - MIN_OVERLAP
        else:
            costs = np.nan_to_num(cdist(*(x[p] for x, p in zip(rows, places)), "sqeuclidean"))
            is_match = costs <= (np.inf if wanted.dtype.kind == "f" else 0)
        if depth > 1:
            is_match &= np.equal.outer(*(p // max(s[-1], 1) for p, s in zip(places, self._shapes)))
        dear = 1 + min(costs.shape) * costs.max(initial=0)  # No other gain makes up for a miss.
        i, j = linear_sum_assignment(np.where(is_match, costs, dear))
        i, j = i[is_match[i, j]], j[is_match[i, j]]
        self._pairs = places[0][i], places[1][j]
        self.total = len(places[0]) + len(places[1])
        self.unmatched = self.total - 2 * len(i)
        self.overlaps = 1 - costs[i, j] if self.has_boxes else np.zeros(0)

    def _rows(self, wanted: np.ndarray, actual: np.ndarray) -> Rows:
        width = math.prod(wanted.shape[len(self._shapes[0]) :])
        return wanted.reshape(-1, width), actual.reshape(-1, width)

    def fits(self, wanted: np.ndarray, actual: np.ndarray) -> bool:
        """Says whether another output has a row for each of these, as scores do for boxes."""
        return all(x.shape[: len(s)] == s for x, s in zip((wanted, actual), self._shapes))

    def aligned(self, wanted: np.ndarray, actual: np.ndarray) -> Rows:
        rows = self._rows(wanted, actual)
        return rows[0][self._pairs[0]], rows[1][self._pairs[1]]
