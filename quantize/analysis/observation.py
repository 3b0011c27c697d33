"""Finds the extremes that each tensor reaches in float."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis.extreme_rows import ExtremeRows
from quantize.analysis.masks import Extremes, Masks
from quantize.analysis.saturation import Saturation
from quantize.analysis.summaries import Summaries, Summariser, Summary
from quantize.data import Samples
from quantize.errors import DataError, UnsupportedError
from quantize.ir.expressions import Evaluator, Expr
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.simulation.executor import Executor, batches


@dataclasses.dataclass(frozen=True)
class Observation:
    """What a float run showed of each real tensor, by name."""

    extremes: Extremes  # Less what a mask adds, and what every reader flattens.
    sizes: dict[str, float]  # Values for each sample.
    summaries: Summaries  # Of the tensors whose values alone decide their extremes.
    extreme_rows: Mapping[str, tuple[int, ...]]  # The samples that give those extremes.

    def copy(self) -> Observation:
        parts = dict(self.extremes), dict(self.sizes), dict(self.summaries)
        return Observation(*parts, self.extreme_rows)

    def span(self, tensor: Tensor) -> float:
        low, high = self.extremes.get(tensor.name, (0.0, 0.0))
        return high - low

    def describe(self, tensor: Tensor, values: Summary | tuple[float, float], size: float) -> None:
        """Lets a pass that knows a tensor's new values spare the samples another run."""
        if isinstance(values, Summary):
            self.summaries[tensor.name], values = values, values.ends
        self.extremes[tensor.name], self.sizes[tensor.name] = values, size

    def describe_gate(self, form: Sequence[Op], opening: tuple[float, float]) -> None:
        """`form` ends in a gate, which opens over some inputs, and its product with a value."""
        *inner, gate, product = form
        size, is_read = self.sizes[product.outputs[0].name], False
        for op in inner:
            is_read |= op.is_exact
            self.describe(op.outputs[0], opening if is_read else (0.0, 0.0), size)
        self.describe(gate.outputs[0], (0.0, 1.0), size)


def observe(executor: Executor, samples: Samples) -> Observation:
    ops = executor.lowered.ops
    total = sum(1 for _ in batches(executor.program, samples))
    summariser = Summariser(len(samples), total, len(ops) + 1)
    sizes: dict[str, float] = collections.defaultdict(float)
    extremes: Extremes = {}
    masks, rows = Masks(executor.lowered), ExtremeRows()

    def record(tensor: Tensor, value: tf.Tensor, into: Summariser | None = summariser) -> None:
        if not tensor.is_real or not (array := np.asarray(memoryview(value))).size:
            return
        low, high = (
            into.add(tensor, array, count) if into else (float(array.min()), float(array.max()))
        )
        sizes[tensor.name] += array.size / len(samples)
        masks.record(tensor, array, low, high)
        rows.record(tensor.name, array, low, high)
        if not math.isfinite(high - low):
            if math.isnan(low):
                raise DataError(
                    f"The float model gives NaN at {tensor.name!r} on the samples. Check that "
                    "they are scaled as in training, and that training did not diverge."
                )
            finite = array[np.isfinite(array)]
            low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        least, most = extremes.get(tensor.name, (0.0, 0.0))
        extremes[tensor.name] = min(low, least), max(high, most)

    with progress.bar("Calibrating", len(samples)) as advance:
        for batch in batches(executor.program, samples):
            rows.begin_batch(count := len(batch[0]) if executor.program.batch_size != 0 else 1)
            executor.run(batch, record)
            advance(count)
    extreme_rows = rows.result(len(samples))
    extremes.update(masks.extremes())

    evaluate = evaluator(executor, samples)
    for op in ops:
        (y, *_), table = op.outputs, op.inputs[0]
        if KERNELS[op.kernel].gathers and isinstance(table, Expr):
            size = sizes.get(y.name, 0.0)
            # The samples need not use every row.
            rows_fit = evaluate(table).shape[-1:] == y.shape[-1:]
            record(y, evaluate(table), summariser if rows_fit else None)
            sizes[y.name] = size
        if op.kernel == "FROM_INTEGER" and max(map(abs, extremes[y.name])) >= 32767:
            raise UnsupportedError(
                f"The integers that {op.layer!r} casts to float reach 32,767, the most that 16 "
                "bits hold. Scale them outside the model, and cut it there with `inputs`."
            )
    # The others hold a mask.
    summaries = {
        n: s
        for n, s in summariser.result().items()
        if extremes[n][0] == s.lows.min() and extremes[n][1] >= s.highs.max()
    }
    for tensor, (low, high) in Saturation(executor.lowered, evaluate, extremes).limits.items():
        if (name := tensor.name) in summaries:
            summaries[name] = summaries[name].clipped(low, high)
            extremes[name] = summaries[name].ends
        elif name in extremes:
            extremes[name] = max(extremes[name][0], low.min()), min(extremes[name][1], high.max())
    executor.forget_weights()
    return Observation(extremes, sizes, summaries, extreme_rows)


def evaluator(executor: Executor, samples: Samples) -> Evaluator:
    """Returns what computes the weights and other constants of the executor's ops."""
    return executor.simulator(next(batches(executor.program, samples))).evaluate


def spans(extremes: Extremes) -> dict[str, float]:
    return {name: high - low for name, (low, high) in extremes.items()}


def bounds_of(plan: Plan, extremes: Extremes) -> np.ndarray:
    """Returns the [ranges, 2] bounds that hold each range's tensors."""
    extremes = dict(extremes)
    for op in plan.ops:
        # A pass may leave its reshape undescribed, though a conversion of it needs a range.
        is_new_reshape = op.kernel == "RESHAPE" and not any(extremes.get(op.outputs[0].name, ()))
        if op.kernel == "QUANTIZE" or (is_new_reshape and op.tensors):
            extremes[op.outputs[0].name] = extremes.get(op.tensors[0].name, (0.0, 0.0))
    bounds = np.zeros((len(plan.ranges), 2), np.float32)
    for name, number in plan.range_numbers.items():
        low, high = extremes.get(name, (0.0, 0.0))
        bounds[number] = min(bounds[number, 0], low), max(bounds[number, 1], high)
    return bounds
