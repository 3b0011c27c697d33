"""Kernels that move values without changing them: reshapes, slices, joins and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node
from quantize.ir.builder import Declined
from quantize.ir.expressions import call, literal, vector
from quantize.ir.ops import Operand, Tensor
from quantize.kernels.builder import Builder, constant, known, lowers, shape_of
from quantize.kernels.table import RangeRule, row

FOLLOWS, SHARED = RangeRule.FOLLOWS, RangeRule.SHARED

# It writes no op. With `in_place`, the graph's own nodes stay, so that dropout acts in training.
row("IDENTITY", lambda x, in_place=False: x, (1, 1), FOLLOWS, only_reshapes=True, written_as="")


@lowers("Identity|StopGradient|PreventGradient|Snapshot|CheckNumerics|EnsureShape")
def _identity(node: Node, b: Builder) -> Tensor:
    return b.emit("IDENTITY", b.tensor(node.inputs[0]), in_place=True)


@lowers("IdentityN")
def _identity_n(node: Node, b: Builder) -> list[Tensor]:
    return [b.emit("IDENTITY", b.tensor(value)) for value in node.inputs]


row("RESHAPE", tf.reshape, (1, 1), FOLLOWS, covers="Reshape", only_reshapes=True)
row("EXPAND_DIMS", tf.expand_dims, (1, 1), FOLLOWS, covers="ExpandDims", only_reshapes=True)
row(
    "SQUEEZE",
    lambda x, squeeze_dims: tf.squeeze(x, squeeze_dims),
    (1, 1),
    FOLLOWS,
    options="Squeeze",
    only_reshapes=True,
)


def expand_dims(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.emit("EXPAND_DIMS", x, literal(axis), shape=(*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return b.emit("SQUEEZE", x, shape=shape, squeeze_dims=tuple(axes))


@lowers("Squeeze")
def _squeeze(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    axes = node.attr("squeeze_dims") or [i for i, size in enumerate(x.shape) if size == 1]
    return squeeze(b, x, [axis % x.rank for axis in axes]) if axes else x


row(
    "TRANSPOSE",
    tf.transpose,
    (2, 5),
    FOLLOWS,
    covers="Transpose",
    version=lambda op: 6 if op.rank > 5 else 4 if op.rank > 4 else 3 * op.reads("bool"),
)
row(
    "SLICE",
    tf.slice,
    (2, 4),
    FOLLOWS,
    covers="Slice",
    version=lambda op: 5 * (op.rank > 4),
    commutes_with_scale=True,
)
row(
    "STRIDED_SLICE",
    tf.strided_slice,
    (2, 2),
    FOLLOWS,
    options="StridedSlice",
    version=lambda op: 4 if op.rank > 4 else 3 * op.reads("bool"),
)


def slice_axis(b: Builder, x: Tensor, axis: int, kept: range) -> Tensor:
    if len(kept) == x.shape[axis]:
        return x
    others = (1 << x.rank) - 1 - (1 << axis)
    bounds = [
        vector([n if i == axis else default for i in range(x.rank)])
        for n, default in ((kept.start, 0), (kept.stop, 0), (kept.step, 1))
    ]
    shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
    return b.emit("STRIDED_SLICE", x, *bounds, shape=shape, begin_mask=others, end_mask=others)


@lowers("StridedSlice")
def _strided_slice(node: Node, b: Builder) -> Tensor:
    """Spells out "..." and adds new axes apart: the small runtimes know neither mask."""
    x = b.tensor(node.inputs[0])
    (count,) = known(*shape_of(node.inputs[1]))

    def is_set(mask: str, entry: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> entry & 1)

    dots = next((i for i in range(count) if is_set("ellipsis", i)), count)
    new = [i for i in range(count) if i != dots and is_set("new_axis", i)]
    whole = [count] * (x.rank - (count - len(new) - (dots < count)))
    entries = [*range(dots), *whole, *range(dots + 1, count)]
    per_axis = [i for i in entries if i not in new]
    bounds = [
        call("gather", call("concat", b.index(value, "slice"), [default]), per_axis)
        for value, default in zip(node.inputs[1:], (0, 0, 1))
    ]
    masks: dict[str, Any] = {
        f"{mask}_mask": sum(
            1 << axis
            for axis, i in enumerate(per_axis)
            if (mask != "shrink_axis" if i == count else is_set(mask, i))
        )
        for mask in ("begin", "end", "shrink_axis")
    }
    strides = node.inputs[3].constant
    if not b.target.slices_backwards and (strides is None or (strides < 0).any()):
        raise Declined(f"on {b.target.name}, a slice's strides are positive")
    result = [i for i in entries if i == count or i in new or not is_set("shrink_axis", i)]
    shape = tuple(size for i, size in zip(result, shape_of(node.output())) if i not in new)
    y = b.emit("STRIDED_SLICE", x, *bounds, shape=shape, **masks)
    for axis, i in enumerate(result):
        y = expand_dims(b, y, axis) if i in new else y
    return y


row(
    "SPLIT",
    lambda x, axis, num_splits: tf.split(x, num_splits, axis),
    (2, 4),
    FOLLOWS,
    options="Split",
    order=(1, 0),
    version=lambda op: 3 * op.reads("int32", slot=1),
)
row(
    "SPLIT_V",
    lambda x, sizes, axis, num_splits: tf.split(x, sizes, axis, num_splits),
    (2, 1),
    FOLLOWS,
    options="SplitV",
)
row(
    "UNPACK",
    tf.unstack,
    (2, 4),
    FOLLOWS,
    options="Unpack",
    version=lambda op: 3 * op.reads("bool"),
)


@lowers("Split|SplitV")
def _split(node: Node, b: Builder) -> list[Tensor]:
    data, *parameters = node.inputs[::-1] if node.op == "Split" else node.inputs
    x, count = b.tensor(data), node.attr("num_split")
    inputs: list[Operand] = [x, *(b.index(value, "split") for value in parameters)]
    shapes = [shape_of(node.output(i)) for i in range(count)]
    kernel = "SPLIT" if node.op == "Split" else "SPLIT_V"
    return b.emit_many(kernel, inputs, shapes, x.dtype, num_splits=count)


@lowers("Unpack")
def _unpack(node: Node, b: Builder) -> list[Tensor]:
    x, count = b.tensor(node.inputs[0]), node.attr("num")
    shapes = [shape_of(node.output())] * count
    return b.emit_many("UNPACK", [x], shapes, x.dtype, num=count, axis=node.attr("axis") % x.rank)


row("CONCATENATION", lambda *xs, axis: tf.concat(xs, axis), (2, 3), SHARED, options="Concatenation")
row("PACK", lambda *xs, axis, values_count: tf.stack(xs, axis), (2, 3), SHARED, options="Pack")


def concatenate(b: Builder, parts: Sequence[Operand], axis: int, size: int | None = None) -> Tensor:
    """Joins operands. `size` is the result's along `axis`; it is needed if some are constant."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if len(parts) == 1:
        return tensors[0]
    if len(parts) > b.target.max_concatenated:
        most = int(b.target.max_concatenated)
        first = next(i for i, part in enumerate(parts) if isinstance(part, Tensor))
        start = min(first, len(parts) - most)
        stop = start + most
        joined = concatenate(b, parts[start:stop], axis)
        return concatenate(b, [*parts[:start], joined, *parts[stop:]], axis, size)
    lengths = [x.shape[axis] for x in tensors]
    if size is None and len(tensors) == len(parts) and None not in lengths:
        size = sum(known(*lengths))
    shape = (*tensors[0].shape[:axis], size, *tensors[0].shape[axis + 1 :])
    return b.emit("CONCATENATION", *parts, shape=shape, axis=axis)


