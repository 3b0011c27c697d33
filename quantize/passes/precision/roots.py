"""Splits a reciprocal square root or a logarithm whose input spans more than its table resolves."""

from __future__ import annotations

import math
from collections.abc import Mapping

from quantize.ir.expressions import literal
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Operand, Tensor

# The table has an entry for every 128th code. Below 1/64 of the range it is off by half a percent,
# and below 1/256 by any amount.
RESOLVED = 64
FLOOR = 1 / 256


def is_wide(op: Op, spans: Mapping[str, float], ratio: float = RESOLVED) -> bool:
    """Says whether a table's largest input is over `ratio` times its least."""
    if op.kernel not in ("RSQRT", "LOG"):
        return False
    largest, result = (spans.get(t.name, 0.0) for t in (op.tensors[0], op.outputs[0]))
    if op.kernel == "RSQRT":
        return largest * result**2 > ratio
    # A span reaches to zero, which lies above every logarithm of a number under one.
    return largest > 0 and result + min(math.log(largest), 0) > math.log(ratio)


def split_wide_roots(lowered: LoweredGraph, spans: Mapping[str, float]) -> LoweredGraph:
    """Returns the graph itself if no op needs splitting. Otherwise observe the result anew."""
    wide = (op for op in lowered.ops if is_wide(op, spans))
    return lowered.replaced({s: _split(s, spans[s.tensors[0].name] / RESOLVED) for s in wide})


def _split(root: Op, knee: float) -> list[Op]:
    """rsqrt(x) = rsqrt(max(x, knee)) * rsqrt(min(x, knee) / knee), each with a table of its own.

    A logarithm is the sum of the same two parts.
    """
    (x,), (y,) = root.tensors, root.outputs
    ops: list[Op] = []

    def emit(kernel: str, *inputs: Operand) -> Tensor:
        output = y.derived(f"root{len(ops)}")
        ops.append(root.replace(kernel=kernel, inputs=inputs, outputs=(output,)))
        return output

    high = emit(root.kernel, emit("MAXIMUM", x, literal(knee)))
    share = emit("MUL", emit("MINIMUM", x, literal(knee)), literal(1 / knee))
    if root.kernel == "LOG":
        low = emit("LOG", share)
        return [*ops, root.replace(kernel="ADD", inputs=(high, low))]
    # The floor keeps a variance of zero from setting the range of all that follows.
    low = emit("RSQRT", emit("MAXIMUM", share, literal(FLOOR)))
    return [*ops, root.replace(kernel="MUL", inputs=(high, low))]
