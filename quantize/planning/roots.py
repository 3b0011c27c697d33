"""Splits a reciprocal square root whose input spans more than its table resolves."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from quantize.kernels.expressions import literal
from quantize.kernels.steps import Operand, Step, Tensor
from quantize.planning.cover import Cover

# The table has an entry for every 128th code. Below 1/64 of the range it is off by half a percent,
# and below 1/256 by any amount.
RESOLVED = 64
FLOOR = 1 / 256


def split_wide_roots(cover: Cover, spans: Mapping[str, float]) -> Cover:
    """Returns the cover itself if no RSQRT needs splitting. Otherwise observe the result anew."""
    steps: list[Step] = []
    for step in cover.steps:
        if step.kernel == "RSQRT":
            largest, root = spans[step.tensors[0].name], spans[step.outputs[0].name]
            if largest * root**2 > RESOLVED:
                steps += _split(step, largest / RESOLVED)
                continue
        steps.append(step)
    is_same = len(steps) == len(cover.steps)
    return cover if is_same else dataclasses.replace(cover, steps=tuple(steps))


def _split(root: Step, knee: float) -> list[Step]:
    """rsqrt(x) = rsqrt(max(x, knee)) * rsqrt(min(x, knee) / knee), each with a table of its own."""
    (x,), (y,) = root.tensors, root.outputs
    steps: list[Step] = []

    def emit(kernel: str, *inputs: Operand) -> Tensor:
        output = dataclasses.replace(y, name=f"{y.name}#root{len(steps)}")
        steps.append(root.replace(kernel=kernel, inputs=inputs, outputs=(output,)))
        return output

    high = emit("RSQRT", emit("MAXIMUM", x, literal(knee)))
    share = emit("MUL", emit("MINIMUM", x, literal(knee)), literal(1 / knee))
    # The floor keeps a variance of zero from setting the range of all that follows.
    low = emit("RSQRT", emit("MAXIMUM", share, literal(FLOOR)))
    return [*steps, root.replace(kernel="MUL", inputs=(high, low))]
