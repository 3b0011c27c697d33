"""Cross-layer equalization: stretches narrow channels, so that they use more of a shared grid.

The layers before a tensor multiply each channel by a factor, and those after it divide by it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from quantize.analysis.channels import Space, find_spaces
from quantize.analysis.summaries import Summaries, Summary
from quantize.ir.expressions import Evaluator
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.ir.tuning import Tuning

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
MAX_FACTOR = 64
LEAST_GAIN = 0.95  # The estimated noise must fall to this share.
_TINY = 1e-30


@dataclasses.dataclass
class _Layer:
    """What matters of a layer's weights, for each [input in a group, output], over the window."""

    peaks: np.ndarray
    squares: np.ndarray
    window: int
    inputs: np.ndarray | None = None  # The factors that its input and output have been given.
    outputs: np.ndarray | None = None

    @classmethod
    def of(cls, weights: np.ndarray) -> _Layer:
        taps = weights.reshape(-1, *weights.shape[-2:])
        return cls(np.abs(taps).max(0), np.einsum("tio,tio->io", taps, taps), len(taps))

    def spread(self, per_channel: np.ndarray, op: Op) -> np.ndarray:
        """Returns the entry for each weight's input channel, in a shape that broadcasts."""
        group_size, outputs = self.peaks.shape
        columns = np.resize(per_channel, op.tensors[0].shape[-1] or group_size)
        columns = columns.reshape(-1, group_size).T
        groups = columns.shape[1]
        return columns if groups == 1 else np.repeat(columns, outputs // groups, 1)

    def rescale(self, factors: np.ndarray) -> None:
        self.peaks, self.squares = self.peaks * factors, self.squares * factors**2


def equalize(
    plan: Plan, summaries: Summaries, evaluate: Evaluator, pinned: Collection[str], tuning: Tuning
) -> Plan:
    """Returns the plan with rescaled weights, and updates `summaries`. No range has to grow."""
    layers: dict[Op, _Layer] = {}
    for space in find_spaces(plan, pinned):
        if not all(tensor.name in summaries for tensor in space.tensors):
            continue
        for op in (*space.producers, *space.consumers):
            if op not in layers:
                layers[op] = _Layer.of(evaluate(op.inputs[1]).numpy())  # type: ignore[arg-type]
        if (factors := _choose(space, layers, summaries)) is None:
            continue
        for op in space.producers:
            layer = layers[op]
            layer.outputs = np.resize(factors, layer.peaks.shape[1])
            layer.rescale(layer.outputs)
        for op in space.consumers:
            layer = layers[op]
            layer.inputs = layer.spread(1 / factors, op)
            layer.rescale(layer.inputs)
        summaries.update({t.name: summaries[t.name].scaled(factors) for t in space.tensors})

    def rescaled(op: Op, layer: _Layer) -> Op:
        x, weights, bias, *rest = op.inputs
        if layer.inputs is not None:
            weights = tuning.add("input_scale", layer.inputs) * weights
        if layer.outputs is not None:
            scale = tuning.add("output_scale", layer.outputs)
            weights, bias = scale * weights, scale * bias
        return op.replace(inputs=(x, weights, bias, *rest))

    ops = (rescaled(op, layers[op]) if op in layers else op for op in plan.ops)
    return dataclasses.replace(plan, ops=tuple(ops))


def _room(summary: Summary, channels: int) -> np.ndarray:
    """Returns how far each channel can be stretched within the tensor's extremes."""
    used = np.maximum(
        summary.highs / max(summary.highs.max(), _TINY),
        summary.lows / min(summary.lows.min(), -_TINY),
    )
    # The fewer values a channel has shown, the further it may go on other samples.
    doubt = 2 * (summary.samples * summary.total_rows) ** -0.25
    used = np.resize(used, max(len(used), channels)).reshape(-1, channels).max(0)
    return np.clip((1 + doubt) / (used + doubt), 1, MAX_FACTOR)


def _choose(space: Space, layers: dict[Op, _Layer], summaries: Summaries) -> np.ndarray | None:
    channels = space.channels
    room = np.min([_room(summaries[t.name], channels) for t in space.tensors], 0)
    candidates = [np.ones(channels), *(room**strength for strength in STRENGTHS)]
    for op in space.producers:
        if not op.weights.per_channel:
            peaks = layers[op].peaks.max(0).reshape(-1, channels).max(0) + _TINY
            candidates += [np.minimum((peaks.max() / peaks) ** s, room) for s in STRENGTHS]
    stacked = np.array(candidates, np.float32)
    noise = np.zeros(len(stacked))
    for op in space.producers:
        noise += _made_noise(op, layers[op], stacked)
    for op in space.consumers:
        noise += _read_noise(op, layers[op], summaries[op.tensors[0].name], stacked)
    best = np.argmin(noise)
    return stacked[best] if noise[best] < LEAST_GAIN * noise[0] else None


def _weight_noise(op: Op, peaks: np.ndarray) -> np.ndarray:
    """Returns the variance of rounding in each channel. Error feedback cancels about half."""
    peaks = peaks if op.weights.per_channel else np.full_like(peaks, peaks.max())
    return (peaks.astype(np.float64) / (2 ** (op.weights.bits - 1) - 1)) ** 2 / 24


def _made_noise(op: Op, layer: _Layer, candidates: np.ndarray) -> np.ndarray:
    """Estimates the ratio of noise to signal that a producer's weights add, for each candidate."""
    peaks = layer.peaks.max(0)
    rows = (np.resize(factors, len(peaks)) for factors in candidates)
    noise = np.array([np.sum(_weight_noise(op, peaks * row) / row**2) for row in rows])
    return noise * layer.window * len(layer.peaks) / (layer.squares.sum() + _TINY)


def _read_noise(op: Op, layer: _Layer, x: Summary, candidates: np.ndarray) -> np.ndarray:
    """Estimates the same at a consumer's output, from the rounding of its input and weights."""
    power = layer.spread(np.mean(np.square(x.rows, dtype=np.float64), 0), op)
    rounding = (float(x.highs.max() - x.lows.min()) / 2**op.bits) ** 2 / 12
    squares = layer.squares.sum(1, keepdims=True) if power.shape[1] == 1 else layer.squares
    noise = []
    for candidate in candidates:
        factors = layer.spread(candidate, op)
        from_weights = _weight_noise(op, (layer.peaks / factors).max(0))
        from_weights *= layer.window * np.sum(power * factors**2, 0)
        noise.append(rounding * np.sum(squares / factors**2) + from_weights.sum())
    return np.array(noise) / (np.sum(squares * power) + _TINY)
