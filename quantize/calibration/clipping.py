"""Chooses each range for the least squared error on samples like those seen, but not the same."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from quantize.analysis.summaries import Summaries, Summary
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS, Clipping, kernels_where
from quantize.kernels.table import compute
from quantize.passes.logit_centring import logit_bounds

_SATURATING = kernels_where(lambda kernel: kernel.clipping is Clipping.FREE_WHERE_FLAT)
_RANKING = kernels_where(lambda kernel: kernel.clipping is Clipping.MAKES_TIES)
SHARES = np.geomspace(1 / 16, 1, 65)
HEADROOMS = np.geomspace(1, 2, 17)[1:]
TAIL = 8  # The number of largest values from which the next one is foreseen.
# Clipping falls on a few samples, and changes fewer predictions than its square suggests.
CLIPPING_WEIGHT = 0.6
# How far a new record goes, in mean excesses, and how often: a little short of an exponential tail.
RECORDS = ((0.2, 0.5), (0.85, 0.35), (2.1, 0.15))
# A surprise in a feature map clips many places alike. 8 gave EfficientNet-B0 1 dB over 1.
_SURPRISE_WEIGHT = 8
BINS = 512

Reading = tuple[Tensor, Op | None]  # None stands for the user, who reads an output.


def readings(plan: Plan) -> dict[int, list[Reading]]:
    """Returns, for each range that is not fixed, the places where values leave it."""
    found = collections.defaultdict(list)
    for op in plan.ops:
        passes_on = KERNELS[op.kernel].keeps_range and all(y.is_real for y in op.outputs)
        for x in op.tensors:
            if x.is_real and not passes_on:
                found[plan.range_numbers[x.name]].append((x, op))
    for y in plan.outputs:
        if y.is_real:
            found[plan.range_numbers[y.name]].append((y, None))  # type: ignore[arg-type]
    # The samples need not use every row of a table, nor the largest integers.
    for op in plan.ops:
        if (KERNELS[op.kernel].gathers or op.kernel == "FROM_INTEGER") and op.outputs[0].is_real:
            found.pop(plan.range_numbers[op.outputs[0].name], None)
    return {n: list(places) for n, places in found.items() if not plan.ranges[n].fixed}


def tolerates_clipping(places: Sequence[Reading]) -> bool:
    return all(s and KERNELS[s.kernel].tolerates_clipping for _, s in places)


def choose_bounds(
    plan: Plan,
    summaries: Summaries,
    extremes: np.ndarray,
    settled: Collection[int],
    may_clip: bool,
    tails: Mapping[int, float],
) -> np.ndarray:
    """Returns new bounds for the 8-bit ranges, but for the `settled` and those without summaries.

    `tails` says how many times more an error costs in each range's largest values.
    """
    bounds = extremes.copy()
    ranked = {plan.range_numbers.get(s.tensors[0].name) for s in plan.ops if s.kernel in _RANKING}
    routed = {plan.range_numbers.get(s.tensors[0].name) for s in plan.ops if s.kernel == "TOPK_V2"}
    for number, places in readings(plan).items():
        is_open = plan.ranges[number].bits == 8 and number not in settled
        if not is_open or not all(x.name in summaries for x, _ in places):
            continue
        seen = [summaries[x.name] for x in dict.fromkeys(x for x, _ in places)]
        if ends_at_one(extremes[number]) and all(np.isin(s.rows, (-1, 0, 1)).all() for s in seen):
            continue
        ops = [op for _, op in places]
        is_smooth = tolerates_clipping([(x, op) for x, op in places if op])
        if all(op and op.kernel == "SOFTMAX" for op in ops):
            # A router's executor-up counts, however small its probability.
            is_routed = any(s and plan.range_numbers[s.outputs[0].name] in routed for s in ops)
            if not is_routed and all(summary.rows.shape[1] > 1 for summary in seen):
                lows, highs = zip(*map(logit_bounds, seen))
                bounds[number] = min(lows), max(highs)
        elif is_smooth:
            only = ops[0] if len(ops) == 1 else None
            effect = _effect(only) if only and only.kernel in _SATURATING else lambda x: x
            is_free = all(op and not _is_ranked(op, plan, ranked) for op in ops)
            bounds[number] = _least_error(seen, effect, may_clip and is_free, tails.get(number, 1))
    return bounds


def ends_at_one(ends: np.ndarray) -> bool:
    """A mask's one must be a level: `1 - mask` is multiplied by 1e9, and any error with it."""
    return np.abs(ends).max() == 1


