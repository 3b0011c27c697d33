"""The length of a vector of two parts, without squaring them.

A square has twice the dynamic range of its root, so at 16 bits it would lose every bin of a
spectrum that is 45 dB under the largest. The longest projection on a few directions loses none.
"""

from __future__ import annotations

import functools
import math

from graph_transforms.graph import Node, Value
from quantize.ir.builder import OpBuilder
from quantize.ir.ops import Tensor
from quantize.kernels.builder import Builder, Claim, recognises
from quantize.kernels.functions import uniform

_DIRECTIONS = 3  # In an eighth of the circle. The result is then within 0.43%.
_SUMS = ("Add", "AddV2")


def magnitude(b: OpBuilder, x: Tensor, y: Tensor | float) -> Tensor:
    """Emits sqrt(x * x + y * y), for operands of one shape."""
    sides = b.emit("ABS", x), b.emit("ABS", y) if isinstance(y, Tensor) else y
    long, short = b.emit("MAXIMUM", *sides), b.emit("MINIMUM", *sides)
    sector = math.pi / 4 / _DIRECTIONS
    gain = 2 / (1 + math.cos(sector / 2))  # It errs as much above as below.
    projections = (
        b.emit(
            "ADD",
            b.emit("MUL", long, gain * math.cos(angle)),
            b.emit("MUL", short, gain * math.sin(angle)),
        )
        for angle in ((i + 0.5) * sector for i in range(_DIRECTIONS))
    )
    return functools.reduce(functools.partial(b.emit, "MAXIMUM"), projections)


def _root_of(square: Value) -> Value | None:
    node = square.node
    is_square = (
        node.op == "Square"
        or (node.op == "Mul" and node.inputs[0] is node.inputs[1])
        or (node.op == "Pow" and uniform(node.inputs[1]) == 2)
    )
    return node.inputs[0] if is_square else None


@recognises("Sqrt")
def _length(root: Node, b: Builder) -> Claim | None:
    """Takes the root of two squares, with the constant that may keep it from zero."""
    guard = total = root.inputs[0].node
    least = uniform(guard.inputs[1]) if guard.op in (*_SUMS, "Maximum") else None
    total = guard.inputs[0].node if least is not None else total
    if b.bits > 16 or b.in_place or total.op not in _SUMS or (least or 0) < 0:
        return None
    x, y = map(_root_of, total.inputs)
    if x is None or y is None or any(map(b.region.is_static, (x, y))):
        return None
    if not x.shape == y.shape == root.output().shape:
        return None

    def lower(_: Node, b: Builder) -> Tensor:
        length = magnitude(b, b.tensor(x), b.tensor(y))
        if not least:
            return length
        if guard.op == "Maximum":
            return b.emit("MAXIMUM", length, math.sqrt(least))
        return magnitude(b, length, math.sqrt(least))

    return Claim([*(value.node for value in total.inputs), total, guard, root], lower)


@recognises("Add|AddV2|Maximum")
def _guarded_length(root: Node, b: Builder) -> Claim | None:
    """With a tiny constant after it, the root alone would pass for a function of one tensor."""
    length = root.inputs[0].node
    if length.op != "Sqrt" or (least := uniform(root.inputs[1])) is None:
        return None
    if root.output().shape != length.output().shape or (inner := _length(length, b)) is None:
        return None

    def lower(_: Node, b: Builder) -> Tensor:
        y = inner.lower(length, b)
        assert isinstance(y, Tensor)
        return b.emit("MAXIMUM" if root.op == "Maximum" else "ADD", y, least)

    return Claim([*inner.nodes, root], lower)
