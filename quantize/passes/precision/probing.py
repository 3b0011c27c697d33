"""Runs plans on a few samples, and weighs each result's error against how much it varies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from quantize.analysis.metrics import Judge, Results, is_softmax
from quantize.analysis.observation import Observation, evaluator
from quantize.data import Samples
from quantize.ir.expressions import Evaluator, named
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.passes.precision.wide_forms import DEEPEST
from quantize.simulation import quantizers
from quantize.simulation.lockstep import last_readers, split_feeds
from quantize.simulation.quantizers import Grids
from quantize.simulation.simulator import FloatSimulator, Simulator

FEW_COLUMNS = 16  # So few are quantities of their own, each judged by its own variation.
# A kernel's fixed grid is what users expect of its results, so those count as varying this much.
_LEAST_VARIANCE = {"LOGISTIC": 2.0**-8, "TANH": 2.0**-6, "LOG_SOFTMAX": 1.0}
# A mask that is given as ones and zeros may have a few in a hundred wrong, as decisions may.
_LEAST_VARIANCE["SELECT_V2"] = 5.0
SOFTMAX_WEIGHT = 1 / 6  # With this, an error of 0.01 changes about one prediction in seven.
_NOTHING = (100 * quantizers.MIN_SPAN) ** 2

Rounder = Callable[[Op], tf.Tensor]
Visitor = Callable[[Tensor, tf.Tensor], None]


def _ignore(tensor: Tensor, value: tf.Tensor) -> None:
    pass


class _WeightsOnly(FloatSimulator):
    """Takes weights that were rounded once for all trials, and leaves the rest in float."""

    weights_of: Rounder

    def operands(self, op: Op) -> list[tf.Tensor]:
        if not KERNELS[op.kernel].weights:
            return super().operands(op)
        # A bias has 32 bits or more, so its rounding is not worth the time.
        rest = map(self.evaluate, op.expressions[1 : len(op.inputs) - 1])
        return [self.values[op.tensors[0].name], self.weights_of(op), *rest]


class _Trial(_WeightsOnly, Simulator):
    """Rounds the rest too."""


class Errors(NamedTuple):
    """Each has a number for each judged result."""

    # As a share of the result's variance. For a softmax, it is the squared distance between the
    # roots of the probabilities, before their own rounding.
    harm: np.ndarray
    # The same, but for a softmax that of its logits, which no lucky near tie can sway.
    noise: np.ndarray
    overall: np.ndarray  # As a share of the mean square, so with the offset counted as signal.


class Probe:
    """Holds the float results for some samples."""

    def __init__(self, seen: Observation, samples: Samples, count: int) -> None:
        self._seen, self._samples = seen, samples
        lowered = seen.lowered
        self._feeds, _ = split_feeds(seen.executor, samples, count, 0)
        judge = Judge(lowered)
        self._origins = [judge.origin(tensor) for tensor in judge.tensors]
        self.tensors = judge.tensors
        self._values: Mapping[str, Any] = {}
        self._rounded: dict[Any, tf.Tensor] = {}
        self._wanted = self.run_in_float()

    def with_count(self, count: int) -> Probe:
        other = Probe(self._seen, self._samples, count)
        other._rounded = self._rounded
        return other

    def run_in_float(
        self, visit: Visitor = _ignore, lowered: LoweredGraph | None = None
    ) -> Results:
        return self._run(lowered or self._seen.lowered, _WeightsOnly, self._exact_weights, visit)

    def errors(self, plan: Plan, bounds: np.ndarray, visit: Visitor = _ignore) -> Errors:
        make = functools.partial(_Trial, plan, Grids(plan.ranges, tf.constant(bounds)))
        return self._errors(self._run(plan, make, self._rounded_weights, visit))

    def weight_errors(self, exact: Collection[Op]) -> Errors:
        """Returns the errors with nothing rounded but weights, and those of `exact` not even."""

        def weights_of(op: Op) -> tf.Tensor:
            return self._exact_weights(op) if op in exact else self._rounded_weights(op)

        return self._errors(self._run(self._seen.lowered, _WeightsOnly, weights_of))

    def _errors(self, given: Results) -> Errors:
        results = zip(self.tensors, self._origins, self._wanted, given)
        table = np.reshape([self._error(*result) for result in results], (-1, 3))
        return Errors(*np.nan_to_num(table, nan=1.0, posinf=1.0).T)

    def use_tuning(self, values: Mapping[str, Any]) -> None:
        """Takes the variables of the plans to come. Without any, weights get 8 bits, so that how
        narrow they are has no bearing on the activations' widths."""
        self._values = values
        self._rounded.clear()

    def _exact_weights(self, op: Op) -> tf.Tensor:
        return self._first_evaluator(op.expressions[0])

    def _rounded_weights(self, op: Op) -> tf.Tensor:
        if (weights := op.expressions[0]) not in self._rounded:
            evaluate, bits, per_channel, reach = self._first_evaluator, 8, True, None
            if self._values:
                evaluate = Evaluator(self._reader(evaluate))
                bits, per_channel = op.weights.bits, op.weights.per_channel
                reach = evaluate(op.clip_ratio) if op.clip_ratio else None
            self._rounded[weights] = quantizers.quantize_weights(
                evaluate(weights), bits, per_channel, reach, tf.constant(1e-30)
            ).values
        return self._rounded[weights]

    def _reader(self, evaluate: Evaluator) -> Callable[[str], Any]:
        return lambda name: self._values[name] if name in self._values else evaluate(named(name))

    def _run(
        self,
        lowered: LoweredGraph,
        make: Callable[..., _WeightsOnly],
        weights_of: Rounder,
        visit: Visitor = _ignore,
    ) -> Results:
        executor = self._seen.executor
        self._first_evaluator = evaluator(executor, self._samples)
        outputs = dict(zip(self._seen.lowered.outputs, lowered.outputs))
        names = [
            (
                origin.tensors[0] if origin and is_softmax(origin) else outputs.get(tensor, tensor)
            ).name
            for tensor, origin in zip(self.tensors, self._origins)
        ]
        expiring = last_readers(lowered.ops, names)
        found = []
        for batch, state in self._feeds:
            executor.state = list(state)
            simulator = make(self._reader(executor.simulator(batch).evaluate))
            simulator.weights_of = weights_of
            for tensor, value in zip(lowered.inputs, [*batch, *state]):
                simulator.admit(tensor, value)
                visit(tensor, simulator.values[tensor.name])
            for op in lowered.ops:
                for tensor, value in zip(op.outputs, simulator.run(op)):
                    visit(tensor, value)
                for name in expiring.get(op, ()):
                    simulator.values.pop(name, None)
            found.append([np.asarray(simulator.values[name]) for name in names])
            vars(simulator).clear()  # A cycle would keep its constants for long.
        return list(map(list, zip(*found)))

    def _error(
        self,
        tensor: Tensor,
        origin: Op | None,
        wanted: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
    ) -> tuple[float, float, float]:
        if any(x.shape != y.shape or not x.size for x, y in zip(wanted, given)):
            return 0, 0, 0  # Its size depends on the data, so its values cannot be paired.
        is_column = wanted[0].ndim < 1 + (self._seen.executor.program.batch_size != 0)
        width = 1 if is_column or len({x.shape[-1] for x in wanted}) > 1 else wanted[0].shape[-1]
        exact, actual = (
            np.concatenate([x.reshape(-1, width) for x in parts], dtype=np.float64)
            for parts in (wanted, given)
        )
        kernel = origin.kernel if origin else ""
        if origin and kernel == "SOFTMAX":
            tensor = origin.tensors[0]
        if kernel == "LOG_SOFTMAX":
            exact = exact.clip(DEEPEST)  # Only a mask goes further, or the kernel would be gone.
        exact = exact.clip(*self._seen.extremes.get(tensor.name, (-np.inf, np.inf)))
        if kernel != "SOFTMAX":
            noise, overall = _shares(exact, actual, _LEAST_VARIANCE.get(kernel, 0))
            return noise, noise, overall
        distances = np.subtract(*(np.sqrt(tf.nn.softmax(x)) for x in (exact, actual))) ** 2
        exact, actual = (x - x.mean(1, keepdims=True) for x in (exact, actual))
        return SOFTMAX_WEIGHT * distances.sum(1).mean(), *_shares(exact, actual)


def _shares(exact: np.ndarray, actual: np.ndarray, least: float = 0) -> tuple[float, float]:
    """Returns the error of [rows, channels] as a share of their variance, and of their square."""
    errors, variances = np.mean((exact - actual) ** 2, 0), exact.var(0)
    if not (varies := variances > _NOTHING).any():
        return 0, 0
    variances = np.maximum(variances * len(exact) / (len(exact) - 1), least)
    share, overall = errors.mean() / variances.mean(), errors.mean() / np.mean(exact**2)
    if len(errors) <= FEW_COLUMNS:
        share = max(share, np.minimum(errors[varies] / variances[varies], 1).mean())
    else:  # Logits may move together by far more than they differ, which hides what matters.
        wanted, given = (x - x.mean(1, keepdims=True) for x in (exact, actual))
        share = max(
            share,
            np.mean((wanted - given) ** 2) / max(wanted.var(0, ddof=1).mean(), least, _NOTHING),
        )
    return share, overall
