"""The one sensitivity estimate: what noise on each tensor adds to the error of the results.

One backward pass from the results' readings, with random signs, gives a gradient whose square is
the diagonal of the Gauss-Newton matrix (Hutchinson's estimator). Rounding errors are independent,
so a tensor costs the sum of those squares times the variance of its rounding.
"""

from __future__ import annotations

import collections
import math

import numpy as np
import tensorflow as tf

from quantize.analysis.masks import Extremes
from quantize.analysis.results import Results
from quantize.analysis.summaries import as_channels
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, RangeRule
from quantize.simulation.executor import Executor

# Zeros and the top of a range are not rounded. A channel that a few samples leave at zero is not
# idle on all, so this share of its gradient there still counts when channels are compared.
_IDLE_SHARE = 0.1
_MANY_PLACES = 16
_TAIL = 0.4  # Of a tensor's peak. Clipping seldom goes further.


def rounding_variance(span: float | np.ndarray, bits: int = 8) -> float | np.ndarray:
    return (span / (2**bits - 1)) ** 2 / 12


def rounds(op: Op) -> bool:
    """Says whether an op's results are rounded anew. Those of a join are, to its common range."""
    kernel = KERNELS[op.kernel]
    if op.kernel == "MUL" and any(x.op == "literal" and not x.payload[1] for x in op.expressions):
        return False  # The range scales with the values, so the codes stay as they are.
    return kernel.rule is not RangeRule.FOLLOWS or kernel.rounds


