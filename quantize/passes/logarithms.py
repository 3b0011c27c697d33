"""Takes the logarithm of a spectrum over all that its magnitudes resolve.

The LOG kernel's table is right over some 48 dB, a square holds 45 dB of its root's 90, and speech
spans 80. But a logarithm counts the thresholds, evenly spaced in decibels, that a value has passed.
So it is a weighted sum of `tanh(x / threshold)`, and each term needs `x` only near its threshold.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from quantize.ir.builder import Declined, Rewrite
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.magnitudes import magnitude
from quantize.kernels.table import compute
from quantize.passes.compilation import Compilation

_RATIO = 6.0  # Of neighbouring thresholds. The sum then ripples by about 0.01 nats.
_HEADROOM = 4.0  # How many times louder than the samples a magnitude may be.
_CODES = 2**15
# A bin is clipped at this many times the energy that takes a band past a threshold. So only the
# outermost bins of a filter can be clipped while their band's term is not saturated.
_CLIPPED_AT = 48.0
_MOVES = ("TRANSPOSE", "SLICE", "STRIDED_SLICE")


@dataclasses.dataclass
class _Spectrum:
    """The ops from magnitudes to a logarithm. Each list is in execution order."""

    parts: list[Tensor]  # The magnitudes, or their real and imaginary parts.
    squares: list[Op]
    before: list[Op]
    filters: Op | None
    after: list[Op]  # The logarithm is the last.


def compose_logarithms(c: Compilation) -> LoweredGraph:
    def rule(op: Op) -> Replacements | None:
        is_log = op.kernel == "LOG" or (op.kernel == "LOOKUP" and _has_log(op.attrs["function"]))
        return _composed(c, _spectrum(c, op)) if is_log else None

    return c.rewritten(rule)


def _has_log(function: Expr) -> bool:
    return function.op in ("Log", "Log1p") or any(map(_has_log, function.args))


def _is_move(op: Op) -> bool:
    return KERNELS[op.kernel].only_reshapes or op.kernel in _MOVES


def _is_square(op: Op | None) -> bool:
    return op is not None and op.kernel == "MUL" and op.inputs[0] == op.inputs[1]


def _spectrum(c: Compilation, log: Op) -> _Spectrum:
    producers = c.graph.producers

    def back(x: Tensor, kernels: Sequence[str]) -> tuple[Tensor, list[Op]]:
        """Goes past moves, and past these kernels where any other operand is one number."""
        op = producers.get(x)
        is_unary = op and op.kernel in kernels and len(op.tensors) == 1
        if op and (
            _is_move(op) or (is_unary and all(np.size(c.evaluate(v)) == 1 for v in op.expressions))
        ):
            first, ops = back(op.tensors[0], kernels)
            return first, [*ops, op]
        return x, []

    x, after = back(log.tensors[0], ("ADD", "MUL", "MAXIMUM", "RELU"))
    filters, before = None, list[Op]()
    if x in producers and producers[x].kernel == "FULLY_CONNECTED":
        filters = producers[x]
        x, before = back(filters.tensors[0], ("MUL",))
    source = producers.get(x)
    terms = [producers.get(term) for term in source.tensors] if source else []
    if source and _is_square(source):
        parts, squares = source.tensors[:1], [source]
    elif source and source.kernel == "ADD" and len(terms) == 2 and all(map(_is_square, terms)):
        squares = [*filter(None, terms), source]
        parts = [op.tensors[0] for op in squares[:2]]
    elif source and source.kernel in ("ABS", "MAXIMUM") and c.statistics.extremes[x.name][0] >= 0:
        parts, squares = [x], []
    else:
        raise Declined("it reads no magnitudes")
    if any(part.shape != x.shape for part in parts):
        raise Declined("its squares are broadcast")
    return _Spectrum(parts, squares, before, filters, [*after, log])


def _apply(c: Compilation, ops: Sequence[Op], x: np.ndarray) -> np.ndarray:
    """Returns what the elementwise ones among some ops make of values."""
    y = tf.constant(x, tf.float32)
    for op in ops:
        if not _is_move(op):
            operands = (
                y if isinstance(v, Tensor) else tf.squeeze(c.evaluate(v)) for v in op.inputs
            )
            (y,) = compute(op, list(operands))
    return y.numpy()


def _fit(
    function: Callable[[np.ndarray], np.ndarray], at_zero: float, least: float, most: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns thresholds from the highest down, and the weights of their terms."""
    x = np.geomspace(least, most, 512)
    y = function(x)
    # Below this the samples show nothing, or the model's own floor has taken over.
    is_used = (y - at_zero) * np.sign(y[-1] - at_zero) > 1e-3 * np.ptp(y)
    slopes = np.abs(np.diff(y))
    knee = x[np.argmax(slopes > slopes.max() / 2)]  # Below it, the function is nearly linear.
    if not np.isfinite(y).all() or not is_used.any() or most < _RATIO**3 * knee:
        raise Declined("one table covers its range")
    x, y = x[is_used], y[is_used]
    thresholds = most / _RATIO ** np.arange(math.log(most / x[0], _RATIO) + 1)
    return thresholds, np.linalg.lstsq(np.tanh(x[:, None] / thresholds), y - at_zero, None)[0]


