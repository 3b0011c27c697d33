"""Kernels of two operands: sums, products, quotients and extremes."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Pattern
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.ops import Operand, Tensor
from quantize.kernels import linear, signs
from quantize.kernels.builder import Builder, Claim, lowers, recognises, shape_of
from quantize.kernels.table import ONLY_8, Clipping, RangeRule, row

# Past 64, a sum can wrap round in the built-in kernel's 16-bit lanes.
_SUM = {"fuses": True, "combines": "sum", "ratios": (2.0**-10, 64.0)}
row(
    "ADD",
    tf.add,
    (2, 3),
    options="Add",
    version=lambda op: 4 * op.reads("int64"),
    elementwise=True,
    clipping=Clipping.TOLERATED,
    **_SUM,
)
row(
    "SUB",
    tf.subtract,
    (2, 5),
    options="Sub",
    version=lambda op: 4 if op.reads("int64") else 3 * (op.rank > 4),
    elementwise=True,
    clipping=Clipping.TOLERATED,
    **_SUM,
)


def _mul_version(op: Any) -> int:
    if not op.outputs[0].is_quantized:
        return 5 * op.reads("int64")
    return 3 * bool(op.inputs[0].scale[0] * op.inputs[1].scale[0] >= op.outputs[0].scale[0])


row(
    "MUL",
    tf.multiply,
    (2, 4),
    options="Mul",
    fuses=True,
    combines="product",
    ratios=(2.0**-16, 256.0),
    version=_mul_version,
    elementwise=True,
    clipping=Clipping.TOLERATED,
)
row(
    "SQUARED_DIFFERENCE",
    tf.math.squared_difference,
    (2, 2),
    bits=ONLY_8,
    elementwise=True,
)
_EXTREME = {"rule": RangeRule.SHARED, "version": lambda op: 3 * (op.rank > 4)}
row("MAXIMUM", tf.maximum, (2, 4), covers="Maximum", elementwise=True, **_EXTREME)
row("MINIMUM", tf.minimum, (2, 4), covers="Minimum", elementwise=True, **_EXTREME)
# These two are for indices: they have no quantized form.
row("FLOOR_DIV", tf.math.floordiv, (1, 1), elementwise=True)
row("FLOOR_MOD", tf.math.floormod, (1, 1), elementwise=True)


def _binary(b: Builder, node: Node, kernel: str, x: Operand, y: Operand) -> Tensor:
    return b.like(node, kernel, x, y, activation=b.fuse_activation())


@lowers("Add|AddV2|Sub|Mul|MulNoNan|BiasAdd|BiasAddV1")
def _add_or_multiply(node: Node, b: Builder) -> Tensor:
    if (folded := linear.scale_and_shift(node, b)) is not None:
        return folded
    x, y = b.operands(node.inputs)
    rank = len(shape_of(node.output()))
    if node.op == "BiasAdd" and (axis := affine.channel_axis(node, rank)) != -1:
        sizes = [-1] + [1] * (-axis - 1)
        y = b.reshape(y, sizes) if isinstance(y, Tensor) else call("reshape", y, sizes)
    return _binary(b, node, {"Sub": "SUB", "Mul": "MUL"}.get(node.op[:3], "ADD"), x, y)


@lowers("AddN")
def _add_many(node: Node, b: Builder) -> Tensor:
    first, *rest = sorted(b.operands(node.inputs), key=lambda x: isinstance(x, Expr))
    assert isinstance(first, Tensor)
    return functools.reduce(lambda total, x: b.emit("ADD", total, x), rest, first)


@lowers("Neg")
def _negate(node: Node, b: Builder) -> Tensor:
    """LiteRT's NEG ignores the zero point."""
    x = b.tensor(node.inputs[0])
    return _binary(b, node, "MUL", x, literal(-1, x.dtype))


@lowers("Square")
def _square(node: Node, b: Builder) -> Tensor:
    return b.emit("MUL", *[b.tensor(node.inputs[0])] * 2)


@lowers("SquaredDifference")
def _squared_difference(node: Node, b: Builder) -> Tensor:
    # A variance needs 16 bits, which the single kernel lacks.
    is_variance = any(reader.op in ("Mean", "Sum") for reader in b.region.readers(node.output()))
    if b.has("SQUARED_DIFFERENCE") and not is_variance:
        return b.like(node, "SQUARED_DIFFERENCE", *b.operands(node.inputs))
    difference = b.like(node, "SUB", *b.operands(node.inputs))
    return b.emit("MUL", difference, difference)


def _inverse_factors(b: Builder, value: Value) -> list[Tensor]:
    """Returns tensors whose product is 1 / value. LiteRT's DIV stops the program at a zero.

    Each spans only the square root of the inverse's range, so they are applied one by one.
    """
    x = b.tensor(value)
    if signs.is_never_negative(value.node, signs.OF_DIVISORS):
        return [b.emit("RSQRT", x)] * 2
    root = b.emit("RSQRT", b.emit("ABS", x))
    sign = b.emit("MUL", b.emit("MUL", x, root), root)
    return [root, b.emit("MUL", sign, root)]


@lowers("Reciprocal|Inv")
def _reciprocal(node: Node, b: Builder) -> Tensor:
    return b.emit("MUL", *_inverse_factors(b, node.inputs[0]))


_BY_ROOT = Pattern("RealDiv|Div", "x", Pattern("Sqrt", "square"))


@recognises("RealDiv|Div")
def _divide_by_root(root: Node, b: Builder) -> Claim | None:
    match = _BY_ROOT.match(root)
    if match is None or b.region.is_static(match["square"]):
        return None

    def lower(node: Node, b: Builder) -> Tensor:
        factor = b.emit("RSQRT", b.tensor(match["square"]))
        return _binary(b, node, "MUL", b.operand(match["x"]), factor)

    return Claim(match.nodes, lower)


@lowers("RealDiv|Div|DivNoNan")
def _divide(node: Node, b: Builder) -> Tensor:
    if not b.tensor(node.output()).is_real:
        raise Declined("it divides integers")
    if (folded := linear.scale_and_shift(node, b)) is not None:
        return folded
    x, y = b.operands(node.inputs)
    if isinstance(y, Tensor):
        first, second = _inverse_factors(b, node.inputs[1])
        return _binary(b, node, "MUL", b.like(node, "MUL", x, first), second)
    is_guarded = node.op == "DivNoNan"
    factor = call("SelectV2", call("Greater", call("Abs", y), 0.0), 1.0 / y, 0.0)
    return _binary(b, node, "MUL", x, factor if is_guarded else 1.0 / y)


@lowers("FloorDiv|FloorMod")
def _floor_divide(node: Node, b: Builder) -> Tensor:
    if node.output().dtype != tf.int32:
        raise Declined("LiteRT has it for int32 and float only")
    kernel = "FLOOR_DIV" if node.op == "FloorDiv" else "FLOOR_MOD"
    return b.like(node, kernel, *b.operands(node.inputs))


@lowers("ClipByValue")
def _clip(node: Node, b: Builder) -> Tensor:
    x, low, high = b.operands(node.inputs)
    return b.like(node, "MAXIMUM", b.like(node, "MINIMUM", x, high), low)
