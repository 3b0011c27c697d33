"""The arithmetic of rounding activations, weights, biases and constants to their grids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from quantize.ir.ops import QuantSpec
from quantize.ir.plan import Range

MIN_SPAN = 1e-9  # Keeps every scale, and every product of two, a normal float32.
# The largest bias that leaves the accumulator room, by activation width. Ethos-U holds 40 bits.
MAX_BIAS = {8: 2.0**30, 16: 2.0**38}
CACHED_VALUES = 2**17
# Applies a function that rounds, and gives the result a gradient.
Rounding = Callable[[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]], tf.Tensor]


class Grid(NamedTuple):
    """The levels of a tensor: `scale * (code - zero_point)`, from `low` to `high`."""

    low: tf.Tensor
    high: tf.Tensor
    scale: tf.Tensor
    zero_point: tf.Tensor
    bits: Any


class Quantized(NamedTuple):
    """A constant operand on its grid."""

    values: tf.Tensor
    scale: tf.Tensor  # One number, or one for each channel of the last axis.
    zero_point: Any = 0


def straight_through(x: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    """Returns `result`, with the gradient going to `x` as it is."""
    return x + tf.stop_gradient(result - x)


def with_identity_gradient(x: tf.Tensor, rounded: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Returns `rounded(x)`. In a graph, the gradient goes to `x` as it is, even once saved."""
    return rounded(x) if tf.executing_eagerly() else straight_through(x, rounded(x))


def make_grid(low: tf.Tensor, high: tf.Tensor, bits: Any, symmetric: Any = False) -> Grid:
    """Returns the grid for a range, or for vectors of them, moved so that zero is a level.

    At 16 bits the kernels need a zero point of 0, so the range becomes symmetric.
    """
    low, high = tf.minimum(low, 0.0), tf.maximum(high, 0.0)
    is_symmetric = (np.asarray(bits) == 16) | symmetric
    levels = (2.0 ** np.asarray(bits) - 1).astype(np.float32)
    half = ((levels + 1) / 2).astype(np.float32)  # NumPy 1 makes a float64 of a scalar.
    # At 8 bits the lowest code counts too, so that a range made from its own ends stays as it is.
    peak = tf.maximum(-low * np.where(symmetric, 127 / 128, 1).astype(np.float32), high)
    span = tf.where(is_symmetric, peak * (levels / (half - 1)), high - low)
    scale = tf.maximum(span, MIN_SPAN) / levels
    below = tf.where(is_symmetric, half, straight_through(-low / scale, tf.round(-low / scale)))
    zero_point = tf.round(below) - half
    return Grid(-below * scale, (levels - below) * scale, scale, zero_point, bits)


def frozen(grid: Grid) -> Grid:
    """Returns a grid that takes no gradient."""
    low, high, scale, zero_point = map(tf.stop_gradient, grid[:4])
    return Grid(low, high, scale, zero_point, grid.bits)


def fixed_bounds(grid: Range) -> tuple[float, float]:
    """Returns the range from which `make_grid` gives a kernel's fixed scale and zero point."""
    assert grid.fixed is not None
    scale, zero_point = grid.fixed
    top = 2 ** (grid.bits - 1) - 1
    return scale * (-top if grid.bits == 16 else -top - 1 - zero_point), scale * (top - zero_point)


