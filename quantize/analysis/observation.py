"""Finds the extremes that each tensor reaches in float."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis.extreme_rows import ExtremeRows
from quantize.analysis.masks import Extremes, Masks
from quantize.analysis.summaries import Summaries, Summariser
from quantize.calibration.clipping import with_exponents_cut, with_headroom
from quantize.data import Samples
from quantize.errors import DataError, UnsupportedError
from quantize.ir.expressions import Evaluator, Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.kernels import KERNELS
from quantize.passes.precision import norms
from quantize.simulation.executor import Executor, batches

# A sample this many times larger than nine tenths of the others would cost them 3 bits.
OUTLIER = 8


@dataclasses.dataclass(frozen=True)
class Observation:
    """What a float run showed of each real tensor, by name."""

    executor: Executor
    lowered: LoweredGraph  # With the same ops as the executor's.
    values: Mapping[str, Any]  # The variables, and what the graph derives from them.
    extremes: Extremes
    sizes: Mapping[str, float]  # Values for each sample.
    summaries: Summaries  # If asked for, of the tensors whose values alone decide their extremes.
    extreme_rows: Mapping[str, tuple[int, ...]]  # The samples that give those extremes.


def without_outliers(samples: Samples) -> Samples:
    """Drops the few samples that are far larger than the rest, and would set every range."""
    keep = np.ones(len(samples), bool)
    for x in samples.inputs:
        if x.dtype.kind == "f" and x.size:
            rows = x.reshape(len(x), -1)
            peaks = np.maximum(rows.max(1), -rows.min(1))
            usual = np.quantile(peaks, 0.9, method="lower")
            is_outlier = peaks > OUTLIER * usual
            # Silence with rare events is a distribution of its own, not a fault in the data.
            if usual > 0 and is_outlier.sum() <= max(1, len(x) // 50):
                keep &= ~is_outlier
    if keep.all() or len(samples) < 4:
        return samples
    labels = (
        None if samples.labels is None else tf.nest.map_structure(lambda y: y[keep], samples.labels)
    )
    return Samples(tuple(x[keep] for x in samples.inputs), labels)


def observe(
    program: Program,
    lowered: LoweredGraph,
    values: Mapping[str, Any],
    samples: Samples,
    summarise: bool = False,
) -> Observation:
    executor = Executor(program, lowered, values)
    ops = executor.lowered.ops
    summariser = None
    if summarise:
        count = sum(1 for _ in batches(executor.program, samples))
        summariser = Summariser(len(samples), count, len(ops) + 1)
    sizes: dict[str, float] = collections.defaultdict(float)
    extremes: Extremes = {}
    masks, rows = Masks(executor.lowered), ExtremeRows()

    def record(tensor: Tensor, value: tf.Tensor, into: Summariser | None = summariser) -> None:
        if not tensor.is_real or not (array := np.asarray(memoryview(value))).size:
            return
        low, high = into.add(tensor, array) if into else (float(array.min()), float(array.max()))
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
            record(y, evaluate(table), None)  # The samples need not use every row.
            sizes[y.name] = size
        if op.kernel == "FROM_INTEGER" and max(map(abs, extremes[y.name])) >= 32767:
            raise UnsupportedError(
                f"The integers that {op.layer!r} casts to float reach 32,767, the most that 16 "
                "bits hold. Scale them outside the model, and cut it there with `inputs`."
            )
    # The others hold a mask.
    summaries = {
        n: s
        for n, s in (summariser.result() if summariser else {}).items()
        if extremes[n][0] == s.lows.min() and extremes[n][1] >= s.highs.max()
    }
    values = {**executor.derived_weights, **values}
    return Observation(executor, lowered, values, extremes, sizes, summaries, extreme_rows)


def observe_again(
    seen: Observation, lowered: LoweredGraph, samples: Samples, summarise: bool = False
) -> Observation:
    """Observes other ops for the same program."""
    return observe(seen.executor.program, lowered, seen.values, samples, summarise)


def evaluator(executor: Executor, samples: Samples) -> Evaluator:
    """Returns what computes the weights and other constants of the executor's ops."""
    return executor.simulator(next(batches(executor.program, samples))).evaluate


def spans(extremes: Extremes) -> dict[str, float]:
    return {name: high - low for name, (low, high) in extremes.items()}


def bounds_of(plan: Plan, extremes: Extremes) -> np.ndarray:
    """Returns the [ranges, 2] bounds that hold each range's tensors."""
    extremes = dict(extremes)
    for op in plan.ops:
        if op.kernel == "QUANTIZE":
            extremes[op.outputs[0].name] = extremes.get(op.tensors[0].name, (0.0, 0.0))
    bounds = np.zeros((len(plan.ranges), 2), np.float32)
    for name, number in plan.range_numbers.items():
        low, high = extremes.get(name, (0.0, 0.0))
        bounds[number] = min(bounds[number, 0], low), max(bounds[number, 1], high)
    bounds = with_exponents_cut(plan, bounds)
    if plan.widened:
        return with_headroom(plan, bounds)
    bounds[[plan.range_numbers[x.name] for x in norms.statistics(plan)]] *= norms.HEADROOM
    return bounds
