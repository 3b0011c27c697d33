"""Keeps a norm at 8 bits where the samples show that its statistics need no more.

LiteRT runs 16-bit arithmetic outside XNNPACK, twenty or more times slower.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from quantize.kernels.expressions import Expr, literal
from quantize.kernels.steps import Operand, Step, Tensor
from quantize.planning.cover import Cover, replaced
from quantize.planning.sensitive import Flow, closure, is_square

# The greatest variance over the least. At this ratio, rounding the variance harms the faintest
# row less than the rounding of its own values has.
NARROW = 32
# The same for the greatest square, where squares are rounded before they are added.
NARROW_SQUARES = 256
# For rows unlike the samples': a clipped statistic would spoil the whole row.
HEADROOM = 1.25


class _Norm(NamedTuple):
    """y = x * rsqrt(squares(x) + epsilon) * factor."""

    squares: Step
    padding: Step
    root: Step
    factor: Step | None  # Only a sum of squares has one; a mean has none.
    product: Step


def _find(flow: Flow, root: Step) -> _Norm | None:
    def source(step: Step | None) -> Step | None:
        before = flow.before(step) if step and len(step.tensors) == 1 else []
        return before[0] if before and flow.after(before[0]) == [step] else None

    def reader(step: Step) -> Step | None:
        after = flow.after(step)
        is_product = len(after) == 1 and after[0].kernel == "MUL"
        return after[0] if is_product and step.outputs[0] not in flow.cover.outputs else None

    padding = source(root)
    total = source(padding)
    squares = source(total) if total and total.kernel == "MEAN" else total
    if not (padding and padding.kernel == "ADD" and squares and is_square(squares)):
        return None
    factor = reader(root) if squares is total else None
    product = reader(factor or root)
    is_whole = product and product.nodes == squares.nodes and squares.inputs[0] in product.inputs
    return _Norm(squares, padding, root, factor, product) if product and is_whole else None


def narrow_norms(cover: Cover, spans: Mapping[str, float]) -> Cover:
    """Marks the roots that 8 bits hold. If the steps have changed, observe the result anew."""
    flow = Flow(cover)
    narrow: list[Step] = []
    changes: dict[Step, list[Step]] = {}
    for step in cover.steps:
        if step.kernel != "RSQRT" or not (norm := _find(flow, step)):
            continue
        square, most, root = (
            spans.get(t.name, 0.0) for t in (*norm.squares.outputs, *step.tensors, *step.outputs)
        )
        ratio = most * root**2
        if 0 < ratio <= NARROW and (norm.factor or square * root**2 <= NARROW_SQUARES):
            narrow.append(step)
        elif NARROW < ratio <= NARROW**2 and norm.factor:
            changes.update({old: [] for old in norm if old})
            changes[norm.product] = _in_two_passes(norm, most / math.sqrt(ratio))
            narrow += [new for new in changes[norm.product] if new.kernel == "RSQRT"]
    narrow_roots = tuple(step.outputs[0].name for step in narrow)
    return dataclasses.replace(replaced(cover, changes), narrow_roots=narrow_roots)


def statistics(cover: Cover) -> list[Tensor]:
    """Returns the narrow roots, with the sums before them and the factors after them."""
    if not cover.narrow_roots:
        return []
    flow, narrow = Flow(cover), set(cover.narrow_roots)
    roots = [step for step in cover.steps if step.outputs[0].name in narrow]

    def beside(step: Step) -> list[Step]:
        others = (*flow.before(step), *flow.after(step))
        return [
            other
            for other in others
            if other.nodes == step.nodes and other.outputs[0].shape == step.outputs[0].shape
        ]

    return [step.outputs[0] for step in closure(roots, beside)]


def _in_two_passes(norm: _Norm, knee: float) -> list[Step]:
    """Normalises roughly, with `knee` for an epsilon, and then normalises the result.

    Each pass sees the square root of the variances' ratio. The second measures the first one's
    result, so it makes up for its rounding too.
    """
    assert norm.factor
    (epsilon,), (factor,) = norm.padding.expressions, norm.factor.expressions
    steps: list[Step] = []

    def again(step: Step, *inputs: Operand) -> Tensor:
        (y,) = step.outputs
        y = dataclasses.replace(y, name=f"{y.name}#pass{len(steps)}")
        steps.append(step.replace(inputs=inputs, outputs=(y,)))
        return y

    def root_of(x: Operand, padding: Expr) -> Tensor:
        return again(norm.root, again(norm.padding, again(norm.squares, x, x), padding))

    x = norm.squares.inputs[0]
    rough = again(norm.product, x, root_of(x, literal(knee)))
    # With these, the two roots multiply to exactly the one that they replace.
    rest = literal(knee) - epsilon
    root = again(norm.factor, root_of(rough, epsilon / rest), factor * (rest / knee) ** -0.5)
    return [*steps, norm.product.replace(inputs=(rough, root))]
