"""Rounds weights so that the errors of a layer's inputs cancel in its output.

Each weight is rounded in turn, and those still to come make up for its error as far as their
inputs correlate with its own (GPTQ, in the form that needs one Cholesky factor and no inverse).
Arrays have the groups of a convolution first: weights are [groups, inputs, outputs], and their
scales [groups, blocks, outputs], with one block unless the spec has a block size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.ir.ops import QuantSpec
from quantize.simulation.quantizers import block_scale, weight_codes

PANEL = 64  # Inputs that are rounded one by one, between two large products.
CHUNK_VALUES = 2**20  # Channels are independent, so a large layer goes this many weights at a time.
SEARCH_WORK = 2**31  # Multiplications that trying several scales in full may take.
SEARCH_VALUES = 2**21
LUCKY_VALUES = 2**19

Rounding = tuple[np.ndarray, np.ndarray]  # int8 codes, and scales.


def product(a: Any, b: Any, transpose_a: bool = False) -> np.ndarray:
    """TensorFlow's kernels are quicker than NumPy's, and keep to its thread settings."""
    return np.asarray(memoryview(tf.matmul(a, b, transpose_a=transpose_a)))


def decoded(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    groups, blocks, outputs = scales.shape
    values = codes.reshape(groups, blocks, -1, outputs) * scales[:, :, None]
    return values.reshape(codes.shape)


class Moments:
    """The factored second moments of a layer's inputs, which say what an error in it costs."""

    def __init__(self, x: np.ndarray, damping: float) -> None:
        """`x` is [groups, rows, inputs]. `damping` shrinks the correlations."""
        moments = product(x, x, transpose_a=True).copy()
        index = np.arange(x.shape[2])
        power = moments[:, index, index]
        # An input that these samples leave idle may not be idle in others.
        self.power = power + damping * (power + power.mean(1, keepdims=True)) / 2 + 1e-20
        moments[:, index, index] = self.power
        # The weakest come first, and are rounded last: nothing can make up for those.
        self.order = np.argsort(self.power.sum(0), kind="stable")
        self.factor = tf.linalg.cholesky(moments.take(self.order, 1).take(self.order, 2)).numpy()
        self.pivots = np.diagonal(self.factor, axis1=1, axis2=2)

    @functools.cached_property
    def feedback(self) -> np.ndarray:
        """How much of each later input's error an input should make up for."""
        return np.ascontiguousarray((self.factor / self.pivots[:, None]).transpose(0, 2, 1))

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution = tf.linalg.cholesky_solve(self.factor, right[:, self.order]).numpy()
        return solution[:, np.argsort(self.order)]