def _relative_energies(
    b: Rewrite, x: Tensor, filters: Op, weights: Expr, typical: float, thresholds: np.ndarray
) -> Iterator[Tensor]:
    """Yields the bands' energies over each threshold. Two thresholds share one filter bank."""
    operands = weights * (_CLIPPED_AT / 36 / typical), filters.expressions[1] * 0.0
    for i, threshold in enumerate(thresholds):
        if i % 2 == 0:
            gain = 6 / math.sqrt(_CLIPPED_AT * threshold / typical)
            root = b.emit("MUL", x, gain, activation="RELU6")
            bands = b.emit_like(
                filters.replace(activation="RELU6"), b.emit("MUL", root, root), *operands
            )
        yield b.emit("MUL", bands, _RATIO, activation="RELU6") if i % 2 else bands


def _moved(b: Rewrite, x: Tensor, ops: Sequence[Op]) -> Tensor:
    moves = filter(_is_move, ops)
    return functools.reduce(lambda x, op: b.emit_like(op, x, *op.inputs[1:]), moves, x)


def _composed(c: Compilation, s: _Spectrum) -> Replacements:
    log, extremes, filters = s.after[-1], c.statistics.extremes, s.filters
    b, power = Rewrite(log, "bank"), 1 + bool(s.squares)
    x = magnitude(b, *s.parts) if len(s.parts) == 2 else s.parts[0]
    x = b.emit("ABS", x) if len(s.parts) == 1 and extremes[x.name][0] < 0 else x
    offset, peak = 0.0, np.hypot.reduce([0, *(np.abs(extremes[v.name]).max() for v in s.parts)])
    if filters:
        gain = _apply(c, s.before, np.ones(1)).item()
        matrix, bias = (c.evaluate(operand).numpy() for operand in filters.expressions[:2])
        if gain <= 0 or matrix.min() < 0 or not matrix.any() or np.ptp(bias):
            raise Declined("its dense layer is no filter bank")
        offset, peak = bias[0], extremes[filters.outputs[0].name][1] - bias[0]
    if not peak > 0:
        raise Declined("the samples are silent")
    # Without filters, a square is part of the function, and the terms read its root.
    inner, outer = (1, power) if filters else (power, 1)

    def function(x: np.ndarray) -> np.ndarray:
        return _apply(c, s.after, x**inner + offset)

    at_zero = float(np.clip(function(np.zeros(1)).item(), *extremes[log.outputs[0].name]))
    thresholds, shares = _fit(function, at_zero, peak / _CODES**outer, peak * _HEADROOM**outer)
    x = _moved(b, x, s.before)
    if filters and s.squares:
        typical = gain * float(np.median(matrix.max(0)[matrix.any(0)]))
        weights = filters.expressions[0] * gain
        ratios = _relative_energies(b, x, filters, weights, typical, thresholds)
    else:
        if filters:
            x = b.emit_like(filters, x, filters.expressions[0] * gain, filters.expressions[1] * 0.0)
        ratios = (b.emit("MUL", x, 1 / threshold, activation="RELU6") for threshold in thresholds)
    terms = (b.emit("MUL", b.emit("TANH", r), float(share)) for r, share in zip(ratios, shares))
    total = functools.reduce(functools.partial(b.emit, "ADD"), terms)
    b.emit("ADD", _moved(b, total, s.after), at_zero)

    replacements = {log: b.finished()}
    for op in reversed([*s.squares, *s.before, *filter(None, [filters]), *s.after[:-1]]):
        if set(c.graph.after(op)) <= replacements.keys() and op.outputs[0] not in c.graph.outputs:
            replacements[op] = []
    return replacements