class Sensitivity:
    """Each figure is the error that noise of variance 1 would add."""

    def __init__(self, executor: Executor, results: Results, extremes: Extremes) -> None:
        self._graph, self._results, self._extremes = executor.lowered, results, extremes
        self.total: dict[Tensor, float] = collections.defaultdict(float)
        self.channels: dict[Tensor, np.ndarray] = {}
        self.powers: dict[Tensor, np.ndarray] = {}  # The mean square of what weights multiply.
        # For the largest values: the squared effect of moving them, their number, and that of all.
        self._tails: dict[Tensor, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        self._uses: dict[tuple[Op, Tensor], float] = collections.defaultdict(float)
        self._random = np.random.default_rng(0)
        for number, (batch, state) in enumerate(results.feeds):
            executor.state = list(state)
            self._add(executor, number, list(batch))
        executor.forget_weights()

    def of_use(self, op: Op, x: Tensor) -> float:
        """Returns the sensitivity to noise that only one of a tensor's readers sees."""
        is_deciding = op.kernel == "SOFTMAX" or not op.outputs[0].is_real
        if len(self._graph.readers[x]) == 1 or (is_deciding and x in self._results.tensors):
            return self.total[x]
        return self._uses[op, x]

    def of_tail(self, x: Tensor) -> float:
        """Returns how many times more an error costs in a tensor's largest values than in others.

        A transformer's few huge values carry much of what it computes.
        """
        effect, count, size = self._tails.get(x, np.zeros(3))
        return float(effect / (count + 1) / (self.total.get(x, 0) / (size + 1) + 1e-60))

    def of_weights(self, op: Op, weights: np.ndarray, bits: int, per_channel: bool = True) -> float:
        """Returns the error from rounding a layer's weights to the nearest level."""
        (x, *_), (y,) = op.tensors, op.outputs
        if x not in self.powers or y not in self.channels:
            return 0.0
        rows = weights.reshape(-1, weights.shape[-1])
        if per_channel and len(rows) == 1:  # A channel's only weight is its scale.
            return 0.0
        peaks = np.maximum(rows.max(0), -rows.min(0)).astype(float)
        variances = rounding_variance(2 * (peaks if per_channel else peaks.max()), bits)
        powers, is_depthwise = self.powers[x], weights.shape[-2] == 1
        powers = np.repeat(powers, len(peaks) // len(powers)) if is_depthwise else powers.mean()
        return float(np.sum(self.channels[y] * variances * powers) * len(rows))

    def _add(self, executor: Executor, number: int, batch: list[np.ndarray]) -> None:
        values: dict[Tensor, tf.Tensor] = {}
        copies: dict[tuple[Op, Tensor], tf.Tensor] = {}

        def watch(tensor: Tensor, value: tf.Tensor) -> None:
            if tensor.is_real:
                tape.watch(value)
                values[tensor] = value

        def copy_for(op: Op, x: Tensor, value: tf.Tensor) -> tf.Tensor:
            is_shared = x.is_real and len(self._graph.readers[x]) > 1
            return copies.setdefault((op, x), tf.identity(value)) if is_shared else value

        with tf.GradientTape() as tape:
            executor.run(batch, watch, copy_for)
            readings = [
                self._results.read(i, number, values[y])
                for i, y in enumerate(self._results.tensors)
            ]
        seeds = []
        for reading, batches in zip(readings, self._results.exact):
            size = np.float32(1 / math.sqrt(max(sum(x.size for x in batches), 1)))
            seeds.append(tf.constant(self._random.choice([-size, size], reading.shape)))
        gradients = tape.gradient(readings, [*values.values(), *copies.values()], seeds)
        keys: list[Tensor | tuple[Op, Tensor]] = [*values, *copies]
        for key, gradient in zip(keys, gradients):
            tensor = key if isinstance(key, Tensor) else key[1]
            if gradient is not None and (array := np.asarray(memoryview(values[tensor]))).size:
                self._record(key, tensor, array, np.asarray(tf.convert_to_tensor(gradient)))

    def _record(
        self, key: Tensor | tuple[Op, Tensor], tensor: Tensor, value: np.ndarray, slope: np.ndarray
    ) -> None:
        (low, high), samples = self._extremes.get(tensor.name, (0, 0)), len(np.atleast_1d(value))
        value, slope = as_channels(tensor, value), as_channels(tensor, slope)
        squares = _column_squares(slope * ((value != 0) & (value != high)))
        source = self._graph.producers.get(tensor)
        if (
            len(value) >= _MANY_PLACES * samples > _MANY_PLACES
            and high > low
            and source
            and rounds(source)
        ):
            squares = np.maximum(squares, _coherent(value, slope, samples, low, high))
        if not isinstance(key, Tensor):
            self._uses[key] += squares.sum()
            return
        self.total[tensor] += squares.sum()
        flat = value.reshape(-1)
        tail = np.flatnonzero(np.abs(flat) > _TAIL * max(high, -low))
        pushes = slope.reshape(-1)[tail] * np.sign(flat[tail])
        effects = np.bincount(tail * samples // flat.size, np.nan_to_num(pushes))
        self._tails[tensor] += effects @ effects, len(tail), flat.size
        squares += _IDLE_SHARE * (_column_squares(slope) - squares).clip(0)
        self.channels[tensor] = self.channels.get(tensor, 0) + squares
        if any(KERNELS[op.kernel].weights for op in self._graph.readers.get(tensor, ())):
            share = 1 / len(value) / len(self._results.feeds)
            self.powers[tensor] = self.powers.get(tensor, 0) + share * _column_squares(value)


def _column_squares(rows: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.einsum("rc,rc->c", rows, rows), posinf=1e30).astype(float)


def _coherent(
    value: np.ndarray, slope: np.ndarray, samples: int, low: float, high: float
) -> np.ndarray:
    """Returns each channel's sensitivity to the very errors that rounding makes in these values.

    A channel that spans few levels errs alike at many places of an image, and those errors add up
    where independent ones would cancel. What is the same in all samples is left to bias correction.
    """
    levels = value.clip(low, high) * np.float32(255 / (high - low))
    errors = (np.rint(levels) - levels).reshape(samples, -1, value.shape[1])
    slopes = slope.reshape(errors.shape)
    effects = np.einsum("spc,spc->sc", errors, slopes) - errors.mean((0, 1)) * slopes.sum(1)
    return 12 * _column_squares(effects)
