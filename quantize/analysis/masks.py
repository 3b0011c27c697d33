"""Keeps the huge numbers of a mask, such as -1e9, from setting ranges."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.linear import MASKED, MILD_MASK
from quantize.kernels.softmax import MASK_MARGIN

Extremes = dict[str, tuple[float, float]]

CERTAIN = -1e8  # An output that has this beside scores of a usual size can only be masked.


def carriers(lowered: LoweredGraph) -> dict[Tensor, Tensor]:
    """Maps each tensor that may carry a mask to the logits that it reaches."""
    logits: dict[Tensor, Tensor] = {}
    for op in reversed(lowered.ops):
        if KERNELS[op.kernel].takes_masks:
            logits.setdefault(op.tensors[0], op.tensors[0])
        elif _is_passing(op) and op.outputs[0] in logits:
            logits.update({x: logits[op.outputs[0]] for x in op.tensors if x.is_real})
    return logits


def _is_passing(op: Op) -> bool:
    return op.kernel in ("ADD", "SUB", "MUL") or KERNELS[op.kernel].keeps_range


def _least_score(array: np.ndarray, low: float, high: float) -> float | None:
    """Returns the least value that is no mask's, if a gap parts the two kinds."""
    edge = max(low / 5, MASKED)
    if not (low < MILD_MASK and high < -edge) or ((array < edge) & (array > 1.5 * edge)).any():
        return None
    return float(array.min(initial=0, where=array >= edge))


class Masks:
    """Follows the extremes that tensors would have without their masks."""

    def __init__(self, lowered: LoweredGraph) -> None:
        self._lowered = lowered
        self._scores: dict[Tensor, tuple[float, float]] = {}
        # The furthest value of each masked tensor: negative if the mask is added.
        self._masks: dict[Tensor, float] = {}

    def record(self, tensor: Tensor, array: np.ndarray, low: float, high: float) -> None:
        if low < MILD_MASK and (least := _least_score(array, low, high)) is not None:
            self._masks[tensor], low = low, least
        elif high > -MILD_MASK and (least := _least_score(-array, -high, -low)) is not None:
            self._masks[tensor], high = high, -least
        before = self._scores.get(tensor, (0.0, 0.0))
        self._scores[tensor] = min(low, before[0]), max(high, before[1])

    def extremes(self) -> Extremes:
        """Returns, for each masked tensor, extremes that just do what the mask is there for."""
        # How far past its scores each mask must reach, for the reader that asks the most.
        depths = {
            y: MASK_MARGIN if self._masks[y] <= CERTAIN and any(self._scores[y]) else math.inf
            for y in self._lowered.outputs
            if y in self._masks
        }
        for op in reversed(self._lowered.ops):
            for x in op.tensors:
                if x in self._masks and (depth := self._depth(op, x, depths)) is not None:
                    depths[x] = max(depths.get(x, 0.0), depth)
        extremes = {}
        for tensor, depth in depths.items():
            if math.isfinite(depth):
                (low, high), is_added = self._scores[tensor], self._masks[tensor] < 0
                extremes[tensor.name] = (low - depth, high) if is_added else (low, high + depth)
        return extremes

    def _depth(self, op: Op, x: Tensor, depths: Mapping[Tensor, float]) -> float | None:
        """Returns infinity if the op needs the mask's true value, and None if it has no say."""
        y, keeps_range = op.outputs[0], KERNELS[op.kernel].keeps_range
        if np.sign(self._masks[x]) in KERNELS[op.kernel].saturates:
            return MASK_MARGIN
        if not y.is_real:
            return None
        if not _is_passing(op):
            return math.inf
        (low, high), (least, most) = self._scores[x], self._scores.get(y, (0.0, 0.0))
        if y in self._masks:
            depth = depths.get(y, math.inf)
        elif keeps_range or op.activation:  # A maximum or the like has dropped the mask.
            depth = (max(high, most) - min(low, least)) / 4
        else:
            return math.inf
        if op.kernel == "MUL":
            ratio = abs(self._masks[x] / self._masks.get(y, math.nan))
            return depth * ratio if 0 < ratio < math.inf else max(depth, MASK_MARGIN)
        if keeps_range:
            return depth + max(low - least if self._masks[x] < 0 else most - high, 0)
        # A mask that is added must bring even the highest score down.
        return depth + (0 if (low, high) == (least, most) else most - least)
