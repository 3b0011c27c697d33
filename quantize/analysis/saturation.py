"""Finds where a tensor's readers go flat, so that its range need not reach further."""

from __future__ import annotations

import functools
import math

import numpy as np
import tensorflow as tf

from quantize.analysis.masks import Extremes
from quantize.ir.expressions import Evaluator
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, RangeRule
from quantize.kernels.table import compute

Limits = tuple[np.ndarray, np.ndarray]  # Numbers, or one for each channel.
OPEN: Limits = np.array(-np.inf), np.array(np.inf)
_FAR = np.geomspace(16, 1e4, 64)
_PROBES = np.concatenate([-_FAR[::-1], np.arange(-127, 128) / 8, _FAR]).astype(np.float32)
# Half a step of a 16-bit result. A value's own gate is multiplied by a value that is large there,
# and nothing accumulates its error, so that one may stop 4 bits sooner.
_FLAT, _FLAT_GATE = 2.0**-16, 2.0**-12


@functools.lru_cache(maxsize=256)
def _flat_ends(kernel: str, attrs: tuple, tolerance: float) -> tuple[float, float, float]:
    """Returns where a function goes flat below and above, and its value below."""
    op = Op(kernel, (), (), dict(attrs))
    (y,) = map(np.asarray, compute(op, [tf.constant(_PROBES)]))
    below, above = (np.argmax(~np.isclose(v, v[0], 0, tolerance)) for v in (y, y[::-1]))
    below, above = below * (abs(y[0]) < 1e29), above * (abs(y[-1]) < 1e29)  # Overflow is not flat.
    low = _PROBES[below - 1] if below > len(_FAR) / 2 else -np.inf
    high = _PROBES[-above] if above > len(_FAR) / 2 else np.inf
    return float(low), float(high), float(y[0])


def _is_function(op: Op) -> bool:
    is_elementwise = KERNELS[op.kernel].elementwise or op.kernel == "FAKE_QUANT"
    return is_elementwise and len(op.inputs) == 1 and op.outputs[0].is_real


class Saturation:
    """`limits` has the tensors that every reader may as well be given clipped."""

    def __init__(self, graph: LoweredGraph, evaluate: Evaluator, extremes: Extremes) -> None:
        self._graph, self._evaluate, self._extremes = graph, evaluate, extremes
        self.limits: dict[Tensor, Limits] = {}
        outputs = set(graph.outputs)
        for x in reversed(graph.tensors):
            if x.is_real and x not in outputs and (readers := graph.readers.get(x)):
                low, high = self.for_readers(x, readers)
                if np.isfinite(low).any() or np.isfinite(high).any():
                    self.limits[x] = low, high

    def for_readers(self, x: Tensor, readers: list[Op]) -> Limits:
        # Where a value's own gate is shut, the product needs no more of it than the gate does.
        gated = [op for op in readers if self._is_self_gated(op, x)]
        tolerance = _FLAT_GATE if gated else _FLAT
        needs = [self._needed(op, x, tolerance) for op in readers if op not in gated]
        lows, highs = zip(*needs or [OPEN])
        low, high = functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)
        return np.minimum(low, 0), OPEN[1] if gated else np.maximum(high, 0)

    def _flat_ends(self, op: Op, tolerance: float) -> tuple[float, float, float]:
        """The tolerance is a share of results that are small, rounded so that the cache serves."""
        peak = max(map(abs, self._extremes.get(op.outputs[0].name, (0.0,))))
        share = 2.0 ** min(math.frexp(peak)[1], 0)
        return _flat_ends(op.kernel, tuple(op.attrs.items()), tolerance * share)

    def _needed(self, op: Op, x: Tensor, tolerance: float) -> Limits:
        kernel, y = KERNELS[op.kernel], op.outputs[0]
        if _is_function(op) and not kernel.only_reshapes:
            low, high, _ = self._flat_ends(op, tolerance)
            return np.array(low), np.array(high)
        after = [self.limits.get(output, OPEN) for output in op.outputs]
        if op.is_exact and (np.ravel(scale := self._evaluate(op.expressions[0])) > 0).all():
            shift = np.asarray(self._evaluate(op.expressions[1]))
            return tuple((end - shift) / np.ravel(scale) for end in after[0])  # type: ignore[return-value]
        if kernel.only_reshapes and x.shape[-1:] == y.shape[-1:]:
            return after[0]
        if (kernel.rule is RangeRule.FOLLOWS and not kernel.rounds) or op.kernel == "CONCATENATION":
            return np.min([low.min() for low, _ in after]), np.max(
                [high.max() for _, high in after]
            )
        return OPEN

    def _is_self_gated(self, op: Op, x: Tensor) -> bool:
        """Says whether an op multiplies `x` by a function of `x` that is zero below some value."""
        if op.kernel != "MUL" or len(others := [t for t in op.tensors if t != x]) != 1:
            return False
        gate, is_shut = others[0], False
        while gate != x and (source := self._graph.producers.get(gate)) and source.tensors:
            if _is_function(source) and not KERNELS[source.kernel].only_reshapes:
                if is_shut or abs(self._flat_ends(source, _FLAT_GATE)[2]) > _FLAT_GATE:
                    return False
                is_shut = True
            elif not (KERNELS[source.kernel].only_reshapes or (is_shut and source.is_exact)):
                return False
            gate = source.tensors[0]
        return gate == x and is_shut
