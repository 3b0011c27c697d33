"""Finds the ops whose small values matter, and would round to nothing at 8 bits."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.passes.precision.roots import RESOLVED, is_wide

FAINT = 1 / 4  # Results that stay below this gain 2 bits from a range of their own.
LONG = 64  # An even row of this length has 4 steps for each entry.
TOO_LONG = 256  # Past this it has under one, and past twice this the whole row rounds to zero.
_SUMS = ("ADD", "MUL", "ABS", "MEAN", "SUM")
_POWERS = ("SOFTMAX", "LOGISTIC", "EXP")
_MIXERS = ("BATCH_MATMUL", "FULLY_CONNECTED", "MUL")


def probabilities(graph: LoweredGraph, spans: Mapping[str, float]) -> set[Op]:
    """Returns the long softmaxes that weigh other values, as in attention.

    What they feed stays at 8 bits, on a range of its own, unless that would be no finer.
    """

    def onward(op: Op) -> list[Op]:
        is_passing = op.kernel == "SOFTMAX" or KERNELS[op.kernel].keeps_range
        return graph.after(op) if is_passing else []

    found: set[Op] = set()
    for op in graph.ops:
        if op.kernel != "SOFTMAX" or (length := op.outputs[0].shape[-1] or LONG) < LONG:
            continue
        mixers = [other for other in closure([op], onward) if other.kernel in _MIXERS]
        if mixers and spans.get(op.outputs[0].name, 1.0) < FAINT:
            found.add(op)
        elif mixers and length > TOO_LONG:
            found.update([op, *mixers])
    return found


def logarithms(graph: LoweredGraph, spans: Mapping[str, float]) -> set[Op]:
    """Returns the logarithms of values that span decades, and the arithmetic that gives those."""

    def sources(op: Op) -> list[Op]:
        before = [] if op.kernel in _POWERS else graph.before(op)
        return [s for s in before if s.kernel in _SUMS + _POWERS or KERNELS[s.kernel].keeps_range]

    # The upper part of a logarithm that was split spans exactly RESOLVED.
    wide = (s for s in graph.ops if s.kernel == "LOG" and is_wide(s, spans, RESOLVED / 2))
    return closure(wide, sources)


def first_readers(graph: LoweredGraph, inputs: Collection[Tensor]) -> set[Op]:
    """Returns the ops that read the codes of some inputs, as they come or moved."""
    direct = (op for x in inputs for op in graph.readers.get(x, ()))
    return closure(direct, lambda s: graph.after(s) if KERNELS[s.kernel].keeps_range else [])