def _is_ranked(op: Op, plan: Plan, ranked: set[int | None]) -> bool:
    """Says whether an op gives scores of which the highest are picked, as in a heat map."""
    return op.kernel == "LOGISTIC" and plan.range_numbers[op.outputs[0].name] in ranked


def _effect(op: Op) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: compute(op, [tf.constant(x, tf.float32)])[0].numpy()


def _least_error(
    seen: Sequence[Summary], effect: Callable[[np.ndarray], np.ndarray], may_clip: bool, tail: float
) -> tuple[float, float]:
    """`effect` maps values to what their reader makes of them."""
    count = sum(s.total_rows * len(s.lows) for s in seen)
    shares = np.concatenate([SHARES if may_clip else [1.0], HEADROOMS])
    sides = [_clipping_errors(seen, sign, shares, effect) for sign in (-1, 1)]
    (lows, low_errors), (highs, high_errors) = sides
    probe = np.concatenate([s.rows[:: len(s.rows) // 64 + 1].ravel() for s in seen])
    nudge = (highs[-1] - lows[-1]) / 512 + 1e-30
    slopes = (effect(probe + nudge) - effect(probe)) / np.float64(nudge)
    # Zero is a level, so zeros are not rounded.
    rounded = count * max(np.mean(slopes**2 * (probe != 0)), 1e-3)
    rounding = rounded * ((highs - lows[:, None]) / 255) ** 2 / 12
    errors = CLIPPING_WEIGHT * max(tail, 1) * (low_errors[:, None] + high_errors) + rounding
    i, j = np.unravel_index(np.argmin(errors), errors.shape)
    return lows[i], highs[j]


def _clipping_errors(
    seen: Sequence[Summary],
    sign: int,
    shares: np.ndarray,
    effect: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns candidates for one end of a range, and the squared error of clipping at each."""
    peaks = [s.highs if sign > 0 else -s.lows for s in seen]
    extreme = float(max(map(np.max, peaks)))
    if extreme <= 1e-20:
        return np.zeros(1), np.zeros(1)
    counts = np.zeros(2 * BINS + 1)
    for summary, channel_peaks in zip(seen, peaks):
        values = sign * summary.rows
        kept = len(values) / summary.total_rows
        # Each channel's peak is known to have occurred, though the chosen rows may miss it.
        parts = [(values[values > extreme * SHARES[0]], 1 / kept), (channel_peaks, 1 - kept)]
        parts.append((sign * summary.recurring[int(sign > 0)], summary.samples * (1 - kept)))
        # As many samples again would break each channel's record about once.
        excess = _mean_excess(values.clip(0), summary.samples)
        parts += [(channel_peaks + excess * size, weight) for size, weight in RECORDS]
        parts.append(
            (
                summary.foreseen()[int(sign > 0)],
                _SURPRISE_WEIGHT * (summary.total_rows > 4 * summary.samples),
            )
        )
        for part, weight in parts:
            bins = np.rint(part / extreme * BINS).clip(0, 2 * BINS).astype(np.intp)
            counts += weight * np.bincount(bins, minlength=len(counts))
    points = np.linspace(0, 2 * extreme, len(counts))
    points, counts, ends = points[counts > 0], counts[counts > 0], shares * extreme
    changes = effect(sign * points) - effect(sign * ends)[:, None]
    return sign * ends, np.sum((points > ends[:, None]) * changes**2.0 * counts, 1)


def _mean_excess(rows: np.ndarray, samples: int) -> np.ndarray:
    """Returns how far each channel's largest values exceed the next one, on average."""
    count = min(max(TAIL, len(rows) // samples), (len(rows) + 1) // 2)
    if count == len(rows):
        return rows[0]
    top = np.partition(rows.T, -count - 1)[:, -count - 1 :]
    excess = top[:, 1:] - top[:, :1]
    return excess.sum(1) / np.maximum(np.count_nonzero(top[:, 1:], 1), 1)


def lattice_bounds(x: np.ndarray) -> tuple[float, float] | None:
    """Returns a range that holds inputs exactly, if they are multiples of a step as pixels are."""
    flat = x.reshape(-1)
    levels = np.unique(np.append(flat[:: len(flat) // 2**16 + 1], 0)).astype(np.float64)
    if not 2 <= len(levels) <= 256:
        return None
    low, high = min(float(flat.min()), 0.0), max(float(flat.max()), 0.0)
    count = round((high - low) / np.diff(levels).min())
    step = (high - low) / count
    if count > 255 or np.abs(levels / step - np.rint(levels / step)).max() > 0.01:
        return None
    # A few levels may be a coincidence, so the grid stays as fine as it can.
    return low, low + 255 * step / (255 // count)
