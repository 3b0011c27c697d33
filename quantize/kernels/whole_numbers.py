"""Real values that are rounded to indices, and sums of indices where a target has none."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.graph import Node
from quantize.ir.ops import Tensor
from quantize.kernels import layout
from quantize.kernels.builder import Builder, Claim, constant, known, recognises

# What makes rounding to the nearest of each. A half would leave a whole number on a tie.
ROUNDINGS = {"Floor": -0.49, "Ceil": 0.49, "Round": 0.0, "Rint": 0.0}


def _makes_indices(node: Node) -> bool:
    return node.op == "Cast" and node.attr("DstT") in (tf.int32, tf.int64)


def rounds_to_indices(node: Node, b: Builder) -> bool:
    is_rounding = node.op in ROUNDINGS and b.bits <= 16 and b.region.position(node) >= 0
    return is_rounding and any(map(_makes_indices, b.region.readers(node.output())))


@recognises("|".join(ROUNDINGS))
def _rounding(root: Node, b: Builder) -> Claim | None:
    """The index and the fraction beside it come from one tensor, whose codes are whole numbers. So
    where rounding picks the next index, the fraction makes up for it."""

    def lower(node: Node, b: Builder) -> Tensor:
        x, shift = b.tensor(node.inputs[0]), ROUNDINGS[node.op]
        return b.emit("FROM_INTEGER", b.emit("ADD", x, shift) if shift else x)

    return Claim([root], lower) if rounds_to_indices(root, b) else None


@recognises("Cast")
def _cast_of_rounding(root: Node, b: Builder) -> Claim | None:
    def lower(node: Node, b: Builder) -> Tensor:
        dtype = node.attr("DstT").name if b.target.has_int64 else "int32"
        return b.emit("CAST", b.tensor(node.inputs[0]), dtype=dtype, to=dtype)

    is_index = rounds_to_indices(root.inputs[0].node, b)
    return Claim([root], lower) if is_index and _makes_indices(root) else None


def _padded(b: Builder, x: Tensor, axis: int, amounts: list[int]) -> Tensor:
    return layout.pad(b, x, [amounts if i == axis else [0, 0] for i in range(x.rank)])


def _sum_by_halves(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    axes = sorted({axis % x.rank for axis in constant(node.inputs[1], "axis").ravel().tolist()})
    for axis in axes:
        while (count := known(x.shape[axis])[0]) > 1:
            x, half = _padded(b, x, axis, [0, count % 2]), (count + 1) // 2
            x = b.emit(
                "ADD", *(layout.slice_axis(b, x, axis, range(i, i + half)) for i in (0, half))
            )
    kept = [size for axis, size in enumerate(b.sizes(x)) if axis not in axes]
    return x if node.attr("keep_dims") else b.reshape(x, kept)


def _running_sum(node: Node, b: Builder) -> Tensor:
    """Each round adds the sums that end twice as far back."""
    x = b.tensor(node.inputs[0])
    axis = constant(node.inputs[1], "axis").item() % x.rank
    (count,) = known(x.shape[axis])

    def delayed(x: Tensor, by: int) -> Tensor:
        if node.attr("reverse"):
            return layout.slice_axis(b, _padded(b, x, axis, [0, by]), axis, range(by, by + count))
        return layout.slice_axis(b, _padded(b, x, axis, [by, 0]), axis, range(count))

    x = delayed(x, 1) if node.attr("exclusive") else x
    for level in range((count - 1).bit_length()):
        x = b.emit("ADD", x, delayed(x, 2**level))
    return x


@recognises("Sum|Cumsum")
def _sum_of_indices(root: Node, b: Builder) -> Claim | None:
    is_lacking = b.target.lacks("SUM", "int32") and root.output().dtype == tf.int32
    return (
        Claim([root], _sum_by_halves if root.op == "Sum" else _running_sum) if is_lacking else None
    )
