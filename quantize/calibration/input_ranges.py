"""Narrows the inputs' ranges by their effect on the model's results.

Squared error misjudges an input whose features differ in size or weight: the largest values of a
spectrogram are its silences, and they matter least.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from quantize.analysis.metrics import Judge, Results
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import Feed, Lockstep

RUNS = 14  # About how many runs of the model one range takes.
STRIDE = 0.7
MAX_STRIDES = 12
CONFIDENCE = 1.5  # Standard errors by which a narrower range must win.


def search_range(
    executor: Executor, plan: Plan, feeds: Sequence[Feed], number: int, start: np.ndarray
) -> np.ndarray:
    """Returns the best bounds for one 8-bit range, with all else in float."""
    judge = Judge(plan)

    def results(bounds: np.ndarray | None) -> Results:
        lockstep = Lockstep(executor, feeds, judge.tensors)
        for op in [None, *plan.ops]:
            if op:
                lockstep.run(op)
            for tensor in op.outputs if op else plan.inputs:
                if bounds is not None and plan.range_numbers.get(tensor.name) == number:
                    is_new = op is None or not KERNELS[op.kernel].keeps_range
                    lockstep.change(tensor, _rounder(float(bounds[0]), float(bounds[1]), is_new))
        return judge.results(lockstep)

    exact = results(None)
    best, first = start, judge.losses(exact, results(start))
    least = first
    for end in np.argsort(-np.abs(start)):
        origin, misses = best, 0
        for count in range(1, MAX_STRIDES):
            if misses == 2 or abs(origin[end]) * STRIDE**count < np.ptp(best) / 32:
                break
            trial = _moved(origin, end, STRIDE**count)
            losses = judge.losses(exact, results(trial))
            misses = 0 if losses.mean() < least.mean() else misses + 1 + (best is origin)
            best, least = (best, least) if misses else (trial, losses)
        for factor in (STRIDE**-0.5, STRIDE**0.5)[best is origin :] if best[end] else ():
            losses = judge.losses(exact, results(trial := _moved(best, end, factor)))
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
