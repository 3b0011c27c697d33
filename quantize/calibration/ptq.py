"""`effort="best"`: every way of lowering the error that needs no labels and no training."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantize import progress
from quantize.analysis import observation
from quantize.analysis.channels import read_in_training
from quantize.analysis.metrics import Judge, Results
from quantize.analysis.observation import Observation
from quantize.analysis.summaries import Summaries
from quantize.calibration import clipping, input_ranges
from quantize.calibration.reconstruction import Refitter, unsigned_variables
from quantize.data import Samples
from quantize.ir.graph import LoweredGraph
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.ir.tuning import Calibration, Tuning
from quantize.passes import scale_limits
from quantize.passes.compilation import Compilation
from quantize.passes.equalization import equalize
from quantize.passes.logit_centring import centre_logits
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import Feed, Lockstep, effort_per_sample, split_feeds

# Estimated seconds of float passes that each stage may take, which sets how many samples it uses.
SEARCH_SECONDS = 4.0
FIT_SECONDS = 0.4
NARROW_FIT_SECONDS = 2.0  # With weights of under 8 bits there is more to gain.
MIN_SEARCH_SAMPLES = 64
MIN_FIT_SAMPLES = 10
HELD_VALUES = 2**26  # Of one tensor, over all the samples that are fitted.
HELD_OUT = 0.2


def keep_extremes(c: Compilation) -> LoweredGraph:
    c.summarises = False
    return c.graph


def min_max_ranges(c: Compilation) -> Plan:
    """Takes each range from the extremes of its tensors."""
    bounds = observation.bounds_of(c.plan, c.statistics.extremes)
    c.bounds = scale_limits.within_limits(c.plan, bounds, c.evaluate, scale_limits.MARGIN)
    return c.plan


def tune(c: Compilation) -> Plan:
    seen = dataclasses.replace(c.statistics, values=c.tuning.values)
    result = _improve(seen, Calibration(c.plan, c.bounds, c.tuning), c.samples)
    c.bounds, c.tuning = result.bounds, result.tuning
    return result.plan


def _improve(seen: Observation, start: Calibration, samples: Samples) -> Calibration:
    """Returns a better calibration than `start`, whose ranges are the extremes, or else `start`."""
    source, summaries = seen.executor, dict(seen.summaries)
    tuning = Tuning(seen.values)
    program, plan, bounds = source.program, start.plan, start.bounds
    evaluate = observation.evaluator(source, samples)
    seconds = effort_per_sample(program, plan, seen.sizes, evaluate)

    settled = _input_bounds(Executor(program, plan, tuning.values), plan, bounds, samples, seconds)
    if (clipped := _clipped(plan, samples, settled)) is not None:
        seen = observation.observe(program, plan, tuning.values, clipped, summarise=True)
        seen.executor.forget_weights()
        bounds, summaries = observation.bounds_of(plan, seen.extremes), seen.summaries
    for op in plan.ops:
        if op.kernel == "QUANTIZE" and op.tensors[0].name in summaries:
            summaries[op.outputs[0].name] = summaries[op.tensors[0].name]
    dropped, pinned = read_in_training(program, plan)
    plan = equalize(plan, summaries, evaluate, pinned, tuning)
    source.forget_weights()
    evaluate = observation.evaluator(Executor(program, plan, tuning.values), samples)
    plan = centre_logits(plan, summaries, evaluate, dropped | pinned, tuning)
    bounds = clipping.choose_bounds(plan, summaries, bounds, may_clip=samples.rare is None)
    for number, ends in settled.items():
        bounds[number] = ends
    count = _fit_count(plan, summaries, seconds, len(samples))
    return _fit_layers(program, start, Calibration(plan, bounds, tuning), samples, count)


def _fit_layers(
    program: Program, start: Calibration, ranged: Calibration, samples: Samples, count: int
) -> Calibration:
    """Fits `ranged` on `count` samples. Returns `start` if that proves clearly better."""
    plan, tuning, judge = ranged.plan, ranged.tuning, Judge(ranged.plan)
    exact = Executor(program, plan, tuning.values)
    fitted, held = split_feeds(exact, samples, count, HELD_OUT)
    teacher = Lockstep(exact, fitted + held, judge.tensors)
    bounds = scale_limits.within_limits(
        plan, ranged.bounds, teacher.simulator.evaluate, scale_limits.MARGIN
    )
    if not held:
        return Calibration(plan, bounds, tuning)
    simulated = Executor(program, plan, tuning.values, bounds)
    student = Lockstep(simulated, fitted + held, judge.tensors)
    plan = Refitter(plan, teacher, student, len(fitted), unsigned_variables(program)).run(tuning)
    wanted, given = ([x[len(fitted) :] for x in judge.results(s)] for s in (teacher, student))
    exact.forget_weights()
    simulated.forget_weights()
    if judge.tensors:
        plain = _results(Executor(program, start.plan, tuning.values, start.bounds), held, judge)
        # Plain ranges fit the held-out samples snugly, which flatters them, most where few are.
        allowance = 2 + 128 / len(samples)
        if judge.losses(wanted, given).mean() > allowance * judge.losses(wanted, plain).mean():
            return start
    return Calibration(plan, bounds, tuning)


def _input_bounds(
    executor: Executor, plan: Plan, bounds: np.ndarray, samples: Samples, seconds: float
) -> dict[int, Any]:
    """Returns the ranges of those inputs that have a better one than squared error would give."""
    settled: dict[int, Any] = {}
    open_numbers = []
    readings = clipping.readings(plan)
    for tensor, x in zip(plan.inputs, samples.inputs):
        number = plan.range_numbers.get(tensor.name, -1)
        if number not in readings or plan.ranges[number].bits != 8 or not x.size:
            continue
        lattice = clipping.lattice_bounds(x)
        if lattice and lattice[0] <= bounds[number, 0] and bounds[number, 1] <= lattice[1] * 1.0001:
            settled[number] = lattice
        elif clipping.tolerates_clipping(readings[number]) and np.ptp(bounds[number]) > 1e-6:
            open_numbers.append(number)
    open_numbers = list(dict.fromkeys(open_numbers))
    runs = input_ranges.RUNS * max(len(open_numbers), 1)
    count = min(len(samples), int(SEARCH_SECONDS / runs / seconds))
    if (
        open_numbers
        and samples.rare is None
        and count >= MIN_SEARCH_SAMPLES
        and Judge(plan).tensors
    ):
        feeds, _ = split_feeds(executor, samples, count, 0)
        with progress.bar("Choosing input ranges", len(open_numbers)) as advance:
            for number in open_numbers:
                found = input_ranges.search_range(executor, plan, feeds, number, bounds[number])
                if (found != bounds[number]).any():
                    settled[number] = found
                advance(1)
    return settled


def _clipped(plan: Plan, samples: Samples, ranges: Mapping[int, Any]) -> Samples | None:
    """Returns the samples as the model will see them, if the ranges cut off much."""
    inputs = list(samples.inputs)
    for i, (tensor, x) in enumerate(zip(plan.inputs, inputs)):
        ends = ranges.get(plan.range_numbers.get(tensor.name, -1))
        if ends is not None and np.ptp(ends) < 0.7 * np.ptp(x):
            inputs[i] = x.clip(*ends).astype(x.dtype)
    is_same = all(x is y for x, y in zip(inputs, samples.inputs))
    return None if is_same else dataclasses.replace(samples, inputs=tuple(inputs))


def _fit_count(plan: Plan, summaries: Summaries, seconds: float, available: int) -> int:
    is_narrow = any(op.weights.bits < 8 for op in plan.ops)
    by_time = max((NARROW_FIT_SECONDS if is_narrow else FIT_SECONDS) / seconds, MIN_FIT_SAMPLES)
    largest = max((summary.values_per_sample for summary in summaries.values()), default=1)
    return int(min(available, by_time, HELD_VALUES / largest))


def _results(executor: Executor, feeds: list[Feed], judge: Judge) -> Results:
    lockstep = Lockstep(executor, feeds, judge.tensors)
    for op in executor.lowered.ops:
        lockstep.run(op)
    executor.forget_weights()
    return judge.results(lockstep)
