"""Min-max ranges: each holds the extremes of its tensors, with headroom where bits are spare."""

from __future__ import annotations

import collections

import numpy as np

from quantize.analysis.masks import Extremes
from quantize.analysis.observation import bounds_of
from quantize.calibration import clipping
from quantize.ir.graph import closure
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.passes import scale_limits
from quantize.passes.compilation import Compilation

MAX_HEADROOM = 16  # Audio that is 4 times as loud has 16 times the power.
# The error that all headroom at 16 bits may add: 50 dB, under the weights' own.
_WIDE_BUDGET = 1e-5
# A score that had to be computed at 16 bits, such as an anomaly's, can pass its highest value on
# the samples by this much, if it keeps 30 dB.
_SCORE_HEADROOM, _SCORE_BUDGET = 3, 1e-3
_STATISTIC_HEADROOM = 1.25  # A clipped variance would spoil its whole row.


def min_max_ranges(c: Compilation) -> Plan:
    c.bounds = min_max_bounds(c, c.plan, c.statistics.extremes)
    return c.plan


def min_max_bounds(c: Compilation, plan: Plan, extremes: Extremes) -> np.ndarray:
    bounds = bounds_of(plan, extremes)
    factors = np.ones(len(bounds), np.float32)
    factors[_statistics(plan)] = _STATISTIC_HEADROOM
    for number, factor in _spare(c, plan, bounds).items():
        factors[number] = max(factor, factors[number])
    bounds *= factors[:, None]
    for name, ends in c.input_ranges.items():
        if plan.ranges[number := plan.range_numbers[name]].bits == 8:
            bounds[number] = ends
    return scale_limits.within_limits(plan, bounds, c.evaluate, scale_limits.MARGIN)


def _statistics(plan: Plan) -> list[int]:
    """Returns the ranges of each 8-bit root, of the sums before it and of the factors after it."""

    def beside(op: Op) -> list[Op]:
        others = (*plan.before(op), *plan.after(op))
        return [
            s for s in others if s.nodes == op.nodes and s.outputs[0].shape == op.outputs[0].shape
        ]

    roots = (op for op in plan.ops if op.kernel == "RSQRT" and op.bits == 8)
    ops = closure((op for op in roots if op.outputs[0].shape[-1:] == (1,)), beside)
    return [plan.range_numbers[op.outputs[0].name] for op in ops if op.outputs[0].is_real]


def _spare(c: Compilation, plan: Plan, bounds: np.ndarray) -> dict[int, float]:
    """Returns the headroom that the sensitivity allows each range."""
    places = {
        number: readers
        for number, readers in clipping.readings(plan).items()
        # A table spreads its entries over its input's range.
        if not any(op and KERNELS[op.kernel].interpolates for _, op in readers)
        and not clipping.ends_at_one(bounds[number])
    }
    # A table's pole is cut off at the end of its result's range.
    tables = (op for op in plan.ops if KERNELS[op.kernel].interpolates)
    poles = {plan.range_numbers.get(op.outputs[0].name) for op in tables}
    wide = [number for number in places if plan.ranges[number].bits == 16 and number not in poles]
    if not wide:
        return {}
    slopes: dict[int | None, float] = collections.defaultdict(float)
    for tensor, slope in c.sensitivity.total.items():
        owner = plan.range_numbers.get(tensor.name)
        slopes[owner] = max(slopes[owner], slope)
    factors = {}
    for number in (number for number in wide if number in slopes):
        error = slopes[number] * (np.abs(bounds[number]).max() / 2**15) ** 2 / 12
        factors[number] = min(np.sqrt(_WIDE_BUDGET / len(wide) / (error + 1e-30)), MAX_HEADROOM)
    for y in plan.outputs if plan.widened else ():
        op = plan.producers.get(y)
        if op and op.kernel == "QUANTIZE" and op.bits == 8 and y.shape[1:] in ((), (1,)):
            number, source = plan.range_numbers[y.name], plan.range_numbers[op.tensors[0].name]
            if source in factors and not bounds[number, 0]:
                error = slopes[source] * (bounds[number, 1] / 255) ** 2 / 12
                factors[number] = min(np.sqrt(_SCORE_BUDGET / (error + 1e-30)), _SCORE_HEADROOM)
    return factors
