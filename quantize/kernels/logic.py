"""Kernels for masks and indices: comparisons, selection and casts."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from graph_transforms.graph import Node, Value, reachable
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.ops import Op, Operand, Tensor
from quantize.kernels import layout
from quantize.kernels.builder import Builder, Claim, Region, constant, lowers, recognises, shape_of
from quantize.kernels.table import RangeRule, row

# With one scale for both sides, comparing their codes is exact.
_COMPARES = {"rule": RangeRule.SHARED, "elementwise": True}
row("GREATER", tf.greater, (2, 2), covers="Greater", **_COMPARES)
row("GREATER_EQUAL", tf.greater_equal, (2, 2), covers="GreaterEqual", **_COMPARES)
row("LESS", tf.less, (2, 2), covers="Less", **_COMPARES)
row("LESS_EQUAL", tf.less_equal, (2, 2), covers="LessEqual", **_COMPARES)
row("EQUAL", tf.equal, (2, 2), covers="Equal", **_COMPARES)
row("NOT_EQUAL", tf.not_equal, (2, 2), covers="NotEqual", **_COMPARES)
row("LOGICAL_AND", tf.logical_and, (1, 1), covers="LogicalAnd", elementwise=True)
row("LOGICAL_OR", tf.logical_or, (1, 1), covers="LogicalOr", elementwise=True)
row("LOGICAL_NOT", tf.logical_not, (1, 1), covers="LogicalNot", elementwise=True)
row("SELECT_V2", tf.where, (1, 1), RangeRule.SHARED, elementwise=True)


row(
    "CAST",
    lambda x, to: tf.cast(x, to),
    (1, 1),
    version=lambda op: 3 * op.reads("int8"),
    only_width=lambda planned: 16 if planned.tensors[0].is_real else None,
    elementwise=True,
)


@lowers("Select|SelectV2")
def _select(node: Node, b: Builder) -> Tensor:
    condition, *choices = b.operands(node.inputs)
    rank = len(shape_of(node.output()))
    if node.op == "Select" and len(shape_of(node.inputs[0])) == 1 < rank:
        rows = [-1] + [1] * (rank - 1)
        if isinstance(condition, Tensor):
            condition = b.reshape(condition, rows)
        else:
            condition = call("reshape", condition, rows)
    return select(b, node, condition, *choices)


def select(b: Builder, node: Node, condition: Operand, *choices: Operand) -> Tensor:
    dtype = b.tensor(node.output()).dtype
    if b.target.lacks("SELECT_V2", dtype) and isinstance(condition, Tensor):
        is_wide, dtype = dtype == "int64", "int32"
        x, y = (call(dtype, v) if isinstance(v, Expr) and is_wide else v for v in choices)
        gap = b.like(node, "SUB", x, y) if Tensor in map(type, choices) else call("Sub", x, y)
        is_chosen = b.emit("CAST", condition, dtype=dtype, to=dtype)
        if any(getattr(v, "dtype", dtype) != dtype for v in choices):
            raise Declined(f"{b.target.name} cannot choose between int64 values; use int32")
        return b.like(node, "ADD", b.like(node, "MUL", is_chosen, gap), y)
    if b.has("SELECT_V2") or isinstance(condition, Tensor):
        return b.like(node, "SELECT_V2", condition, *choices)
    # With a constant condition, products with ones and zeros select as well.
    weights = call("float32", condition), 1.0 + -call("float32", condition)
    parts: list[Operand] = [
        b.like(node, "MUL", x, weight) if isinstance(x, Tensor) else x * weight
        for x, weight in zip(choices, weights)
    ]
    return b.like(node, "ADD", *parts)


def _integer_grid(op: Op) -> tuple[float, int]:
    return (1.0, -128) if op.bits == 8 else (1.0, 0)


# Whole numbers as real values with a scale of one: bytes at 8 bits, and all else at 16.
# A real input is rounded to them.
row(
    "FROM_INTEGER",
    lambda x: tf.round(x) if x.dtype.is_floating else tf.cast(x, tf.float32),
    (1, 1),
    RangeRule.FIXED,
    fixed=_integer_grid,
    only_width=lambda op: None if op.tensors[0].dtype == "uint8" else 16,
    elementwise=True,
)


MOVES = {"Reshape", "ExpandDims", "Squeeze", "Transpose", "Slice", "StridedSlice", "Identity"}


_ALMOST_HALF = 0.49  # A half would leave a whole number on a tie.


def _holds_integers(node: Node, b: Builder) -> bool:
    """Says whether a real tensor's codes are the integers that it was cast from."""
    while node.op in MOVES or node.op == "ResizeNearestNeighbor":
        node = node.inputs[0].node
    is_cast = node.op == "Cast" and node.attr("SrcT") in (tf.int32, tf.int64)
    return is_cast and not b.tensor(node.inputs[0]).is_real