@lowers("ConcatV2|Concat")
def _concat(node: Node, b: Builder) -> Tensor:
    *values, index = node.inputs if node.op == "ConcatV2" else [*node.inputs[1:], node.inputs[0]]
    shape = shape_of(node.output())
    axis = constant(index, "axis").item() % len(shape)
    return concatenate(b, b.operands(values), axis, shape[axis])


@lowers("Pack")
def _pack(node: Node, b: Builder) -> Tensor:
    axis = node.attr("axis") % len(shape_of(node.output()))
    if len(node.inputs) == 1:
        return expand_dims(b, b.tensor(node.inputs[0]), axis)
    return b.like(node, "PACK", *b.operands(node.inputs), axis=axis, values_count=len(node.inputs))


def _pad_version(op: Any) -> int:
    return 5 if op.reads("bool") else 4 * (op.rank > 4)


_PAD = {"version": _pad_version}
row("PAD", tf.pad, (2, 3), FOLLOWS, covers="Pad", commutes_with_scale=True, **_PAD)
row(
    "PADV2", lambda x, amounts, value: tf.pad(x, amounts, "CONSTANT", value), (2, 3), SHARED, **_PAD
)
row("MIRROR_PAD", tf.pad, (2, 3), FOLLOWS, options="MirrorPad", commutes_with_scale=True)


