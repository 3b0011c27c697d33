"""Keeps a norm at 8 bits where the samples show that its statistics need no more.

LiteRT runs 16-bit arithmetic outside XNNPACK, twenty or more times slower.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from quantize.ir.expressions import Expr, literal
from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Operand, Tensor
from quantize.passes.precision.priors import is_square

# The greatest variance over the least. At this ratio, rounding the variance harms the faintest
# row less than the rounding of its own values has.
NARROW = 32
# The same for the greatest square, where squares are rounded before they are added.
NARROW_SQUARES = 256
# For rows unlike the samples': a clipped statistic would spoil the whole row.
HEADROOM = 1.25


class _Norm(NamedTuple):
    """y = x * rsqrt(squares(x) + epsilon) * factor."""

    squares: Op
    padding: Op
    root: Op
    factor: Op | None  # Only a sum of squares has one; a mean has none.
    product: Op


def _find(graph: LoweredGraph, root: Op) -> _Norm | None:
    def source(op: Op | None) -> Op | None:
        before = graph.before(op) if op and len(op.tensors) == 1 else []
        return before[0] if before and graph.after(before[0]) == [op] else None

    def reader(op: Op) -> Op | None:
        after = graph.after(op)
        is_product = len(after) == 1 and after[0].kernel == "MUL"
        return after[0] if is_product and op.outputs[0] not in graph.outputs else None

    padding = source(root)
    total = source(padding)
    squares = source(total) if total and total.kernel == "MEAN" else total
    if not (padding and padding.kernel == "ADD" and squares and is_square(squares)):
        return None
    factor = reader(root) if squares is total else None
    product = reader(factor or root)
    is_whole = product and product.nodes == squares.nodes and squares.inputs[0] in product.inputs
    return _Norm(squares, padding, root, factor, product) if product and is_whole else None


def narrow_norms(lowered: LoweredGraph, spans: Mapping[str, float]) -> LoweredGraph:
    """Marks the roots that 8 bits hold. If the ops have changed, observe the result anew."""
    graph = lowered
    narrow: list[Op] = []
    changes: dict[Op, list[Op]] = {}
    for op in lowered.ops:
        if op.kernel != "RSQRT" or not (norm := _find(graph, op)):
            continue
        square, most, root = (
            spans.get(t.name, 0.0) for t in (*norm.squares.outputs, *op.tensors, *op.outputs)
        )
        ratio = most * root**2
        if 0 < ratio <= NARROW and (norm.factor or square * root**2 <= NARROW_SQUARES):
            narrow.append(op)
        elif NARROW < ratio <= NARROW**2 and norm.factor:
            changes.update({old: [] for old in norm if old})
            changes[norm.product] = _in_two_passes(norm, most / math.sqrt(ratio))
            narrow += [new for new in changes[norm.product] if new.kernel == "RSQRT"]
    narrow_roots = tuple(op.outputs[0].name for op in narrow)
    return dataclasses.replace(lowered.replaced(changes), narrow_roots=narrow_roots)


def statistics(lowered: LoweredGraph) -> list[Tensor]:
    """Returns the narrow roots, with the sums before them and the factors after them."""
    if not lowered.narrow_roots:
        return []
    graph, narrow = lowered, set(lowered.narrow_roots)
    roots = [op for op in lowered.ops if op.outputs[0].name in narrow]

    def beside(op: Op) -> list[Op]:
        others = (*graph.before(op), *graph.after(op))
        return [
            other
            for other in others
            if other.nodes == op.nodes and other.outputs[0].shape == op.outputs[0].shape
        ]

    return [op.outputs[0] for op in closure(roots, beside)]


def _in_two_passes(norm: _Norm, knee: float) -> list[Op]:
    """Normalises roughly, with `knee` for an epsilon, and then normalises the result.

    Each pass sees the square root of the variances' ratio. The second measures the first one's
    result, so it makes up for its rounding too.
    """
    assert norm.factor
    (epsilon,), (factor,) = norm.padding.expressions, norm.factor.expressions
    ops: list[Op] = []

    def again(op: Op, *inputs: Operand) -> Tensor:
        (y,) = op.outputs
        y = y.derived(f"pass{len(ops)}")
        ops.append(op.replace(inputs=inputs, outputs=(y,)))
        return y

    def root_of(x: Operand, padding: Expr) -> Tensor:
        return again(norm.root, again(norm.padding, again(norm.squares, x, x), padding))

    x = norm.squares.inputs[0]
    rough = again(norm.product, x, root_of(x, literal(knee)))
    # With these, the two roots multiply to exactly the one that they replace.
    rest = literal(knee) - epsilon
    root = again(norm.factor, root_of(rough, epsilon / rest), factor * (rest / knee) ** -0.5)
    return [*ops, norm.product.replace(inputs=(rough, root))]
