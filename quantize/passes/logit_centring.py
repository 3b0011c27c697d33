"""Spends the range before a softmax where it matters: on the logits that compete for the top.

A softmax ignores a shift of all its logits, the depth of those far below the largest, and the
height of one that is far above the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from quantize.analysis.channels import RESHAPES, read_in_training, sole_users
from quantize.analysis.summaries import Summary
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.passes.compilation import Compilation

MAX_VALUES = 2**16
CANDIDATES = 12
CAUTION = 32  # With this many samples, a range goes halfway from its extremes to the best fit.


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def logit_bounds(summary: Summary) -> tuple[float, float]:
    """Returns the 8-bit range that changes the probabilities least."""
    logits = summary.rows[:: -(-summary.rows.size // MAX_VALUES)]
    exact = _softmax(logits)
    # The mean change of the probabilities for rounding to a step of 1.
    sensitivity = 0.25 * np.mean(np.sum(exact * (1 - exact), 1)) + 1e-3

    def loss(low: float, high: float) -> float:
        change = np.abs(_softmax(logits.clip(low, high)) - exact).sum(1).mean()
        return change + sensitivity * (high - low) / 255

    least, most = float(summary.lows.min()), float(summary.highs.max())
    ranked = np.sort(summary.rows, 1)
    # No sample's winner may be cut down to its executor-up, nor the others lifted to a winner.
    floor = min(most, max(0.0, ranked[:, -2].max() + 1))
    ceiling = max(least, min(0.0, ranked[:, -1].min() - 1))
    high = min(np.linspace(floor, most, CANDIDATES), key=lambda end: loss(least, end))
    depths = np.geomspace(1, 1 + ceiling - least, 2 * CANDIDATES) - 1
    low = min(ceiling - depths, key=lambda end: loss(end, high))
    doubt = CAUTION / (CAUTION + summary.samples)
    return low + doubt * (least - low), high + doubt * (most - high)


def _heads(plan: Plan, pinned: Collection[str]) -> Iterator[tuple[Op, list[Tensor]]]:
    """Yields each layer that only a softmax reads, with the tensors between the two."""
    adjustable = sole_users(plan)
    for softmax in (op for op in plan.ops if op.kernel == "SOFTMAX"):
        tensors = softmax.tensors[:1]
        while (op := plan.producers.get(tensors[-1])) and op.kernel in RESHAPES:
            tensors.append(op.tensors[0])
        is_dense = op in adjustable and op and op.kernel in ("FULLY_CONNECTED", "CONV_2D")
        if not op or not is_dense or op.activation or op.attrs.get("groups", 1) > 1:
            continue
        if all(
            len(plan.readers[t]) == 1
            and t.shape[-1:] == tensors[0].shape[-1:]
            and t not in plan.outputs
            and t.name not in pinned
            and not plan.range_of(t).fixed
            for t in tensors
        ):
            yield op, tensors


def centre_logits(c: Compilation) -> Plan:
    """Subtracts from each classifier's logits a linear estimate of the level at which they compete.

    It keeps the statistics true.
    """
    plan, summaries, evaluate, tuning = c.plan, c.statistics.summaries, c.evaluate, c.tuning
    changed = {}
    for op, tensors in _heads(plan, set.union(*read_in_training(c.program, plan))):
        summary = summaries.get(tensors[0].name)
        if op.bits != 8 or summary is None or min(summary.rows.shape) < 2:
            continue
        mix, offset = _level(summary.rows.astype(np.float64))
        rows = (summary.rows - (summary.rows @ mix + offset)[:, None]).astype(np.float32)
        lows, highs = rows.min(0, initial=0), rows.max(0, initial=0)
        ends = np.stack([lows, highs])
        centred = dataclasses.replace(
            summary, lows=lows, highs=highs, rows=rows, nearer=ends, recurring=0 * ends
        )
        if np.ptp(logit_bounds(centred)) > 0.9 * np.ptp(logit_bounds(summary)):
            continue
        x, weights, bias = op.inputs
        common = [evaluate(e).numpy() @ mix for e in (weights, bias)]  # type: ignore[arg-type]
        weights = tuning.add("shift", -common[0][..., None]) + weights
        bias = tuning.add("shift", -common[1] - offset) + bias
        changed[op] = op.replace(inputs=(x, weights, bias))
        for tensor in tensors:
            c.statistics.describe(tensor, centred, c.statistics.sizes.get(tensor.name, 0.0))
    return dataclasses.replace(plan, ops=tuple(changed.get(op, op) for op in plan.ops))


def _level(logits: np.ndarray) -> tuple[np.ndarray, float]:
    """Fits `logits @ mix + offset` to the mean of the top two. With few rows, `mix` averages."""
    count, classes = logits.shape
    mix = np.full(classes, 1 / classes)
    target = np.sort(logits, 1)[:, -2:].mean(1)
    if count >= 8 * classes:
        x = logits - logits.mean(0)
        moments = x.T @ x
        ridge = np.eye(classes) * (np.trace(moments) / count + 1e-12)
        mix += np.linalg.solve(moments + ridge, x.T @ (target - logits @ mix))
    return mix, float(np.mean(target - logits @ mix))
