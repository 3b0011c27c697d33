"""Keeps the huge numbers of a mask, such as -1e9, from setting ranges."""

from __future__ import annotations

import numpy as np

from quantize.kernels import KERNELS
from quantize.kernels.linear import MASKED, MILD_MASK
from quantize.kernels.softmax import MASK_MARGIN
from quantize.kernels.steps import Tensor
from quantize.planning.cover import Cover

Extremes = dict[str, tuple[float, float]]

# To these, one value far below the rest is as good as another.
_IGNORE_DEPTH = frozenset(
    {"SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "EXP", "REDUCE_MAX", "MAX_POOL_2D", "ARG_MAX"}
)


def carriers(cover: Cover) -> dict[Tensor, Tensor]:
    """Maps each tensor that may carry a mask to the logits that it reaches."""
    logits: dict[Tensor, Tensor] = {}
    for step in reversed(cover.steps):
        is_passing = step.kernel in ("ADD", "SUB", "MUL") or KERNELS[step.kernel].keeps_range
        if is_passing and step.outputs[0] in logits and step.kernel not in _IGNORE_DEPTH:
            logits.update({x: logits[step.outputs[0]] for x in step.tensors if x.is_real})
        elif step.kernel in _IGNORE_DEPTH:
            logits.setdefault(step.tensors[0], step.tensors[0])
    return logits


def _least_score(array: np.ndarray, low: float, high: float) -> float | None:
    """Returns the least value that is no mask's, if a gap parts the two kinds."""
    edge = max(low / 5, MASKED)
    if not (low < MILD_MASK and high < -edge) or ((array < edge) & (array > 1.5 * edge)).any():
        return None
    return float(array.min(initial=0, where=array >= edge))


class Masks:
    """Follows the extremes that tensors would have without their masks."""

    def __init__(self, cover: Cover) -> None:
        self._logits = carriers(cover)
        self._scores: Extremes = {}
        self._sides: dict[Tensor, int] = {}  # -1 for a mask that is added, 1 if it is subtracted.

    def record(self, tensor: Tensor, array: np.ndarray, low: float, high: float) -> None:
        if tensor not in self._logits:
            return
        if (least := _least_score(array, low, high)) is not None:
            self._sides[tensor], low = -1, least
        elif high > -MILD_MASK and (least := _least_score(-array, -high, -low)) is not None:
            self._sides[tensor], high = 1, -least
        before = self._scores.get(tensor.name, (0.0, 0.0))
        self._scores[tensor.name] = min(low, before[0]), max(high, before[1])

    def extremes(self) -> Extremes:
        """Returns, for each masked tensor, extremes that just do what the mask is there for."""
        extremes = {}
        for tensor, side in self._sides.items():
            logits = self._logits[tensor]
            if self._sides.get(logits) != -1:
                continue
            (low, high), (least, most) = self._scores[tensor.name], self._scores[logits.name]
            # A mask that is added must bring even the highest logit down.
            depth = MASK_MARGIN + (0 if (low, high) == (least, most) else most - least)
            extremes[tensor.name] = (low - depth, high) if side < 0 else (low, high + depth)
        return extremes