def final_readers(value: Value, region: Region) -> list[Node]:
    """Returns the nodes that read a value, past those that only move it."""

    def onward(node: Node) -> list[Node]:
        return region.readers(node.output()) if node.op in MOVES else []

    return [node for node in reachable(region.readers(value), onward) if node.op not in MOVES]


def _is_result(cast: Node, b: Builder) -> bool:
    """Says whether nothing computes with a cast's integers, so that one more or less is noise."""
    return all(reader is b.region.graph.sink for reader in final_readers(cast.output(), b.region))


def _nearest_integers(b: Builder, x: Tensor, dtype: str) -> Tensor:
    return b.emit("CAST", b.emit("FROM_INTEGER", x), dtype=dtype, to=dtype)


@recognises("Cast")
def _cast_back(root: Node, b: Builder) -> Claim | None:
    """Takes a cast to integers with the rounding before it, or with the cast that it undoes."""
    before, dtype = root.inputs[0].node, root.attr("DstT")
    if not dtype.is_integer or root.inputs[0].dtype != tf.float32:
        return None
    if before.op == "Cast" and before.attr("SrcT").is_integer:
        return Claim([before, root], lambda _, b: _cast(root, b, before.inputs[0]))
    if before.op in ("Round", "Rint") and _is_result(root, b):
        return Claim(
            [before, root],
            lambda _, b: _nearest_integers(b, b.tensor(before.inputs[0]), dtype.name),
        )
    return None


@lowers("Cast")
def _lower_cast(node: Node, b: Builder) -> Tensor:
    return _cast(node, b, node.inputs[0])


def _cast(node: Node, b: Builder, source: Value) -> Tensor:
    x, y = b.tensor(source), b.tensor(node.output())
    if y.dtype == "int64" and x.dtype != "int64" and not b.target.has_int64:
        y = dataclasses.replace(y, dtype="int32")  # As it holds all other indices.
    if x.dtype == y.dtype:
        return x
    if y.is_real:
        if x.dtype == "bool":
            return b.like(node, "SELECT_V2", x, literal(1.0), literal(0.0))
        if x.dtype != "uint8":  # The cast to 16 bits would wrap round.
            x = b.emit("MINIMUM", x, literal(32767, x.dtype))
            x = b.emit("MAXIMUM", x, literal(-32768, x.dtype))
        return b.like(node, "FROM_INTEGER", x)
    if not x.is_real or (y.dtype != "bool" and _holds_integers(source.node, b)):
        return b.emit("CAST", x, shape=y.shape, dtype=y.dtype, to=y.dtype)
    if y.dtype == "bool":
        return b.like(node, "NOT_EQUAL", x, literal(0.0))
    if not _is_result(node, b):
        raise Declined(
            "it turns real values into indices, which rounding would change; if they are ids, give "
            "them an input of their own"
        )
    # A cast cuts towards zero, which is rounding after half a step that way.
    half = b.emit("MAXIMUM", b.emit("MINIMUM", x, literal(_ALMOST_HALF)), literal(-_ALMOST_HALF))
    return _nearest_integers(b, b.emit("SUB", x, half), y.dtype)


def matches(b: Builder, x: Tensor, count: int) -> Tensor:
    """Compares indices with each of `count` classes, along a new last axis."""
    classes, shape = literal(range(count), x.dtype), (*x.shape, count)
    return b.emit("EQUAL", layout.expand_dims(b, x, x.rank), classes, shape=shape, dtype="bool")


@lowers("OneHot")
def _one_hot(node: Node, b: Builder) -> Tensor:
    indices, depth, on, off = node.inputs
    is_on = matches(b, b.tensor(indices), constant(depth, "depth").item())
    dtype = b.tensor(node.output()).dtype
    y = b.emit("SELECT_V2", is_on, *b.operands([on, off]), dtype=dtype)
    return b.move_axis(y, -1, node.attr("axis"))
