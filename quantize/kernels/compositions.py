"""TensorFlow ops that have no integer kernel of their own, but are a few of the others."""

from __future__ import annotations

import functools
import math

import numpy as np

from graph_transforms.graph import Node
from graph_transforms.patterns import Pattern
from quantize.kernels import layout, linear
from quantize.kernels.builder import (
    Builder,
    Claim,
    Declined,
    constant,
    known,
    lowers,
    recognises,
    shape_of,
)
from quantize.kernels.expressions import Expr, call, literal
from quantize.kernels.logic import select
from quantize.kernels.reduction import reduce
from quantize.kernels.steps import Tensor

_GUARDED_PEAK = Pattern(
    "Select|SelectV2", Pattern("IsFinite", Pattern("Max", name="peak"), name="test"), "peak", "else"
)


@recognises("Select|SelectV2")
def _guarded_peak(root: Node, b: Builder) -> Claim | None:
    """Log-sum-exp tests its maximum for infinity, which no code stands for."""
    if (match := _GUARDED_PEAK.match(root)) is None:
        return None
    return Claim([match["test"].node, root], lambda _, b: b.tensor(match["peak"]))


def _places(count: int) -> Expr:
    return literal(range(count))


@lowers("MatrixBandPart")
def _band(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    rows, columns = known(*x.shape[-2:])
    below, above = (constant(value, "band").item() for value in node.inputs[1:])
    depth = call("reshape", _places(rows), [-1, 1]) - _places(columns)
    is_inside = call(
        "LogicalAnd",
        call("LessEqual", depth, rows if below < 0 else below),
        call("LessEqual", -depth, columns if above < 0 else above),
    )
    if x.dtype == "bool":
        return b.emit("LOGICAL_AND", x, is_inside)
    return select(b, node, is_inside, x, literal(0, x.dtype))


@lowers("MatrixDiagPart|MatrixDiagPartV2|MatrixDiagPartV3")
def _diagonal(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    if len(node.inputs) > 1 and np.any(constant(node.inputs[1], "offset")):
        raise Declined("only the main diagonal has an integer form")
    rows, columns = known(*x.shape[-2:])
    # Ethos-U takes no stride along the last axis.
    flat = b.reshape(x, [*b.sizes(x)[:-2], rows * columns, 1])
    last = (min(rows, columns) - 1) * (columns + 1)
    y = layout.slice_axis(b, flat, x.rank - 2, range(0, last + 1, columns + 1))
    return b.reshape(y, b.sizes(y)[:-1])


@lowers("Cumprod")
def _running_product(node: Node, b: Builder) -> Tensor:
    """Each round multiplies by the products that end twice as far back."""
    x = b.tensor(node.inputs[0])
    axis = constant(node.inputs[1], "axis").item() % x.rank
    (count,) = known(x.shape[axis])

    def delayed(x: Tensor, by: int) -> Tensor:
        is_reverse = node.attr("reverse")
        pair = [0, by] if is_reverse else [by, 0]
        amounts = literal([pair if i == axis else [0, 0] for i in range(x.rank)])
        kept = layout.slice_axis(b, x, axis, range(by, count) if is_reverse else range(count - by))
        return b.emit("PADV2", kept, amounts, literal(1, x.dtype), shape=x.shape)

    x = delayed(x, 1) if node.attr("exclusive") else x
    for level in range((count - 1).bit_length()):
        x = b.emit("MUL", x, delayed(x, 2**level))
    return x


@lowers("UnsortedSegmentSum|SegmentSum")
def _segment_sum(node: Node, b: Builder) -> Tensor:
    """With fixed segments, as in a graph network, it is a product with ones and zeros."""
    x, segments = b.tensor(node.inputs[0]), node.inputs[1]
    if not x.is_real or len(shape_of(segments)) != 1:
        raise Declined("only real rows, with one segment each, can be summed")
    (count,) = known(shape_of(node.output())[0])
    column = call("reshape", b.index(segments, "list of segments"), [-1, 1])
    members = call("float32", call("Equal", column, _places(count)))
    y = linear.dense(b, b.move_axis(x, 0, -1), members, count, linear.Epilogue())
    return b.move_axis(y, -1, 0)


@lowers("ReverseSequence")
def _reverse_sequence(node: Node, b: Builder) -> Tensor:
    x, lengths = b.tensor(node.inputs[0]), b.tensor(node.inputs[1])
    front = [node.attr("batch_dim") % x.rank, node.attr("seq_dim") % x.rank]
    order = [*front, *(axis for axis in range(x.rank) if axis not in front)]
    x = b.transpose(x, order)
    (count,) = known(x.shape[1])
    if lengths.dtype != "int32":
        lengths = b.emit("CAST", lengths, dtype="int32", to="int32")
    # Step t is read from length - 1 - t, or stays where it is once that is negative.
    places, shape = _places(count), x.shape[:2]
    mirrored = b.emit("SUB", layout.expand_dims(b, lengths, 1), places + 1, shape=shape)
    is_inside = b.emit("MINIMUM", b.emit("ADD", mirrored, literal(1)), literal(1))
    move = b.emit("MUL", b.emit("MAXIMUM", is_inside, literal(0)), b.emit("SUB", mirrored, places))
    y = b.emit("GATHER", x, b.emit("ADD", move, places), axis=1, batch_dims=1)
    return b.transpose(y, np.argsort(order).tolist())


@lowers("Bucketize")
def _bucketize(node: Node, b: Builder) -> Tensor:
    x, boundaries = b.tensor(node.inputs[0]), node.attr("boundaries")
    if not boundaries:
        raise Declined("it has no boundaries")
    edges = literal(boundaries if x.is_real else list(map(math.ceil, boundaries)), x.dtype)
    shape = (*x.shape, len(boundaries))
    column = layout.expand_dims(b, x, x.rank)
    is_past = b.emit("GREATER_EQUAL", column, edges, shape=shape, dtype="bool")
    ones = b.emit("CAST", is_past, dtype="int32", to="int32")
    if b.target == "litert":
        return reduce(b, "SUM", ones, [-1])
    # The small targets sum quantized values only.
    rows = b.reshape(ones, [-1, len(boundaries)])
    parts = [layout.slice_axis(b, rows, 1, range(i, i + 1)) for i in range(len(boundaries))]
    return b.reshape(functools.reduce(functools.partial(b.emit, "ADD"), parts), b.sizes(x))


@lowers("AdjustContrastv2")
def _adjust_contrast(node: Node, b: Builder) -> Tensor:
    x, factor = b.tensor(node.inputs[0]), b.static(node.inputs[1], "factor")
    mean = reduce(b, "MEAN", x, [-3, -2], keep_dims=True)
    return b.emit("ADD", b.emit("MUL", x, factor), b.emit("MUL", mean, 1.0 + -factor))
