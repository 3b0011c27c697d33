"""Centres and rescales the channels that dense layers read, where activations stay float.

One large channel sets the scale of its whole row at run time, and multiplies the rounding errors of
its weights. Dividing it by a factor that the weights take back evens out both (SmoothQuant, AWQ),
and its mean goes into the float bias. That costs up to two cheap ops, or none behind a norm.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graph_transforms.graph import reachable
from quantize.analysis import structure
from quantize.analysis.channels import read_in_training, weight_users
from quantize.calibration import weight_fitting
from quantize.calibration.reconstruction import is_lookup
from quantize.ir.builder import OpBuilder, Rewrite
from quantize.ir.expressions import Expr, call
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels.floats import FLOAT32
from quantize.passes.affine_folding import is_scaling
from quantize.passes.compilation import Compilation
from quantize.simulation.lockstep import split_feeds
from quantize.targets.target import literal_values

ROWS = 512
STRENGTHS = (0.25, 0.5, 0.75)
GAIN_PER_OP = 0.75  # An added op must bring its layers' estimated noise down to this share.
FREE_GAIN = 0.95
JUDGED_CHANNELS = 256
IDLE_SHARE = (
    0.1  # Of the mean contribution: a channel that was idle may not be so on other samples.
)


class _Smoothing(NamedTuple):
    """Layers read `(x - shift) / factors`."""

    shift: np.ndarray | None
    factors: np.ndarray | None


def smooth_inputs(c: Compilation) -> Plan:
    plan, users = c.plan, weight_users(c.plan)
    feeds, _ = split_feeds(c.executor(), c.samples, weight_fitting.sample_count(c, 2 * ROWS), 0)
    random = np.random.default_rng(0)
    groups, rows = _groups(plan), {}
    group_of = {op: group for group in groups for op in group}
    smoother = _Smoother(c)
    for op, parts in weight_fitting.layer_inputs(c, feeds):
        if group := group_of.get(op):
            x = np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            share = 2 * ROWS // len({layer.tensors[0] for layer in group}) + 1
            rows[op.tensors[0]] = x[random.permutation(len(x))[: min(share, ROWS)]]
            if op is group[-1]:
                inputs = dict.fromkeys(layer.tensors[0] for layer in group)
                smoother.add(group, np.concatenate([rows.pop(x) for x in inputs]), users)
    return plan.replaced(smoother.replacements)


def _groups(plan: Plan) -> list[list[Op]]:
    """Returns the dense layers, in order, in groups that share inputs or weights."""
    layers = {op for op in weight_fitting.layers_of(plan) if op.kernel == "FULLY_CONNECTED"}
    users, groups, firsts = weight_users(plan), collections.defaultdict(list), {}

    def mates(op: Op) -> list[Op]:
        return [o for o in (*plan.readers[op.tensors[0]], *users[op.expressions[0]]) if o in layers]

    for op in filter(layers.__contains__, plan.ops):
        if op not in firsts:
            firsts.update(dict.fromkeys(reachable([op], mates), op))
        groups[firsts[op]].append(op)
    return list(groups.values())


class _Smoother:
    def __init__(self, c: Compilation) -> None:
        self._c, self._plan = c, c.plan
        self.replacements: dict[Op, list[Op]] = {}
        dropped, pinned = read_in_training(c.program, c.plan)
        self._pinned = dropped | pinned

    def add(self, group: Sequence[Op], x: np.ndarray, users: Mapping[Expr, list[Op]]) -> None:
        firsts = {op.expressions[0]: op for op in group}
        layers = {op: _judged(self._c, weights) for weights, op in firsts.items()}
        inputs = list(dict.fromkeys(op.tensors[0] for op in group))
        norms = {tensor: self._norm_before(tensor, group) for tensor in inputs}
        if len(x) < 8 or not np.isfinite(x).all():
            return
        if (smoothing := _choose(x, layers, is_free=all(norms.values()))) is None:
            return
        tuning = self._c.tuning
        shift = None if smoothing.shift is None else tuning.add("input_shift", smoothing.shift)
        factors = None if smoothing.factors is None else tuning.add("smoothing", smoothing.factors)

        def scaled(weights: Expr) -> Expr:
            return weights if factors is None else weights * call("reshape", factors, [-1, 1])

        smoothed: dict[Tensor, Tensor] = {}
        for op in group:
            (source,), (weights, bias) = op.tensors, op.expressions
            added: list[Op] = []
            if source not in smoothed:
                smoothed[source], added = self._smoothed(op, norms[source], shift, factors)
            if shift is not None:
                bias += call("sum_inputs", weights * call("reshape", shift, [-1, 1]))
            self.replacements[op] = [
                *added,
                op.replace(inputs=(smoothed[source], scaled(weights), bias)),
            ]
        for op in (op for weights in firsts for op in users[weights] if is_lookup(op)):
            if factors is not None:  # A tied table stays tied, and its rows are scaled back.
                b = Rewrite(op.replace(activations=FLOAT32), "smoothed")
                b.emit(
                    "MUL", b.emit_like(op, op.inputs[0], scaled(op.expressions[0])), 1.0 / factors
                )
                self.replacements[op] = b.finished()

    def _norm_before(self, x: Tensor, group: Sequence[Op]) -> Op | None:
        """Returns the scale and shift that make `x`, if nothing but the group reads its result."""
        plan = self._plan
        if x in plan.outputs or not set(plan.readers[x]) <= set(group):
            return None
        width = x.shape[-1]
        while (op := plan.producers.get(x)) and x.name not in self._pinned and x.shape[-1] == width:
            if is_scaling(op):
                return None if op.activation else op
            if not _keeps_channels(op) or not plan.sole_reader(x := op.tensors[0]):
                break
        return None

    def _smoothed(
        self, op: Op, norm: Op | None, shift: Expr | None, factors: Expr | None
    ) -> tuple[Tensor, list[Op]]:
        """Returns what a layer is to read, and the new ops that make it."""
        (x,) = op.tensors
        if norm:
            scale, offset = norm.expressions
            offset = offset if shift is None else offset - shift
            if factors is not None:
                scale, offset = scale / factors, offset / factors
            self.replacements[norm] = [norm.replace(inputs=(norm.inputs[0], scale, offset))]
            return x, []
        b = OpBuilder(f"{op.outputs[0].name}#smoothed", FLOAT32, op.nodes[:1])
        x = x if shift is None else b.emit("SUB", x, shift)
        return x if factors is None else b.emit("MUL", x, 1.0 / factors), b.ops


def _keeps_channels(op: Op) -> bool:
    if op.kernel == "TRANSPOSE":
        return literal_values(op, 1)[-1:] == (op.outputs[0].rank - 1,)
    return op.kernel in ("RESHAPE", "IDENTITY") and bool(op.tensors)


def _judged(c: Compilation, weights: Expr) -> np.ndarray:
    """Returns some of a layer's channels, which stand for all."""
    matrix = np.asarray(memoryview(c.evaluate.once(weights)))
    return matrix[:, :: max(matrix.shape[1] // JUDGED_CHANNELS, 1)].copy()


def _choose(x: np.ndarray, layers: Mapping[Op, np.ndarray], is_free: bool) -> _Smoothing | None:
    # A few huge rows, such as a language model's first token, must not decide for all others.
    sizes = np.linalg.norm(x - np.median(x, 0), axis=1) + 1e-30
    trust = np.minimum(1, 2 * np.median(sizes) / sizes) ** 2
    trust /= trust.sum()
    mean = trust @ x
    variances = trust @ (x - mean) ** 2
    squares = sum(np.mean(w**2, 1) / (np.mean(w**2) + 1e-30) for w in layers.values())
    squares = np.maximum(squares, 1e-3 * np.median(squares) + 1e-20)
    active = variances + IDLE_SHARE * np.mean(variances * squares) / squares + 1e-30
    scalings: list[np.ndarray | None] = [None]
    if not any(map(structure.is_clustered, layers.values())):
        for strength in STRENGTHS:
            logarithms = (strength * np.log(active) - (1 - strength) * np.log(squares)) / 2
            scalings.append(np.exp(logarithms - np.median(logarithms)).astype(np.float32))
    candidates = list(itertools.starmap(_Smoothing, itertools.product([None, mean], scalings)))

    def cost(candidate: _Smoothing) -> float:
        shift, factors = candidate
        ops = (shift is not None) + (factors is not None)
        factors = np.ones_like(mean) if factors is None else factors
        rows = (x if shift is None else x - shift) / factors
        spans = np.maximum(rows.max(1), 0) - np.minimum(rows.min(1), 0)
        rounding = trust @ (spans / 255) ** 2
        noise = sum(
            _noise(op, w * factors[:, None], active / factors**2, rounding) / (active @ w**2).sum()
            for op, w in layers.items()
            if w.any()
        )
        return noise / (FREE_GAIN ** min(ops, 1) if is_free else GAIN_PER_OP**ops)

    best = min(candidates, key=cost)
    return None if best is candidates[0] else best


def _noise(op: Op, weights: np.ndarray, variances: np.ndarray, rounding: float) -> float:
    """Estimates the squared error of a layer's results, times 12. `rounding` is the mean square of
    its input's scale. Bias correction removes what the input's mean adds."""
    size = op.weights.block_size or len(weights)
    peaks = np.abs(weights).reshape(-1, size, weights.shape[1]).max(1)
    peaks = peaks if op.weights.per_channel else np.full_like(peaks, peaks.max())
    scales = peaks / (2 ** (op.weights.bits - 1) - 1)
    noise = variances.reshape(-1, size).sum(1) @ np.sum(scales**2, 1)
    return float(noise + (op.activations.mode == "dynamic") * rounding * np.sum(weights**2))
