"""Runs plans on a few samples, and weighs each result's error against how much it varies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from quantize.calibration.judging import Judge, Results, is_softmax
from quantize.calibration.lockstep import last_readers, split_feeds
from quantize.calibration.observation import Observation, evaluator
from quantize.data import Samples
from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator, named
from quantize.kernels.steps import Step, Tensor
from quantize.planning.cover import Cover
from quantize.planning.plan import Plan
from quantize.planning.wide_forms import DEEPEST
from quantize.simulation import quantizers
from quantize.simulation.quantizers import Grids
from quantize.simulation.simulator import FloatSimulator, Simulator

FEW_COLUMNS = 16  # So few are quantities of their own, each judged by its own variation.
# A kernel's fixed grid is what users expect of its results, so those count as varying this much.
_LEAST_VARIANCE = {"LOGISTIC": 2.0**-8, "TANH": 2.0**-6, "LOG_SOFTMAX": 1.0}
# A mask that is given as ones and zeros may have a few in a hundred wrong, as decisions may.
_LEAST_VARIANCE["SELECT_V2"] = 5.0
SOFTMAX_WEIGHT = 1 / 6  # With this, an error of 0.01 changes about one prediction in seven.
_NOTHING = (100 * quantizers.MIN_SPAN) ** 2

Rounder = Callable[[Step], tf.Tensor]
Visitor = Callable[[Tensor, tf.Tensor], None]


def _ignore(tensor: Tensor, value: tf.Tensor) -> None:
    pass


class _WeightsOnly(FloatSimulator):
    """Takes weights that were rounded once for all trials, and leaves the rest in float."""

    weights_of: Rounder

    def operands(self, step: Step) -> list[tf.Tensor]:
        if not KERNELS[step.kernel].weights:
            return super().operands(step)
        # A bias has 32 bits or more, so its rounding is not worth the time.
        rest = map(self.evaluate, step.expressions[1 : len(step.inputs) - 1])
        return [self.values[step.tensors[0].name], self.weights_of(step), *rest]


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
        cover = seen.cover
        self._feeds, _ = split_feeds(seen.runner, samples, count, 0)
        judge = Judge(cover)
        self._origins = [judge.origin(tensor) for tensor in judge.tensors]
        self.tensors = judge.tensors
        self._values: Mapping[str, Any] = {}
        self._rounded: dict[Any, tf.Tensor] = {}
        self._wanted = self.run_in_float()

    def with_count(self, count: int) -> Probe:
        other = Probe(self._seen, self._samples, count)
        other._rounded = self._rounded
        return other

    def run_in_float(self, visit: Visitor = _ignore, cover: Cover | None = None) -> Results:
        return self._run(cover or self._seen.cover, _WeightsOnly, self._exact_weights, visit)

    def errors(self, plan: Plan, bounds: np.ndarray, visit: Visitor = _ignore) -> Errors:
        make = functools.partial(_Trial, plan, Grids(plan.ranges, tf.constant(bounds)))
        return self._errors(self._run(plan, make, self._rounded_weights, visit))

    def weight_errors(self, exact: Collection[Step]) -> Errors:
        """Returns the errors with nothing rounded but weights, and those of `exact` not even."""

        def weights_of(step: Step) -> tf.Tensor:
            return self._exact_weights(step) if step in exact else self._rounded_weights(step)

        return self._errors(self._run(self._seen.cover, _WeightsOnly, weights_of))

    def _errors(self, given: Results) -> Errors:
        results = zip(self.tensors, self._origins, self._wanted, given)
        table = np.reshape([self._error(*result) for result in results], (-1, 3))
        return Errors(*np.nan_to_num(table, nan=1.0, posinf=1.0).T)

    def use_tuning(self, values: Mapping[str, Any]) -> None:
        """Takes the variables of the plans to come. Without any, weights get 8 bits, so that how
        narrow they are has no bearing on the activations' widths."""
        self._values = values
        self._rounded.clear()

    def _exact_weights(self, step: Step) -> tf.Tensor:
        return self._first_evaluator(step.expressions[0])

    def _rounded_weights(self, step: Step) -> tf.Tensor:
        if (weights := step.expressions[0]) not in self._rounded:
            evaluate, bits, per_channel, reach = self._first_evaluator, 8, True, None
            if self._values:
                evaluate = Evaluator(self._reader(evaluate))
                bits, per_channel = step.weight_bits, step.per_channel
                reach = evaluate(step.weight_reach) if step.weight_reach else None
            self._rounded[weights] = quantizers.quantize_weights(
                evaluate(weights), bits, per_channel, reach, tf.constant(1e-30)
            ).values
        return self._rounded[weights]

    def _reader(self, evaluate: Evaluator) -> Callable[[str], Any]:
        return lambda name: self._values[name] if name in self._values else evaluate(named(name))

    def _run(
        self,
        cover: Cover,
        make: Callable[..., _WeightsOnly],
        weights_of: Rounder,
        visit: Visitor = _ignore,
    ) -> Results:
        runner = self._seen.runner
        self._first_evaluator = evaluator(runner, self._samples)
        outputs = dict(zip(self._seen.cover.outputs, cover.outputs))
        names = [
            (
                origin.tensors[0] if origin and is_softmax(origin) else outputs.get(tensor, tensor)
            ).name
            for tensor, origin in zip(self.tensors, self._origins)
        ]
        expiring = last_readers(cover.steps, names)
        found = []
        for batch, state in self._feeds:
            runner.state = list(state)
            simulator = make(self._reader(runner.simulator(batch).evaluate))
            simulator.weights_of = weights_of
            for tensor, value in zip(cover.inputs, [*batch, *state]):
                simulator.admit(tensor, value)
                visit(tensor, simulator.values[tensor.name])
            for step in cover.steps:
                for tensor, value in zip(step.outputs, simulator.run(step)):
                    visit(tensor, value)
                for name in expiring.get(step, ()):
                    simulator.values.pop(name, None)
            found.append([np.asarray(simulator.values[name]) for name in names])
            vars(simulator).clear()  # A cycle would keep its constants for long.
        return list(map(list, zip(*found)))

    def _error(
        self,
        tensor: Tensor,
        origin: Step | None,
        wanted: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
    ) -> tuple[float, float, float]:
        if any(x.shape != y.shape or not x.size for x, y in zip(wanted, given)):
            return 0, 0, 0  # Its size depends on the data, so its values cannot be paired.
        is_column = wanted[0].ndim < 1 + (self._seen.runner.program.batch_size != 0)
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
