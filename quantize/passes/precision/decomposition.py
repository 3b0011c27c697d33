"""Rewrites ops whose values span more than their kernels resolve, as the statistics show."""

from __future__ import annotations

import math

from quantize.ir.builder import Declined, Rewrite
from quantize.ir.expressions import Expr, literal
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op, Tensor
from quantize.ir.patterns import Pattern
from quantize.passes.compilation import Compilation
from quantize.passes.precision import priors
from quantize.passes.precision.priors import NARROW
from quantize.targets import TARGETS

DEEPEST = -16.0  # LOG_SOFTMAX clips here.
_FAINT = 1 / 4  # Probabilities that stay below this gain 2 bits from a range of their own.
# A 16-bit table has an entry for every 128th code. Below 1/64 of the range it is off by half a
# percent, and below 1/256 by any amount.
_RESOLVED, _FLOOR = 64, 1 / 256

_SQUARES = Pattern("BATCH_MATMUL", "x", "x", name="squares")
_ROOT = Pattern("RSQRT", Pattern("ADD", _SQUARES, "epsilon", name="padding"), name="root")
_NORM = Pattern("MUL", "x", Pattern("MUL", _ROOT, "factor", name="scaling"))


def decompose(c: Compilation) -> LoweredGraph:
    """The parts that the first rewrites make need no second, so one set of statistics serves."""
    graph, c.graph = c.graph, _compose_at_8_bits(c)
    result, c.graph = split_tables(c), graph
    return result


def _compose_at_8_bits(c: Compilation) -> LoweredGraph:
    """LiteRT runs 16-bit arithmetic outside XNNPACK, twenty or more times slower."""
    rules = {"MUL": _norm_in_two_passes, "SOFTMAX": _even_softmax, "LOG_SOFTMAX": _deep_log_softmax}
    return c.rewritten(lambda op: rules[op.kernel](c, op) if op.kernel in rules else None)


def _norm_in_two_passes(c: Compilation, product: Op) -> Replacements | None:
    """Normalises roughly, with a large epsilon, and then normalises the result.

    Each pass sees the square root of the variances' ratio. The second measures the first one's
    result, so it makes up for its rounding too.
    """
    if not (match := _NORM.match(c.graph, product)):
        return None
    squares, padding, root, scaling = (
        match.ops[n] for n in ("squares", "padding", "root", "scaling")
    )
    x, epsilon, factor = (match.operands[name] for name in ("x", "epsilon", "factor"))
    most = c.statistics.span(root.tensors[0])
    ratio = most * c.statistics.span(root.outputs[0]) ** 2
    if ratio <= NARROW or not (isinstance(epsilon, Expr) and isinstance(factor, Expr)):
        return None
    if ratio > NARROW**2:
        raise Declined("its variances span too much even for two passes")
    b, knee = Rewrite(product, "pass"), most / math.sqrt(ratio)

    def root_of(x: Tensor | Expr, epsilon: Expr) -> Tensor:
        return b.emit_like(root, b.emit_like(padding, b.emit_like(squares, x, x), epsilon))

    rough = b.emit_like(product, x, root_of(x, literal(knee)))
    # With these, the two roots multiply to exactly the one that they replace.
    rest = literal(knee) - epsilon
    scale = b.emit_like(scaling, root_of(rough, epsilon / rest), factor * (rest / knee) ** -0.5)
    b.emit_like(product, rough, scale)
    return match.replaced_by(b.finished())


def _even_softmax(c: Compilation, op: Op) -> list[Op] | None:
    """The 8-bit SOFTMAX has a fixed scale of 1/256, too coarse for attention whose weights are all
    small. A product has a range of its own."""
    (x,), length, peak = op.tensors, op.outputs[0].shape[-1] or 0, c.statistics.span(op.outputs[0])
    is_delegated = c.activation_bits(op) == 8 and TARGETS[c.settings.target].has_xnnpack
    if not (
        is_delegated and length >= priors.LONG and peak < _FAINT and priors.mixers(c.graph, op)
    ):
        return None
    if peak * length > NARROW:  # A row's sum lies between one over its peak and its length.
        raise Declined("its rows' sums span too much for an 8-bit root")
    b = Rewrite(op, "even")
    powers = b.emit("EXP", b.emit("SUB", x, b.reduce("REDUCE_MAX", x, x.rank - 1)))
    root = b.emit("RSQRT", b.reduce("SUM", powers, x.rank - 1))
    b.emit("MUL", powers, b.emit("MUL", root, root))
    return b.finished()


def _deep_log_softmax(c: Compilation, op: Op) -> list[Op] | None:
    """The largest result is never clipped, and the others lie as far below it as the logits do."""
    (x,), depth = op.tensors, c.statistics.extremes.get(op.outputs[0].name, (0, 0))[0]
    # The logits' extremes leave out a mask, and the result's do not.
    if not DEEPEST - c.statistics.span(x) < depth < DEEPEST:
        return None
    b = Rewrite(op, "deep")
    gaps = b.emit("SUB", x, b.reduce("REDUCE_MAX", x, x.rank - 1))
    b.emit("ADD", gaps, b.reduce("REDUCE_MAX", b.emit(op.kernel, gaps), x.rank - 1))
    return b.finished()


def split_tables(c: Compilation) -> LoweredGraph:
    """rsqrt(x) = rsqrt(max(x, knee)) * rsqrt(min(x, knee) / knee), each with a table of its own.

    A logarithm is the sum of the same two parts.
    """

    def split(op: Op) -> list[Op] | None:
        if op.kernel not in ("RSQRT", "LOG") or not (largest := c.statistics.span(op.tensors[0])):
            return None
        result = c.statistics.span(op.outputs[0])
        # A span reaches to zero, which lies above every logarithm of a number under one.
        ratio = (
            largest * result**2
            if op.kernel == "RSQRT"
            else math.exp(min(result, 99)) * min(largest, 1)
        )
        if ratio <= _RESOLVED:
            return None
        b, (x,), knee = Rewrite(op, "root"), op.tensors, largest / _RESOLVED
        high = b.emit(op.kernel, b.emit("MAXIMUM", x, knee))
        share = b.emit("MUL", b.emit("MINIMUM", x, knee), 1 / knee)
        if op.kernel == "LOG":
            b.emit("ADD", high, b.emit("LOG", share))
        else:  # The floor keeps a variance of zero from setting the range of all that follows.
            b.emit("MUL", high, b.emit("RSQRT", b.emit("MAXIMUM", share, _FLOOR)))
        return b.finished()

    return c.rewritten(split)
