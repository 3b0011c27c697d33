"""Rounds weights so that the errors of a layer's inputs cancel in its output.

Each weight is rounded in turn, and those still to come make up for its error as far as their
inputs correlate with its own (GPTQ, in the form that needs one Cholesky factor and no inverse).
Arrays have the groups of a convolution first: weights are [groups, inputs, outputs].
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from quantize.simulation.quantizers import weight_codes

BLOCK = 64
SEARCH_WORK = 2**31  # Multiplications that trying several scales in full may take.
SEARCH_VALUES = 2**21
LUCKY_VALUES = 2**19


def product(a: Any, b: Any, transpose_a: bool = False) -> np.ndarray:
    """TensorFlow's kernels are quicker than NumPy's, and keep to its thread settings."""
    return tf.matmul(a, b, transpose_a=transpose_a).numpy()


class Moments:
    """The factored second moments of a layer's inputs, which say what an error in it costs."""

    def __init__(self, x: np.ndarray, damping: float) -> None:
        """`x` is [groups, rows, inputs]. `damping` shrinks the correlations."""
        moments = product(x, x, transpose_a=True)
        index = np.arange(x.shape[2])
        power = moments[:, index, index]
        # An input that these samples leave idle may not be idle in others.
        self.power = power + damping * (power + power.mean(1, keepdims=True)) / 2 + 1e-20
        moments[:, index, index] = self.power
        # The weakest come first, and are rounded last: nothing can make up for those.
        self.order = np.argsort(self.power.sum(0), kind="stable")
        self.factor = tf.linalg.cholesky(moments[:, self.order][:, :, self.order]).numpy()

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution = tf.linalg.cholesky_solve(self.factor, right[:, self.order]).numpy()
        return solution[:, np.argsort(self.order)]


def _candidates(
    weights: np.ndarray, bits: int, per_channel: bool, count: int, most: float = 1
) -> np.ndarray:
    """Returns [groups, candidates, outputs] scales, from `most` times one that clips nothing."""
    peaks = np.abs(weights).max(1, keepdims=True)
    peaks = peaks if per_channel else np.full_like(peaks, peaks.max())
    least = min(bits / 9, 0.85) * (1 if per_channel else 0.5)
    shares = np.geomspace(most, least, count, dtype=np.float32)[:, None]
    return np.maximum(peaks, 1e-20) * shares / weight_codes(bits)[1]


def _best(losses: np.ndarray, per_channel: bool) -> np.ndarray:
    """Returns [groups, 1, outputs] indices into the candidates."""
    losses = losses if per_channel else np.broadcast_to(losses.sum((0, 2))[:, None], losses.shape)
    return losses.argmin(1)[:, None]


def nearest(
    weights: np.ndarray, power: np.ndarray, bits: int, per_channel: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns codes and [groups, 1, outputs] scales, for inputs taken as uncorrelated."""
    scales = _candidates(weights, bits, per_channel, 8)

    def codes(scale: np.ndarray) -> np.ndarray:
        return np.rint(weights / scale).clip(*weight_codes(bits))

    each = np.split(scales, scales.shape[1], 1)
    losses = [product(power[:, None], (codes(scale) * scale - weights) ** 2) for scale in each]
    scale = np.take_along_axis(scales, _best(np.concatenate(losses, 1), per_channel), 1)
    return codes(scale), scale


def with_feedback(
    weights: np.ndarray,
    is_zero: np.ndarray,
    moments: Moments,
    bits: int,
    per_channel: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns codes and [groups, 1, outputs] scales. Pruned weights, in `is_zero`, stay zero.

    A thorough search pays where a channel has few, narrow weights: some scale suits them by luck.
    """
    groups, inputs, _ = weights.shape
    is_thorough = bits < 8 and per_channel
    count = min(SEARCH_WORK // (weights.size * inputs), SEARCH_VALUES // weights.size)
    count = min(count, 24 if bits < 8 else 4)
    if is_thorough and (many := min(LUCKY_VALUES // weights.size, 256)) > 2 * count >= 48:
        scales = _candidates(weights, bits, per_channel, many, 1.5)
    elif count >= 4 or (bits == 8 and per_channel):
        scales = _candidates(weights, bits, per_channel, count if count >= 4 else 1)
    else:
        scales = nearest(weights, moments.power, bits, per_channel)[1]
    targets = weights[:, moments.order, None] / scales[:, None]
    is_free = np.broadcast_to(~is_zero[:, moments.order, None], targets.shape)
    codes, errors = _round_in_turn(
        targets.reshape(groups, inputs, -1),
        is_free.reshape(groups, inputs, -1) if is_zero.any() else None,
        moments.factor,
        bits,
    )
    losses = np.sum(errors**2, 1).reshape(scales.shape) * scales.astype(np.float64) ** 2
    if is_thorough:  # Once the codes are known, the best scale for them is a regression.
        results = product(moments.factor, codes, transpose_a=True)
        shared = np.sum(results * errors, 1).reshape(scales.shape)
        gains = (shared / (np.sum(results**2, 1).reshape(scales.shape) + 1e-30)).clip(-0.5, 0.5)
        losses -= gains * shared * scales.astype(np.float64) ** 2
        scales = scales * (1 + gains)
    best = _best(losses, per_channel)
    codes = np.take_along_axis(codes.reshape(targets.shape), best[:, None], 2)[:, :, 0]
    return codes[:, np.argsort(moments.order)], np.take_along_axis(scales, best, 1)


def _round_in_turn(
    targets: np.ndarray, is_free: np.ndarray | None, factor: np.ndarray, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes, and errors whose squares add up to what those cost each output."""
    low, high = weight_codes(bits)
    pivots = np.diagonal(factor, axis1=1, axis2=2)
    feedback = np.ascontiguousarray((factor / pivots[:, None]).transpose(0, 2, 1))
    wanted, codes, errors = targets.copy(), np.empty_like(targets), np.empty_like(targets)
    for stop in range(targets.shape[1], 0, -BLOCK):
        start = max(stop - BLOCK, 0)
        if stop < targets.shape[1]:
            wanted[:, start:stop] += product(feedback[:, start:stop, stop:], errors[:, stop:])
        for i in range(stop - 1, start - 1, -1):
            row, done = wanted[:, i], slice(i + 1, stop)
            row += np.einsum("gk,gkn->gn", feedback[:, i, done], errors[:, done])
            code = np.minimum(np.maximum(np.rint(row), low), high)
            codes[:, i] = code if is_free is None else code * is_free[:, i]
            errors[:, i] = targets[:, i] - codes[:, i]
    return codes, pivots[:, :, None] * (wanted - codes)