def pad(b: Builder, x: Tensor, amounts: Sequence[Sequence[int]]) -> Tensor:
    if not np.any(amounts):
        return x
    shape = tuple(size and size + sum(pair) for size, pair in zip(x.shape, amounts))
    return b.emit("PAD", x, literal(amounts), shape=shape)


@lowers("PadV2|MirrorPad")
def _pad_with(node: Node, b: Builder) -> Tensor:
    x, amounts = b.tensor(node.inputs[0]), b.index(node.inputs[1], "padding")
    if node.op == "MirrorPad":
        return b.like(node, "MIRROR_PAD", x, amounts, mode=node.attr("mode"))
    if node.inputs[2].constant == 0:
        return b.like(node, "PAD", x, amounts)
    return b.like(node, "PADV2", x, amounts, b.static(node.inputs[2], "padding value"))


row("TILE", tf.tile, (3, 3), FOLLOWS)
row("BROADCAST_TO", tf.broadcast_to, (3, 3), FOLLOWS)
row("REVERSE_V2", tf.reverse, (3, 1), FOLLOWS, version=lambda op: 2 * op.reads("bool"))


def _repeated(b: Builder, x: Tensor, multiples: Sequence[int]) -> Tensor:
    for axis, count in enumerate(multiples):
        x = concatenate(b, [x] * count, axis)
    return x


@lowers("Tile")
def _tile(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    if b.has("TILE"):
        return b.like(node, "TILE", x, b.index(node.inputs[1], "multiples"))
    return _repeated(b, x, constant(node.inputs[1], "multiples").tolist())


@lowers("BroadcastTo")
def _broadcast_to(node: Node, b: Builder) -> Tensor:
    x, shape = b.tensor(node.inputs[0]), shape_of(node.output())
    if b.has("BROADCAST_TO"):
        return b.like(node, "BROADCAST_TO", x, b.index(node.inputs[1], "shape"))
    x = b.reshape(x, [1] * (len(shape) - x.rank) + b.sizes(x))
    return _repeated(b, x, known(*(want if have == 1 else 1 for have, want in zip(x.shape, shape))))


@lowers("ReverseV2")
def _reverse(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    for axis in np.mod(constant(node.inputs[1], "axis"), x.rank).tolist():
        if b.has("REVERSE_V2"):
            x = b.emit("REVERSE_V2", x, literal([axis]))
        else:
            places = reversed(range(*known(x.shape[axis])))
            x = concatenate(b, [slice_axis(b, x, axis, range(i, i + 1)) for i in places], axis)
    return x


@lowers("Roll")
def _roll(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    shifts, axes = (constant(value, "shift").ravel().tolist() for value in node.inputs[1:])
    for shift, axis in zip(shifts, np.mod(axes, x.rank).tolist()):
        (size,) = known(x.shape[axis])
        if cut := -shift % size:
            parts = [slice_axis(b, x, axis, kept) for kept in (range(cut, size), range(cut))]
            x = concatenate(b, parts, axis)
    return x


row(
    "GATHER",
    tf.gather,
    (2, 4),
    SHARED,
    options="Gather",
    version=lambda op: 5 if op.attrs["batch_dims"] else 3 * op.reads("bool"),
    gathers=True,
)
row("GATHER_ND", tf.gather_nd, (1, 3), SHARED, gathers=True)


@lowers("GatherV2|Gather")
def _gather(node: Node, b: Builder) -> Tensor:
    table, indices = node.inputs[:2]
    rank = len(shape_of(table))
    axis = constant(node.inputs[2], "axis").item() % rank if node.op == "GatherV2" else 0
    batch_dims = node.attr("batch_dims", 0)
    picked = indices.constant
    if not b.has("GATHER") and picked is not None and picked.ndim <= 1 and not batch_dims:
        x = b.tensor(table)
        parts = [slice_axis(b, x, axis, range(i, i + 1)) for i in picked.ravel().tolist()]
        return concatenate(b, parts, axis) if picked.ndim else squeeze(b, parts[0], [axis])
    chosen = b.index(indices, "indices") if b.region.is_static(indices) else b.tensor(indices)
    if isinstance(chosen, Tensor) and chosen.dtype != "int32" and not b.target.has_int64:
        chosen = b.emit("CAST", chosen, dtype="int32", to="int32")
    return b.like(node, "GATHER", b.operand(table), chosen, axis=axis, batch_dims=batch_dims)


@lowers("GatherNd")
def _gather_nd(node: Node, b: Builder) -> Tensor:
    return b.like(node, "GATHER_ND", *b.operands(node.inputs))
