"""TensorFlow ops that have no integer kernel of their own, but are a few of the others."""

from __future__ import annotations

import itertools
import math

import numpy as np

from graph_transforms.graph import Node
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.ops import Tensor
from quantize.kernels import layout, linear
from quantize.kernels.builder import Builder, constant, known, lowers, shape_of
from quantize.kernels.convolution import same_padding
from quantize.kernels.logic import matches, select
from quantize.kernels.reduction import reduce


def _places(count: int) -> Expr:
    return literal(range(count))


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
    """It is a product with ones and zeros, which are weights if the segments are fixed."""
    x, segments = b.tensor(node.inputs[0]), node.inputs[1]
    if not x.is_real or len(shape_of(segments)) != 1:
        raise Declined("only real rows, with one segment each, can be summed")
    (count,) = known(shape_of(node.output())[0])
    if not b.region.is_static(segments):
        is_member = matches(b, b.tensor(segments), count)
        ones = b.emit("SELECT_V2", is_member, literal(1.0), literal(0.0), dtype="float32")
        rest = known(*x.shape[1:])
        rows = b.reshape(x, [-1, math.prod(rest)])
        y = linear.batch_matmul(b, ones, rows, (count, math.prod(rest)), adj_x=True)
        return b.reshape(y, [count, *rest])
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


@lowers("AdjustContrastv2")
def _adjust_contrast(node: Node, b: Builder) -> Tensor:
    x, factor = b.tensor(node.inputs[0]), b.static(node.inputs[1], "factor")
    mean = reduce(b, "MEAN", x, [-3, -2], keep_dims=True)
    return b.emit("ADD", b.emit("MUL", x, factor), b.emit("MUL", mean, 1.0 + -factor))


@lowers("Fill")
def _fill(node: Node, b: Builder) -> Tensor:
    x = b.reshape(b.tensor(node.inputs[1]), [1] * len(shape_of(node.output())))
    return b.like(node, "BROADCAST_TO", x, b.index(node.inputs[0], "shape"))


@lowers("Dilation2D")
def _dilation(node: Node, b: Builder) -> Tensor:
    """The largest of the shifted images, each raised by its entry of the filter."""
    x, heights = b.tensor(node.inputs[0]), b.static(node.inputs[1], "filter")
    window, shape = known(*shape_of(node.inputs[1])[:2]), shape_of(node.output())
    strides, rates, padding = (
        node.attr("strides")[1:3],
        node.attr("rates")[1:3],
        node.attr("padding"),
    )
    array = node.inputs[1].constant
    if array is not None and (array == array[0, 0]).all() and max(rates) == 1:
        y = b.like(
            node,
            "MAX_POOL_2D",
            x,
            padding=padding,
            filter_height=window[0],
            filter_width=window[1],
            stride_h=strides[0],
            stride_w=strides[1],
        )
        return b.emit("ADD", y, literal(array[0, 0])) if array.any() else y
    sizes, counts = known(*x.shape[1:3]), known(*shape[1:3])
    reach = [(n - 1) * rate + 1 for n, rate in zip(window, rates)]
    amounts = list(map(same_padding, sizes, reach, strides)) if padding == "SAME" else [[0, 0]] * 2
    padded = layout.pad(b, x, [[0, 0], *amounts, [0, 0]])

    def places(tap: tuple[int, ...], axis: int) -> range:
        start = tap[axis] * rates[axis]
        return range(start, start + (counts[axis] - 1) * strides[axis] + 1, strides[axis])

    def inside(tap: tuple[int, ...], axis: int) -> list[bool]:
        return [0 <= place - amounts[axis][0] < sizes[axis] for place in places(tap, axis)]

    def is_whole(tap: tuple[int, ...]) -> bool:
        return all(inside(tap, 0) + inside(tap, 1))

    def raised(tap: tuple[int, ...]) -> Tensor:
        rows = layout.slice_axis(b, padded, 1, places(tap, 0))
        height = call("gather", call("gather", heights, tap[0]), tap[1])
        return b.emit("ADD", layout.slice_axis(b, rows, 2, places(tap, 1)), height)

    first, *rest = sorted(itertools.product(*map(range, window)), key=is_whole, reverse=True)
    if not is_whole(first):
        raise Declined("every entry of its filter reaches the padding")
    y = raised(first)
    for tap in rest:
        larger = b.emit("MAXIMUM", y, raised(tap))
        if not is_whole(tap):  # Padding stands for minus infinity, which has no code.
            rows, columns = (literal(inside(tap, axis)) for axis in (0, 1))
            rows, columns = call("reshape", rows, [-1, 1, 1]), call("reshape", columns, [-1, 1])
            larger = select(b, node, call("LogicalAnd", rows, columns), larger, y)
        y = larger
    return y
