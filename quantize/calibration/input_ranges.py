"""Narrows the inputs' ranges by their effect on the model's results.

Squared error misjudges an input whose features differ in size or weight: the largest values of a
spectrogram are its silences, and they matter least.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis.observation import bounds_of, spans
from quantize.analysis.results import Results
from quantize.calibration import clipping
from quantize.ir.graph import LoweredGraph
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.passes.compilation import Compilation
from quantize.passes.planning import make_plan
from quantize.passes.precision import priors
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import Lockstep, split_feeds

SEARCH_SECONDS = 4.0  # As estimated, which sets how many samples the search uses.
MIN_SEARCH_SAMPLES = 64
RUNS = 14  # About how many runs of the model one range takes.
STRIDE = 0.7
MAX_STRIDES = 12
CONFIDENCE = 1.5  # Standard errors by which a narrower range must win.


def choose_input_ranges(c: Compilation) -> LoweredGraph:
    """Finds the inputs that have a better range than squared error would give."""
    extremes = c.statistics.extremes
    plan = make_plan(c.graph, c.settings, priors.recurrent(c.graph), spans(extremes))
    bounds, readings = bounds_of(plan, extremes), clipping.readings(plan)
    searched = {}
    for tensor, x in zip(plan.inputs, c.samples.inputs):
        number = plan.range_numbers.get(tensor.name, -1)
        if number not in readings or plan.ranges[number].bits != 8 or not x.size:
            continue
        if x.min() < bounds[number, 0] or x.max() > bounds[number, 1]:
            continue  # Its readers flatten what lies beyond, as they do a mask.
        lattice = clipping.lattice_bounds(x)
        if lattice and lattice[0] <= bounds[number, 0] and bounds[number, 1] <= lattice[1] * 1.0001:
            c.input_ranges[tensor.name] = lattice
        elif clipping.tolerates_clipping(readings[number]) and np.ptp(bounds[number]) > 1e-6:
            searched[number] = tensor.name
    affordable = SEARCH_SECONDS / RUNS / max(len(searched), 1) / (c.seconds_per_sample + 1e-9)
    count = int(min(len(c.samples), affordable))
    if searched and count >= MIN_SEARCH_SAMPLES and c.samples.rare is None:
        executor = c.executor(plan)
        judge = Results(executor, split_feeds(executor, c.samples, count, 0)[0], extremes)
        with progress.bar("Choosing input ranges", len(searched)) as advance:
            for number, name in searched.items() if judge.tensors else ():
                found = _search(executor, plan, judge, number, bounds[number])
                if (found != bounds[number]).any():
                    c.input_ranges[name] = float(found[0]), float(found[1])
                advance(1)
    if c.is_clipped:
        c.invalidate(("statistics",))
    return c.graph


def _search(
    executor: Executor, plan: Plan, judge: Results, number: int, start: np.ndarray
) -> np.ndarray:
    """Returns the best bounds for one 8-bit range, with all else in float."""

    def losses_of(bounds: np.ndarray) -> np.ndarray:
        lockstep = Lockstep(executor, judge.feeds, judge.tensors)
        for op in [None, *plan.ops]:
            if op:
                lockstep.run(op)
            for tensor in op.outputs if op else plan.inputs:
                if plan.range_numbers.get(tensor.name) == number:
                    is_new = op is None or not KERNELS[op.kernel].keeps_range
                    lockstep.change(tensor, _rounder(float(bounds[0]), float(bounds[1]), is_new))
        # The root, since one sample that is far off changes only one prediction.
        return np.sqrt(judge.losses([lockstep[tensor] for tensor in judge.tensors]))

    best, first = start, losses_of(start)
    least = first
    for end in np.argsort(-np.abs(start)):
        origin, misses = best, 0
        for count in range(1, MAX_STRIDES):
            if misses == 2 or abs(origin[end]) * STRIDE**count < np.ptp(best) / 32:
                break
            trial = _moved(origin, end, STRIDE**count)
            losses = losses_of(trial)
            misses = 0 if losses.mean() < least.mean() else misses + 1 + (best is origin)
            best, least = (best, least) if misses else (trial, losses)
        for factor in (STRIDE**-0.5, STRIDE**0.5)[best is origin :] if best[end] else ():
            losses = losses_of(trial := _moved(best, end, factor))
            if losses.mean() < least.mean():
                best, least = trial, losses
                break
    gains = first - least
    return best if gains.mean() > CONFIDENCE * gains.std() / np.sqrt(len(gains)) else start


def _moved(bounds: np.ndarray, end: int, factor: float) -> np.ndarray:
    return bounds * np.where(np.arange(2) == end, factor, 1)


def _rounder(low: float, high: float, is_new: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """Adds the same noise for each candidate in place of rounding, so that luck picks no winner."""
    if not is_new:
        return lambda x: tf.clip_by_value(x, low, high)
    random, step = np.random.default_rng(0), np.float32((high - low) / 255)

    def disturb(x: tf.Tensor) -> tf.Tensor:
        noisy = x + (random.random(tuple(x.shape), np.float32) - 0.5) * step
        return tf.clip_by_value(tf.where(tf.abs(x) < step / 2, 0.0, noisy), low, high)

    return disturb
