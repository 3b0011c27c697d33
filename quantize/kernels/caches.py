"""Writing into a cache: `keras.ops.slice_update`, which is XLA's DynamicUpdateSlice."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.ir.expressions import call, vector
from quantize.ir.ops import Tensor
from quantize.kernels.builder import Builder, Claim, recognises, shape_of
from quantize.kernels.table import RangeRule, row


def _update_slice(whole: tf.Tensor, part: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """In ops that have gradients. As in the kernel, a part that would stick out moves back in."""
    room = tf.shape(whole) - tf.shape(part)
    before = tf.clip_by_value(starts, 0, room)
    amounts = tf.stack([before, room - before], 1)
    is_new = tf.pad(tf.ones_like(part, tf.bool), amounts)
    return tf.ensure_shape(tf.where(is_new, tf.pad(part, amounts), whole), whole.shape)


row("DYNAMIC_UPDATE_SLICE", _update_slice, (1, 4), RangeRule.SHARED)


def _is_zero(value: Value) -> bool:
    """A large blank tensor is not folded, so it is followed to the number that fills it."""
    while value.node.op in ("Fill", "StridedSlice", "Reshape", "BroadcastTo"):
        value = value.node.inputs[value.node.op == "Fill"]
    return value.node.op == "ZerosLike" or (value.constant is not None and not value.constant.any())


@recognises("XlaDynamicUpdateSlice")
def _cache_write(root: Node, b: Builder) -> Claim | None:
    """Between tensors of fixed sizes and at a fixed place, slices and joins do it on any target."""
    whole, part, starts = root.inputs
    sizes = (*(whole.shape or ())[1:], *(part.shape or ())[1:])
    is_fixed = starts.constant is not None and None not in sizes
    if is_fixed and not any(map(b.region.is_static, (whole, part))):
        return None
    return Claim([root], _write)


def _write(node: Node, b: Builder) -> Tensor:
    whole, part, starts = node.inputs
    if not b.region.is_static(starts):
        places = b.tensor(starts)
        if places.dtype != "int32":
            places = b.emit("CAST", places, dtype="int32", to="int32")
        return b.like(node, "DYNAMIC_UPDATE_SLICE", *b.operands([whole, part]), places)
    fixed = b.index(starts, "start")
    if not _is_zero(whole):
        return b.like(node, "DYNAMIC_UPDATE_SLICE", *b.operands([whole, part]), fixed)
    # A new cache would be stored in the file, blank as it is.
    x, sizes = b.tensor(part), shape_of(whole)
    total = call("shape", b.static(whole, "cache")) if None in sizes else vector(sizes)
    room = total - vector(b.sizes(x))
    before = call("Minimum", call("Maximum", fixed, 0), room)
    return b.like(node, "PAD", x, call("transpose", call("stack", before, room - before)))
