"""Ops that make or count indices: buckets, encodings, and arithmetic that int64 lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from graph_transforms.graph import Node, Value
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.ops import Tensor
from quantize.kernels import layout
from quantize.kernels.builder import (
    LOWERINGS,
    Builder,
    Claim,
    constant,
    known,
    lowers,
    recognises,
    shape_of,
)
from quantize.kernels.logic import MOVES, matches
from quantize.kernels.reduction import reduce


def _count_last(b: Builder, mask: Tensor) -> Tensor:
    ones = b.emit("CAST", mask, dtype="int32", to="int32")
    if not b.target.lacks("SUM", "int32"):
        return reduce(b, "SUM", ones, [-1])
    # The small targets sum quantized values only.
    (count,) = known(mask.shape[-1])
    rows = b.reshape(ones, [-1, count])
    parts = [layout.slice_axis(b, rows, 1, range(i, i + 1)) for i in range(count)]
    return b.reshape(functools.reduce(functools.partial(b.emit, "ADD"), parts), b.sizes(mask)[:-1])


def _as_declared(b: Builder, node: Node, y: Tensor) -> Tensor:
    is_wide = node.output().dtype == "int64" and b.target.has_int64
    return b.emit("CAST", y, dtype="int64", to="int64") if is_wide else y


def _edges_passed(b: Builder, kernel: str, x: Tensor, edges: Expr, count: int) -> Tensor:
    column = layout.expand_dims(b, x, x.rank)
    return _count_last(b, b.emit(kernel, column, edges, shape=(*x.shape, count), dtype="bool"))


@lowers("Bucketize")
def _bucketize(node: Node, b: Builder) -> Tensor:
    x, boundaries = b.tensor(node.inputs[0]), node.attr("boundaries")
    if not boundaries:
        raise Declined("it has no boundaries")
    edges = literal(boundaries if x.is_real else list(map(math.ceil, boundaries)), x.dtype)
    return _edges_passed(b, "GREATER_EQUAL", x, edges, len(boundaries))


@lowers("LowerBound|UpperBound")
def _search_sorted(node: Node, b: Builder) -> Tensor:
    x, (count,) = b.tensor(node.inputs[1]), known(shape_of(node.inputs[0])[-1])
    edges = call("reshape", b.static(node.inputs[0], "sorted list"), [-1, 1, count])
    edges = call("int32", edges) if x.dtype == "int32" else edges
    kernel = "GREATER" if node.op == "LowerBound" else "GREATER_EQUAL"
    return _as_declared(b, node, _edges_passed(b, kernel, x, edges, count))


@lowers("DenseBincount")
def _bincount(node: Node, b: Builder) -> Tensor:
    x, weights = b.tensor(node.inputs[0]), node.inputs[2]
    (count,) = known(shape_of(node.output())[-1])
    is_in = matches(b, x, count)
    dtype = "float32" if node.output().dtype == "float32" else "int32"
    if 0 not in shape_of(weights):
        if dtype != "float32":
            raise Declined("its weights are integers")
        column = layout.expand_dims(b, b.tensor(weights), x.rank)
        return reduce(b, "SUM", b.emit("SELECT_V2", is_in, column, literal(0.0), dtype=dtype), [-2])
    if dtype == "int32":
        if node.attr("binary_output"):
            y = b.emit("CAST", reduce(b, "REDUCE_ANY", is_in, [-2]), dtype=dtype, to=dtype)
        else:
            y = _count_last(b, b.move_axis(is_in, -2, -1))
        return _as_declared(b, node, y)
    ones = b.emit("SELECT_V2", is_in, literal(1.0), literal(0.0), dtype=dtype)
    return reduce(b, "REDUCE_MAX" if node.attr("binary_output") else "SUM", ones, [-2])


def _fits_int32(value: Value) -> bool:
    """Says whether int64 values are positions in a tensor, or were narrower before."""
    node = value.node
    while node.op in MOVES or node.op in ("FloorDiv", "FloorMod"):
        node = node.inputs[0].node
    is_widened = node.op == "Cast" and node.attr("SrcT").size <= 4 and node.attr("SrcT").is_integer
    return is_widened or node.op in ("ArgMax", "ArgMin")


@recognises("FloorDiv|FloorMod")
def _wide_division(root: Node, b: Builder) -> Claim | None:
    return Claim([root], _divide_int64) if root.output().dtype == "int64" else None


def _divide_int64(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    kernel = "FLOOR_DIV" if node.op == "FloorDiv" else "FLOOR_MOD"
    if kernel == "FLOOR_MOD" or x.dtype == "int32":
        return b.emit(kernel, *b.operands(node.inputs), shape=shape_of(node.output()))
    if not _fits_int32(node.inputs[0]) or abs(constant(node.inputs[1], "divisor")).max() >= 2**31:
        raise Declined("LiteRT does not divide int64; cast to int32 first")
    narrow = b.emit("CAST", x, dtype="int32", to="int32")
    divisor = b.index(node.inputs[1], "divisor")
    return _as_declared(b, node, b.emit(kernel, narrow, divisor, shape=shape_of(node.output())))


def _clipped(b: Builder, x: Tensor, limit: int) -> Tensor:
    below = b.emit("MINIMUM", x, literal(limit, x.dtype))
    return b.emit("MAXIMUM", below, literal(-limit, x.dtype))


def _integer_form(node: Node, b: Builder) -> Tensor | Sequence[Tensor]:
    x = b.tensor(node.inputs[0])
    if node.op == "Sign":  # Older scripts mask padding with the sign of the token ids.
        return _clipped(b, x, 1)
    if node.op == "Relu":
        return b.emit("MAXIMUM", x, literal(0, x.dtype))
    if x.dtype == "int32":  # A small target holds it so.
        return LOWERINGS[node.op](node, b)
    if node.op == "Abs":
        return b.emit("MAXIMUM", x, b.emit("MUL", x, literal(-1, x.dtype)))
    if node.op == "Unpack":
        axis = node.attr("axis") % x.rank
        parts = (layout.slice_axis(b, x, axis, range(i, i + 1)) for i in range(node.attr("num")))
        return [layout.squeeze(b, part, [axis]) for part in parts]
    narrow = b.emit("CAST", _clipped(b, x, 2**31 - 1), dtype="int32", to="int32")
    b.stand_ins[node.inputs[0]] = narrow
    return LOWERINGS[node.op](node, b)


@recognises("Sign|Relu|Abs|Unpack|ArgMax|ArgMin")
def _lacking_for_ids(root: Node, b: Builder) -> Claim | None:
    """LiteRT has the first two for no integers, and the others not for int64."""
    types = ("int32", "int64") if root.op in ("Sign", "Relu") else ("int64",)
    return Claim([root], _integer_form) if root.inputs[0].dtype in types else None