class Grids:
    """The grids of all of a plan's ranges, computed at once from [ranges, 2] bounds."""

    def __init__(self, ranges: Sequence[Range], bounds: tf.Tensor) -> None:
        self._ranges = ranges
        limits = [
            np.repeat(fixed_bounds(r), 2) if r.fixed else np.tile(r.limits, 2) for r in ranges
        ]
        least, most = np.reshape(limits, (-1, 2, 2)).astype(np.float32).transpose(2, 0, 1)
        low, high = tf.unstack(tf.minimum(tf.maximum(bounds, least), most), axis=1)
        symmetric = np.array([r.symmetric for r in ranges], bool)
        self.all = make_grid(low, high, np.array([r.bits for r in ranges]), symmetric)
        # Kernels compare a fixed scale exactly, so it must not come out of a division.
        is_fixed = np.array([bool(r.fixed) for r in ranges], bool)
        scales = np.array([r.fixed[0] if r.fixed else 0 for r in ranges], np.float32)
        self.all = self.all._replace(scale=tf.where(is_fixed, scales, self.all.scale))

    @functools.cached_property
    def _each(self) -> list[Grid]:
        columns = [tf.unstack(column, len(self._ranges)) for column in self.all[:4]]
        return [Grid(*row) for row in zip(*columns, (r.bits for r in self._ranges))]

    def __getitem__(self, number: int) -> Grid:
        return self._each[number]


