"""Gradients that learn ranges and scales, in few passes over the data.

They take the place of the registered gradients of ordinary ops, in the graph that is being built.
No value changes, and the graph records nothing of them: once saved, it trains with the plain ones.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from quantize import tf_internals
from quantize.simulation import quantizers
from quantize.simulation.quantizers import Grids, Quantized

# A range is two numbers, so this many of a batch's values tell well enough where to move them.
RANGE_SAMPLE_VALUES = 2**14
USUAL_BATCH = 32
# How hard narrow weights are pulled towards their levels.
DAMPING = 4.0


def _replacing(**gradients: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Gives these gradients to the ops of these types that are made within the context.

    `tf.custom_gradient` would keep every graph alive in a global registry, and traces slowly.
    """
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf_internals.overriding_gradients(gradients)


def _between(gradient: tf.Tensor, x: tf.Tensor, low: Any, stretch: Any) -> tf.Tensor:
    """Keeps the gradient where `low < x < low + 6 / stretch`. A `low` of None is zero.

    This is several times faster than comparing and selecting.
    """
    position = (x if low is None else x - low) * stretch
    return tf.raw_ops.Relu6Grad(gradients=gradient, features=position)


class LearnedRanges:
    """Rounds to grids whose ends learn from both what is clipped and what is rounded (LSQ)."""

    def __init__(self, grids: Grids) -> None:
        self._grids = grids
        low, high, scale, _, bits = grids.all
        # What rounds to an end is not clipped. One op for all ranges costs less than one for each.
        columns = [1 / (high - low), low - scale / 2, 6 / (high - low + scale), 6 / (high - low)]
        self._numbers = list(zip(*(tf.unstack(tf.stop_gradient(c), len(bits)) for c in columns)))

    def quantize(self, x: tf.Tensor, number: int, is_rectified: bool, rows: int) -> tf.Tensor:
        """The range learns from the first `rows` of `x`, or from all if that is 0.

        `is_rectified` says that the clipping stands for a ReLU.
        """
        grid = self._grids[number]
        if grid.bits == 16 and not (is_rectified or rows):  # Only what is clipped matters.
            return quantizers.quantize(x, grid)
        per_span, edge, stretch, rectified_stretch = self._numbers[number]
        window = (None, rectified_stretch) if is_rectified else (edge, stretch)

        def gradients(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
            x, low, high = op.inputs
            gradient = tf.convert_to_tensor(gradient)
            part, x_part, y_part = _sample(gradient, x, op.outputs[0], rows)
            inside, to_low, to_high = tf.raw_ops.FakeQuantWithMinMaxVarsGradient(
                gradients=part, inputs=x_part, min=low, max=high, num_bits=grid.bits
            )
            to_span = tf.reduce_sum(tf.raw_ops.MulNoNan(x=y_part - x_part, y=inside)) * per_span
            # Once the sample has been read, the passes over everything can work in place.
            with tf.control_dependencies([to_span]):
                to_x = _between(gradient, x, *window)
            return [to_x, to_low - to_span, to_high + to_span]

        with _replacing(FakeQuantWithMinMaxVars=gradients):
            return quantizers.quantize(x, grid)


def sample_rows(x: tf.Tensor) -> int:
    """Returns from how many rows of an activation its range should learn, or 0 for all."""
    if not x.shape.rank:
        return 0
    size = x.shape[1:].num_elements() or RANGE_SAMPLE_VALUES
    rows = math.ceil(RANGE_SAMPLE_VALUES / size)
    return rows if rows < (x.shape[0] or USUAL_BATCH) else 0


def _sample(gradient: tf.Tensor, x: tf.Tensor, y: tf.Tensor, rows: int) -> list[tf.Tensor]:
    """Returns the first rows of each, with the gradient scaled up to stand for all."""
    if not rows:
        return [gradient, x, y]
    span = {"begin": tf.constant([0]), "end": tf.constant([rows]), "strides": tf.constant([1])}
    part, x, y = (tf.raw_ops.StridedSlice(input=whole, **span) for whole in (gradient, x, y))
    sizes = [tf.cast(tf.raw_ops.Size(input=t), tf.float32) for t in (gradient, part)]
    return [part * tf.realdiv(*sizes), x, y]


def _to_first_input(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    return [gradient, *[None] * (len(op.inputs) - 1)]


_PASSING = dict.fromkeys(
    ["RealDiv", "Minimum", "Maximum", "Round", "Mul", "FakeQuantWithMinMaxVars"], _to_first_input
)


def passing(x: tf.Tensor, rounded: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """A `quantizers.Rounding` that adds no op to either pass."""
    with _replacing(**_PASSING):
        return rounded(x)


def reached_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the inputs to which an op passes a gradient."""
    try:
        gradient = tf_internals.get_gradient_function(op)
    except LookupError:
        return []
    if gradient is _to_first_input:
        return [op.inputs[0]]
    is_blocked = gradient is None or op.type in ("Round", "Rint", "Floor", "Ceil")
    return [] if is_blocked else [x for x in op.inputs if x.dtype.is_floating]


def learning_scale(bits: int) -> quantizers.Rounding:
    """Returns a rounding for weights that gives their scale a gradient (LSQ), and none to those
    that it clips. Its last op must be the product of codes and scale."""
    lowest, highest = quantizers.weight_codes(bits)

    def rounding(weights: tf.Tensor, rounded: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        def gradients(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
            codes, scale = op.inputs
            gradient = tf.convert_to_tensor(gradient)
            position = weights / scale
            inside = _between(gradient, position, lowest - 0.5, 6 / (highest - lowest + 1))
            # Blocks keep their axes, and lie along the second.
            axes = list(range(weights.shape.rank - scale.shape.rank)) or [1]
            to_scale = tf.reduce_sum(gradient * codes - inside * position, axes)
            return [inside, tf.reshape(to_scale, scale.shape)]

        with _replacing(**{**_PASSING, "Mul": gradients}):
            return rounded(weights)

    return rounding


def damped(weights: Sequence[tf.Tensor], rounded: Sequence[Quantized]) -> list[Quantized]:
    """Pulls the weights of all layers towards their present levels.

    A weight whose best value lies between two levels is pushed back across the boundary from
    either side, and flips at every op. The gradient is taken at the level, so it lacks the loss's
    curvature, which says what a flip would cost. The pull supplies that, from the gradient's
    square. Taken relative to the whole model's gradient, it suits a loss of any size.
    """
    count = len(weights)

    def gradients(op: tf.Operation, *given: tf.Tensor) -> list[tf.Tensor | None]:
        values, floats, scales = (op.inputs[i : i + count] for i in range(0, 3 * count, count))
        to_values = list(map(tf.convert_to_tensor, given[:count]))
        scales = list(map(_for_each_weight, scales, values))
        effects = [tf.square(gradient * scale) for gradient, scale in zip(to_values, scales)]
        total = tf.sqrt(tf.add_n(list(map(tf.reduce_sum, effects))))
        strength = tf.math.divide_no_nan(DAMPING, total)
        pulls = []
        for effect, level, weight, scale in zip(effects, values, floats, scales):
            offset = (weight - level) / scale
            # A weight past the grid's end has no boundary near it.
            pulls.append(_between(effect * offset, offset, -0.6, 5.0) * (strength / scale))
        return [*to_values, *pulls, *[None] * count]

    with _replacing(IdentityN=gradients):
        parts = tf.identity_n([*(q.values for q in rounded), *weights, *(q.scale for q in rounded)])
    return [q._replace(values=values) for q, values in zip(rounded, parts)]


def _for_each_weight(scale: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    is_blockwise = scale.shape.rank == 3
    return tf.repeat(scale[:, 0], weights.shape[0] // scale.shape[0], 0) if is_blockwise else scale


def pointwise_convolutions() -> contextlib.AbstractContextManager[None]:
    """Differentiates the pointwise convolutions made within the context as matrix products."""
    return _replacing(Conv2D=_pointwise_gradient)


def _pointwise_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
    x, weights = op.inputs
    inputs, outputs = weights.shape[2:]
    rows = tf.reshape(gradient, [-1, outputs])
    to_x = tf.matmul(rows, tf.reshape(weights, [inputs, outputs]), transpose_b=True)
    to_weights = tf.matmul(tf.reshape(x, [-1, inputs]), rows, transpose_a=True)
    return [tf.reshape(to_x, tf.shape(x)), tf.reshape(to_weights, weights.shape)]
