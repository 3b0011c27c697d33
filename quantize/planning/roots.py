"""Splits a reciprocal square root or a logarithm whose input spans more than its table resolves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from quantize.kernels.expressions import literal
from quantize.kernels.steps import Operand, Step, Tensor
from quantize.planning.cover import Cover, replaced

# The table has an entry for every 128th code. Below 1/64 of the range it is off by half a percent,
# and below 1/256 by any amount.
RESOLVED = 64
FLOOR = 1 / 256


def is_wide(step: Step, spans: Mapping[str, float], ratio: float = RESOLVED) -> bool:
    """Says whether a table's largest input is over `ratio` times its least."""
    if step.kernel not in ("RSQRT", "LOG"):
        return False
    largest, result = (spans.get(t.name, 0.0) for t in (step.tensors[0], step.outputs[0]))
    if step.kernel == "RSQRT":
        return largest * result**2 > ratio
    # A span reaches to zero, which lies above every logarithm of a number under one.
    return largest > 0 and result + min(math.log(largest), 0) > math.log(ratio)


def split_wide_roots(cover: Cover, spans: Mapping[str, float]) -> Cover:
    """Returns the cover itself if no step needs splitting. Otherwise observe the result anew."""
    wide = (step for step in cover.steps if is_wide(step, spans))
    return replaced(cover, {s: _split(s, spans[s.tensors[0].name] / RESOLVED) for s in wide})


def _split(root: Step, knee: float) -> list[Step]:
    """rsqrt(x) = rsqrt(max(x, knee)) * rsqrt(min(x, knee) / knee), each with a table of its own.

    A logarithm is the sum of the same two parts.
    """
    (x,), (y,) = root.tensors, root.outputs
    steps: list[Step] = []

    def emit(kernel: str, *inputs: Operand) -> Tensor:
        output = dataclasses.replace(y, name=f"{y.name}#root{len(steps)}")
        steps.append(root.replace(kernel=kernel, inputs=inputs, outputs=(output,)))
        return output

    high = emit(root.kernel, emit("MAXIMUM", x, literal(knee)))
    share = emit("MUL", emit("MINIMUM", x, literal(knee)), literal(1 / knee))
    if root.kernel == "LOG":
        low = emit("LOG", share)
        return [*steps, root.replace(kernel="ADD", inputs=(high, low))]
    # The floor keeps a variance of zero from setting the range of all that follows.
    low = emit("RSQRT", emit("MAXIMUM", share, literal(FLOOR)))
    return [*steps, root.replace(kernel="MUL", inputs=(high, low))]
