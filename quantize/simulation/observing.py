"""Ranges that follow the batches, and the switch that starts quantization after a delay.

These are plain functions of tensors: the caller keeps the state, in whatever kind of variable.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

DECAY = 0.999


def debiased_rate(count: tf.Tensor, decay: float = DECAY) -> tf.Tensor:
    """Returns the weight of the `count`th batch, from 1, in a moving average with no start value.

    The first batch replaces whatever was there, and early ones are averaged evenly.
    """
    # Float32 would leave the first weight 5e-5 short of 1.
    rate = (1 - decay) / (1 - tf.constant(decay, tf.float64) ** tf.cast(count, tf.float64))
    return tf.cast(rate, tf.float32)


def excess(average: Any, batch: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """Returns what to subtract from a moving average to take in one more batch."""
    return tf.raw_ops.Mul(x=tf.raw_ops.Sub(x=average, y=batch), y=rate)


def highest(x: tf.Tensor, axes: Any) -> tf.Tensor:
    return tf.raw_ops.Max(input=x, axis=axes)


def lowest(x: tf.Tensor, axes: Any) -> tf.Tensor:
    return tf.raw_ops.Min(input=x, axis=axes)


def symmetric(low: Any, high: Any, bits: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the least range around two ends whose zero point is the middle code."""
    ratio = 1 - 2.0 ** (1 - bits)
    reach = tf.maximum(-low, high / ratio)
    return -reach, reach * ratio


def has_started(count: tf.Tensor, delay: int) -> tf.Tensor:
    """Says whether the `count`th step, from 1, is past a delay."""
    return tf.greater_equal(count, delay)


def switched(is_on: tf.Tensor | None, quantized: tf.Tensor, plain: tf.Tensor) -> tf.Tensor:
    """Returns `quantized` once a scalar switch is on. None is always on."""
    # Select, unlike a branch, adds one op and leaves the graph free of control flow.
    return quantized if is_on is None else tf.raw_ops.Select(condition=is_on, x=quantized, y=plain)


def quantize_between(x: tf.Tensor, low: tf.Tensor, high: tf.Tensor, bits: int) -> tf.Tensor:
    """Rounds to the grid that `quantizers.make_grid` gives for these ends, in one op.

    The op moves the ends itself until zero is a level. Above 8 bits they must be symmetric.
    """
    return tf.raw_ops.FakeQuantWithMinMaxVars(inputs=x, min=low, max=high, num_bits=bits)