def quantize(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Rounds and clips to a grid. Clipped values pass their gradient to the range, not to `x`."""
    return tf.raw_ops.FakeQuantWithMinMaxVars(
        inputs=x, min=grid.low, max=grid.high, num_bits=grid.bits
    )


def break_ties(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Moves means of codes, which often lie midway between two, away from code 0 as pools do."""
    return x + tf.stop_gradient(tf.sign(x + grid.zero_point * grid.scale) * (grid.scale / 512))


def second_rounding(sum_scale: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Returns how far the built-in kernels move a sum before they round it to a grid.

    They round after their multiplier, which makes ties, and again after their shift.
    """
    exponent = tf.floor(tf.math.log(sum_scale / grid.scale) / np.log(2))
    return tf.stop_gradient(tf.where(exponent < -1, 2**exponent * grid.scale, 0.0))


def quantize_constant(
    x: tf.Tensor,
    bits: int,
    least_scale: Any,
    rounding: Rounding = with_identity_gradient,
    symmetric: bool = False,
) -> Quantized:
    """Rounds an operand of ADD, MUL and the like to a grid of its own."""
    fixed = tf.stop_gradient(x)
    low, high = tf.reduce_min(fixed), tf.reduce_max(fixed)
    high = tf.maximum(high, tf.minimum(low, 0.0) + tf.stop_gradient(least_scale) * 2**bits)
    grid = make_grid(low, high, bits, symmetric and bits == 8)
    return Quantized(rounding(x, lambda x: quantize(x, grid)), grid.scale, grid.zero_point)


def weight_codes(bits: int) -> tuple[float, float]:
    """Returns the lowest and highest code. Packed weights have one more than int8 kernels take."""
    top = 2.0 ** (bits - 1) - 1
    return -top - (bits <= 4), top


def _largest(weights: tf.Tensor, per_channel: bool) -> tf.Tensor:
    sizes = tf.abs(tf.stop_gradient(weights))
    if per_channel and sizes.shape.num_elements() > CACHED_VALUES:
        # A reduction walks down each column, which is several times slower than this.
        sizes = tf.reshape(sizes, [-1, sizes.shape[-1]])
        while sizes.shape.num_elements() > CACHED_VALUES and sizes.shape[0] % 2 == 0:
            sizes = tf.maximum(*tf.split(sizes, 2))
    return tf.reduce_max(sizes, list(range(sizes.shape.rank - 1)) if per_channel else None)


def quantize_weights(
    weights: tf.Tensor,
    bits: int,
    per_channel: bool,
    clip_ratio: tf.Tensor | None,
    least_scale: tf.Tensor,
    rounding: Rounding = with_identity_gradient,
) -> Quantized:
    """Rounds weights, whose last axis counts output channels, to a symmetric grid."""
    largest, top = _largest(weights, per_channel), weight_codes(bits)[1]
    least_scale = least_scale if per_channel else tf.reduce_max(least_scale)
    scale = tf.maximum((largest if clip_ratio is None else largest * clip_ratio) / top, least_scale)

    def rounded(weights: tf.Tensor) -> tf.Tensor:
        return (
            tf.round(weights / scale) * scale
            if clip_ratio is None
            else _on_grid(weights, scale, bits)
        )

    return Quantized(rounding(weights, rounded), scale)


def _on_grid(weights: tf.Tensor, scale: tf.Tensor, bits: int) -> tf.Tensor:
    lowest, top = weight_codes(bits)
    return tf.round(tf.maximum(tf.minimum(weights / scale, top), lowest)) * scale


def quantize_blocks(
    weights: tf.Tensor, spec: QuantSpec, clip_ratio: tf.Tensor | None, rounding: Rounding
) -> Quantized:
    """Rounds [inputs, outputs] weights with [blocks, 1, outputs] scales."""
    blocks = tf.reshape(weights, [-1, spec.block_size, weights.shape[-1]])
    fixed, top = tf.stop_gradient(blocks), weight_codes(spec.bits)[1]
    largest = tf.maximum(tf.reduce_max(fixed, 1, True), -tf.reduce_min(fixed, 1, True))
    scale = (largest if clip_ratio is None else largest * clip_ratio) / top
    scale = tf.stop_gradient(block_scale(scale)) + (scale - tf.stop_gradient(scale))
    rounded = rounding(blocks, lambda blocks: _on_grid(blocks, scale, spec.bits))
    return Quantized(tf.reshape(rounded, weights.shape), scale)


def block_scale(scale: Any) -> tf.Tensor:
    """Rounds scales to what both the file's float16 and XNNPACK's bfloat16 hold."""
    scale = tf.cast(tf.clip_by_value(scale, 2.0**-24, 2.0**15), tf.bfloat16)
    return tf.cast(tf.cast(tf.cast(scale, tf.float32), tf.float16), tf.float32)


def to_float16(weights: tf.Tensor) -> tf.Tensor:
    limited = tf.clip_by_value(weights, tf.float16.min, tf.float16.max)
    return tf.cast(tf.cast(limited, tf.float16), tf.float32)


def quantize_dynamically(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """Rounds to 8 bits between the extremes over `axes`, as a dynamic-range kernel does."""
    fixed = tf.stop_gradient(x)
    low = tf.minimum(tf.reduce_min(fixed, axes, True), 0.0)
    scale = tf.maximum(tf.maximum(tf.reduce_max(fixed, axes, True), 0.0) - low, 1e-30) / 255
    top = 255 + tf.round(low / scale)
    rounded = tf.minimum(tf.round(fixed * (1 / scale)), top) * scale
    return rounded if tf.executing_eagerly() else rounded + (x - fixed)


def quantize_bias(
    bias: tf.Tensor, scale: tf.Tensor, rounding: Rounding = with_identity_gradient
) -> Quantized:
    return Quantized(rounding(bias, lambda bias: tf.round(bias / scale) * scale), scale)


def interpolate(
    function: Any, undefined: int | None, x: tf.Tensor, source: Grid, result: Grid
) -> tf.Tensor:
    """Computes a function as the 16-bit table kernels do: linearly between 513 entries.

    Each entry is moved by half the error at the middle of its segment. `undefined` is the code
    for inputs of zero or less, where the function has no value for them.
    """
    points = (np.arange(1025, dtype=np.float32) * (65535 / 1024) - 32768) * source.scale
    exact = function(points) / result.scale
    if undefined is not None:
        exact = tf.where(points > 0, exact, float(undefined))
    exact = tf.clip_by_value(exact, -1e9, 1e9)
    ends, middles = exact[::2], exact[1::2]
    error = tf.round((tf.round(ends[:-1]) + ends[1:]) / 2) - tf.round(middles)
    table = tf.clip_by_value(tf.round(ends) - tf.pad(tf.round(error / 2), [[0, 1]]), -32768, 32767)
    position = tf.clip_by_value(tf.round(x / source.scale), -32768, 32767) / 128 + 256
    index = tf.cast(position, tf.int32)
    left, right = tf.gather(table, index), tf.gather(table, index + 1)
    return tf.stop_gradient((left + (right - left) * (position % 1)) * result.scale)
