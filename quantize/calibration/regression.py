"""Fits one layer's rounded weights and its bias, and tests each change on rows that it did not fit.

Arrays are [groups, rows, channels], and come in pairs: the rows to fit, and those held out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from quantize.analysis import structure
from quantize.calibration import gptq
from quantize.calibration.gptq import Moments, product
from quantize.ir.ops import QuantSpec

Pair = Sequence[np.ndarray]
MAX_INPUTS = 4608  # For error feedback, whose cost grows with the cube of a layer's inputs.
JUDGED_CHANNELS = 1024  # This many tell whether a fit helped.
DAMPING = 1e-3
IDLE_WEIGHT = 0.15


@dataclasses.dataclass(frozen=True)
class Rounded:
    codes: np.ndarray
    scales: np.ndarray
    bias_change: np.ndarray


def _trust(errors: np.ndarray) -> np.ndarray:
    """Returns Huber's weight for each row, so that a few clipped samples do not bend the fit."""
    sizes = np.sqrt(np.einsum("grn,grn->r", errors, errors))
    usual = 2 * np.median(sizes)
    return (usual / np.maximum(sizes, usual) if usual > 0 else np.ones_like(sizes))[:, None]


def _mean(x: np.ndarray, trust: np.ndarray) -> np.ndarray:
    return np.einsum("grn,r->gn", x, trust[:, 0])[:, None] / trust.sum()


def _confirmed(predicted: np.ndarray, errors: np.ndarray) -> float:
    """Returns the share of a correction that held-out errors bear out."""
    weighted = predicted * _trust(errors)
    agreement = np.sum(weighted * errors, dtype=np.float64)
    return float(
        np.clip(agreement / (np.sum(weighted * predicted, dtype=np.float64) + 1e-300), 0, 1)
    )


def bias_correction(errors: Pair, is_active: Pair | None = None) -> np.ndarray:
    """`is_active` says which errors pass the activation. The others count for little.

    A channel that is mostly far below zero errs most down there. Correcting that would shift its
    few active values instead, and the next layers' corrections would grow without end.
    """
    if is_active is None:
        mean = _mean(errors[0], _trust(errors[0]))
        return mean * _confirmed(mean, errors[1])
    fitted, held = (np.where(part, np.float32(1), np.float32(IDLE_WEIGHT)) for part in is_active)
    trust = _trust(errors[0]) * fitted
    mean = np.sum(errors[0] * trust, 1, keepdims=True) / trust.sum(1, keepdims=True)
    return mean * _confirmed(mean * np.sqrt(held), errors[1] * np.sqrt(held))


def judged(x: np.ndarray) -> np.ndarray:
    """Returns the channels by which a fit is judged."""
    return np.ascontiguousarray(x[:, :, :: math.ceil(x.shape[2] / JUDGED_CHANNELS)])


def fit_weights(
    spec: QuantSpec,
    weights: np.ndarray,
    plain: np.ndarray,
    x: Pair,
    errors: Pair | None,
    *,
    moves_bias: bool = True,
    damping: float = DAMPING,
) -> Rounded | None:
    """Returns weights that beat the `plain` rounding of `weights` on held-out rows, if it can.

    `errors` is what the float weights make of `x`, taken from the float model's result. Without
    it, the weights are only rounded. `plain` has the `judged` channels only.
    """
    regresses = errors is not None
    if errors is None:
        errors = [np.zeros((*part.shape[:2], 1), np.float32) for part in x]
    trust = _trust(errors[0])
    centre, offset = _mean(x[0], trust) * np.float32(moves_bias), _mean(errors[0], trust)
    fitted, held, held_errors = x[0] - centre, x[1] - centre, errors[1] - offset
    fitted *= np.sqrt(trust)

    _, rows, inputs = fitted.shape
    if inputs <= MAX_INPUTS:
        moments = Moments(fitted, damping + 0.1 * inputs / rows)
        if not np.isfinite(moments.factor).all():
            return None
        is_zero = weights == 0 if structure.is_pruned(weights) else None
        target = weights
        if regresses:
            change = moments.solve(product(fitted, (errors[0] - offset) * np.sqrt(trust), True))
            target = weights + change * _confirmed(product(held, change), held_errors)
        codes, scales = gptq.with_feedback(target, is_zero, moments, spec)
    else:
        power = np.mean(fitted**2, 1)
        codes, scales = gptq.nearest(weights, power + power.mean(1, keepdims=True), spec)

    def loss(gap: np.ndarray) -> float:
        left = judged(held_errors) - product(held, gap)
        return np.sum(left**2 * _trust(held_errors), dtype=np.float64)

    gap = gptq.decoded(codes, scales)
    gap -= weights
    if not loss(judged(gap)) < loss(plain - judged(weights)):
        return None
    return Rounded(codes, scales, -(centre @ gap))