def _in_chunks(
    weights: np.ndarray, spec: QuantSpec, values: int, rounded: Callable[[slice], Rounding]
) -> Rounding:
    """Rounds some channels at a time, which bounds the memory and keeps the work in the cache."""
    outputs = weights.shape[2]
    step = max(values * outputs // weights.size, 64) if spec.per_channel else outputs
    codes, scales = zip(*(rounded(slice(i, i + step)) for i in range(0, outputs, step)))
    return np.concatenate(codes, 2), np.concatenate(scales, 2)


def _candidates(weights: np.ndarray, spec: QuantSpec, count: int, most: float = 1) -> np.ndarray:
    """Returns [groups, candidates, outputs] scales, from `most` times one that clips nothing."""
    peaks = np.abs(weights).max(1, keepdims=True)
    peaks = peaks if spec.per_channel else np.full_like(peaks, peaks.max())
    # The few weights of a block have no long tail to clip.
    least = min(spec.bits / (5.5 if spec.block_size else 9), 0.85) / (1 if spec.per_channel else 2)
    shares = np.geomspace(most, least, count, dtype=np.float32)[:, None]
    scales = np.maximum(peaks, 1e-20) * shares / weight_codes(spec.bits)[1]
    return block_scale(scales).numpy() if spec.block_size else scales


def _best(losses: np.ndarray, per_channel: bool) -> np.ndarray:
    """Returns [groups, 1, outputs] indices into the candidates."""
    losses = losses if per_channel else np.broadcast_to(losses.sum((0, 2))[:, None], losses.shape)
    return losses.argmin(1)[:, None]


def nearest(weights: np.ndarray, power: np.ndarray, spec: QuantSpec) -> Rounding:
    """Rounds to the nearest level of the best scale, for inputs taken as uncorrelated."""
    groups, inputs, _ = weights.shape
    size = spec.block_size or inputs
    power = power.reshape(-1, 1, size)

    def rounded(channels: slice) -> Rounding:
        blocks = np.ascontiguousarray(weights[:, :, channels]).reshape(len(power), size, -1)
        scales = _candidates(blocks, spec, 12 if spec.block_size else 8)

        def codes(scale: np.ndarray) -> np.ndarray:
            return np.rint(blocks / scale).clip(*weight_codes(spec.bits))

        each = np.split(scales, scales.shape[1], 1)
        losses = [power @ (codes(scale) * scale - blocks) ** 2 for scale in each]
        scale = np.take_along_axis(scales, _best(np.concatenate(losses, 1), spec.per_channel), 1)
        found = codes(scale).astype(np.int8)
        return found.reshape(groups, inputs, -1), scale.reshape(groups, inputs // size, -1)

    return _in_chunks(weights, spec, CHUNK_VALUES // 8, rounded)


def with_feedback(
    weights: np.ndarray, is_zero: np.ndarray | None, moments: Moments, spec: QuantSpec
) -> Rounding:
    """Pruned weights, in `is_zero`, stay zero.

    A thorough search pays where a channel has few, narrow weights: some scale suits them by luck.
    """
    is_thorough = spec.bits < 8 and spec.per_channel
    count = min(SEARCH_WORK // (weights.size * weights.shape[1]), SEARCH_VALUES // weights.size)
    count = 0 if spec.block_size else min(count, 24 if spec.bits < 8 else 4)
    if is_thorough and (many := min(LUCKY_VALUES // weights.size, 256)) > 2 * count >= 48:
        scales = _candidates(weights, spec, many, 1.5)[:, None]
    elif count >= 4 or (spec.bits == 8 and spec.per_channel):
        scales = _candidates(weights, spec, count if count >= 4 else 1)[:, None]
    else:
        scales = nearest(weights, moments.power, spec)[1][:, :, None]

    def rounded(channels: slice) -> Rounding:
        is_free = None if is_zero is None else ~is_zero[:, :, channels]
        return _best_rounding(
            weights[:, :, channels], is_free, scales[..., channels], moments, spec
        )

    return _in_chunks(weights, spec, CHUNK_VALUES, rounded)


def _best_rounding(
    weights: np.ndarray,
    is_free: np.ndarray | None,
    scales: np.ndarray,
    moments: Moments,
    spec: QuantSpec,
) -> Rounding:
    """Rounds with each of the [groups, blocks, candidates, outputs] scales, and keeps the best."""
    (groups, inputs, outputs), (_, blocks, count, _) = weights.shape, scales.shape

    def side_by_side(x: np.ndarray) -> np.ndarray:
        return np.tile(x[:, moments.order], count)

    steps = scales.reshape(groups, blocks, -1)
    rows = moments.order // (inputs // blocks)
    codes, errors = _round_in_turn(
        side_by_side(weights),
        None if is_free is None else side_by_side(is_free),
        [steps[:, row] for row in rows],
        moments.feedback,
        spec.bits,
    )
    if not spec.block_size:
        errors *= moments.pivots[:, :, None] / steps
        losses = np.sum(errors**2, 1, np.float64, keepdims=True)
        gains = np.zeros_like(steps)
        if spec.bits < 8 and spec.per_channel:  # For known codes, the best scale is a regression.
            results = product(moments.factor, codes.astype(np.float32), transpose_a=True)
            shared = np.sum(results * errors, 1, keepdims=True)
            gains = (shared / (np.sum(results**2, 1, keepdims=True) + 1e-30)).clip(-0.5, 0.5)
            losses -= gains * shared
        losses *= np.square(steps, dtype=np.float64)
        best = _best(losses.reshape(groups, count, outputs), spec.per_channel)
        steps = np.take_along_axis((steps * (1 + gains)).reshape(groups, count, outputs), best, 1)
        codes = np.take_along_axis(codes.reshape(groups, inputs, count, -1), best[:, None], 2)
    return codes.reshape(weights.shape)[:, np.argsort(moments.order)], steps


def _round_in_turn(
    weights: np.ndarray,
    is_free: np.ndarray | None,
    scales: list[np.ndarray],
    feedback: np.ndarray,
    bits: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes, and how far each lies from the value that it was wanted at."""
    low, high = weight_codes(bits)
    wanted, errors = weights.copy(), np.empty_like(weights)
    codes = np.empty(weights.shape, np.int8)
    for stop in range(weights.shape[1], 0, -PANEL):
        start = max(stop - PANEL, 0)
        if stop < weights.shape[1]:
            wanted[:, start:stop] += product(feedback[:, start:stop, stop:], errors[:, stop:])
        for i in range(stop - 1, start - 1, -1):
            row, done = wanted[:, i], slice(i + 1, stop)
            row += (feedback[:, i : i + 1, done] @ errors[:, done])[:, 0]
            code = np.minimum(np.maximum(np.rint(row / scales[i]), low), high)
            if is_free is not None:
                code *= is_free[:, i]
            codes[:, i], level = code, code * scales[i]
            errors[:, i] = weights[:, i] - level
            row -= level
    return codes, wanted
