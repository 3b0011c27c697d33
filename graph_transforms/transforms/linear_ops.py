"""Convolutions and matrix products with constant weights, and where their channels lie."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graph_transforms import affine, shapes
from graph_transforms.affine import Channels
from graph_transforms.graph import Node, Value

# Op type: the slots of its data and of its weights, then the weights' axes of input channels and
# of output channels.
_CONVOLUTIONS = {
    "Conv2D": (0, 1, -2, (-1,)),
    "Conv3D": (0, 1, -2, (-1,)),
    "DepthwiseConv2dNative": (0, 1, -2, (-2, -1)),
    "FusedPadConv2D": (0, 2, -2, (-1,)),
    "FusedResizeAndPadConv2D": (0, 3, -2, (-1,)),
    "Conv2DBackpropInput": (2, 1, -1, (-2,)),
    "Conv3DBackpropInputV2": (2, 1, -1, (-2,)),
}
_BATCHED_FLAGS = ("adj_x", "adj_y")
_PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": _BATCHED_FLAGS,
    "BatchMatMulV2": _BATCHED_FLAGS,
    "BatchMatMulV3": _BATCHED_FLAGS,
}
LINEAR_OPS = frozenset({*_CONVOLUTIONS, *_PRODUCTS})


def is_constant(value: Value) -> bool:
    return value.node.constant_source() is not None


@dataclasses.dataclass(frozen=True)
class Linear:
    """A node that is linear in its data. Axes count from the end."""

    node: Node
    data_slot: int
    weight_slot: int
    weight_shape: tuple[int, ...]
    in_axis: int
    out_axes: tuple[int, ...]
    input_channels: Channels
    channels: Channels

    @property
    def weights(self) -> Value:
        return self.node.inputs[self.weight_slot]

    @property
    def is_transposed(self) -> bool:
        return "Backprop" in self.node.op

    def along(self, axes: tuple[int, ...], vector: np.ndarray) -> np.ndarray:
        """Shapes a per-channel vector to multiply the weights along `axes`."""
        if vector.size == 1:
            return vector.reshape(())
        sizes = enumerate(self.weight_shape, -len(self.weight_shape))
        return vector.reshape([size if axis in axes else 1 for axis, size in sizes])

    @property
    def sees_padding(self) -> bool:
        """Says whether some output takes in zeros that are not data, so a shift cannot fold."""
        if self.node.op in _PRODUCTS:
            return False
        padding = self.node.attr("padding")
        if self.is_transposed or (padding == "SAME" and set(self.weight_shape[:-2]) != {1}):
            return True
        return padding == "EXPLICIT" and any(self.node.attr("explicit_paddings"))


def linear_at(node: Node) -> Linear | None:
    """Returns the node as a linear op, if it is one with constant floating-point weights."""
    if node.op in _CONVOLUTIONS:
        data_slot, slot, in_axis, out_axes = _CONVOLUTIONS[node.op]
        rank = 5 if "3D" in node.op else 4
        data_axis = axis = affine.channel_axis(node, rank)
    elif node.op in _PRODUCTS:
        slot = 1 if is_constant(node.inputs[1]) else 0
        data_slot = 1 - slot
        flips = [node.attr(flag) for flag in _PRODUCTS[node.op]]
        axis = -1 if slot else -2
        other = -3 - axis
        in_axis, out_axes = (axis, (other,)) if flips[slot] else (other, (axis,))
        data_axis = other if flips[data_slot] else axis
        rank = len(node.output().shape or (None, None))
    else:
        return None
    source = node.inputs[slot].node.constant_source()
    if source is None or not source.attr("dtype").is_floating:
        return None
    shape = tuple(size or 0 for size in source.output_shape(0) or ())
    if len(shape) < 2 or 0 in shape or (node.op in _PRODUCTS and len(shape) > 2):
        return None
    inputs = Channels(rank, data_axis, shape[in_axis])
    outputs = Channels(rank, axis, math.prod(shape[a] for a in out_axes))
    return Linear(node, data_slot, slot, shape, in_axis, out_axes, inputs, outputs)


def channels_through(node: Node, x: Value, channels: Channels) -> Channels | None:
    """Returns where the channels lie after a node that only moves data within each channel."""
    if node.inputs[0] is not x:
        return None
    if node.op == "BatchToSpaceND":
        blocked = shapes.element_count(node.inputs[1].shape)  # The axes from 1 to this one move.
        return channels if blocked and blocked < channels.rank + channels.axis else None
    if node.op == "Squeeze" and x.node.op not in _PRODUCTS:
        axes = {axis % channels.rank - channels.rank for axis in node.attr("squeeze_dims")}
        if axes and channels.axis not in axes:
            axis = channels.axis + sum(axis > channels.axis for axis in axes)
            return Channels(channels.rank - len(axes), axis, channels.count)
    return None


def spread(vector: np.ndarray, channels: Channels) -> np.ndarray:
    """Shapes a per-channel vector to broadcast against a tensor."""
    return vector.reshape([-1] + [1] * (-channels.axis - 1))
