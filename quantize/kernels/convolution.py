"""Convolutions: plain, grouped, dilated, depthwise, transposed, and in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import affine
from graph_transforms.dilation import match_dilated
from graph_transforms.graph import Node
from quantize.kernels import layout
from quantize.kernels.builder import (
    Builder,
    Claim,
    Declined,
    known,
    lowers,
    product,
    recognises,
    shape_of,
)
from quantize.kernels.expressions import Expr, call, literal
from quantize.kernels.linear import RESCALE, Epilogue, absorb_epilogue
from quantize.kernels.steps import Step, Tensor
from quantize.kernels.table import ONLY_8, Weights, row

Padding = str | Sequence[Sequence[int]]
_PACKED = {"litert": ONLY_8, "tflite-micro": ONLY_8}


def _windowed(
    native: Callable[..., tf.Tensor], x: tf.Tensor, weights: tf.Tensor, **attrs: Any
) -> tf.Tensor:
    """Runs a convolution in a form that has a gradient on every device."""
    strides = [attrs["stride_h"], attrs["stride_w"]]
    rates = [attrs["dilation_h_factor"], attrs["dilation_w_factor"]]
    if rates == [1, 1]:
        return native(x, weights, [1, *strides, 1], attrs["padding"])
    if strides != [1, 1]:
        return native(x, weights, [1, *strides, 1], attrs["padding"], dilations=rates)
    return tf.nn.with_space_to_batch(
        x,
        rates,
        attrs["padding"],
        lambda batches, num_spatial_dims, padding: native(batches, weights, [1] * 4, padding),
        filter_shape=weights.shape,
    )


def _conv(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, groups: int, **attrs: Any) -> Any:
    if groups == 1:
        return tf.nn.bias_add(_windowed(tf.nn.conv2d, x, weights, **attrs), bias)
    parts = zip(tf.split(x, groups, 3), tf.split(weights, groups, 3))
    return tf.nn.bias_add(tf.concat([_windowed(tf.nn.conv2d, *p, **attrs) for p in parts], 3), bias)


def _depthwise(
    x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, depth_multiplier: int, **attrs: Any
) -> tf.Tensor:
    height, width, _, channels = weights.shape
    if (height, width, depth_multiplier, attrs["stride_h"], attrs["stride_w"]) == (1,) * 5:
        return x * tf.reshape(weights, [channels]) + bias
    weights = tf.reshape(weights, [height, width, channels // depth_multiplier, depth_multiplier])
    if attrs["stride_h"] != attrs["stride_w"]:
        # TensorFlow's kernel has one stride: pad as the strided op would, and drop results.
        if attrs["padding"] == "SAME":
            size, strides = tf.shape(x)[1:3], [attrs["stride_h"], attrs["stride_w"]]
            total = tf.maximum((size - 1) // strides * strides + [height, width] - size, 0)
            x = tf.pad(x, tf.pad(tf.stack([total // 2, total - total // 2], 1), [[1, 1], [0, 0]]))
        y = tf.nn.depthwise_conv2d(x, weights, [1] * 4, "VALID")
        return tf.nn.bias_add(y[:, :: attrs["stride_h"], :: attrs["stride_w"]], bias)
    return tf.nn.bias_add(_windowed(tf.nn.depthwise_conv2d, x, weights, **attrs), bias)


def _transposed(
    x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, shape: tf.Tensor, **attrs: Any
) -> tf.Tensor:
    weights = tf.transpose(weights, [0, 1, 3, 2])
    strides = [attrs["stride_h"], attrs["stride_w"]]
    return tf.nn.bias_add(
        tf.nn.conv2d_transpose(x, weights, shape, strides, attrs["padding"]), bias
    )


def stride_objection(step: Step, target: str) -> str | None:
    if target != "ethos-u" or max(step.attrs["stride_h"], step.attrs["stride_w"]) <= 3:
        return None
    if step.kernel == "DEPTHWISE_CONV_2D":
        return "a depthwise convolution's strides are at most 3"
    is_dilated = step.attrs.get("dilation_h_factor", 1) * step.attrs.get("dilation_w_factor", 1) > 1
    if is_dilated or step.attrs["padding"] != "VALID":
        return "a stride above 3 needs VALID padding and no dilation"
    return None


def _transposed_objection(step: Step, target: str) -> str | None:
    strides = (step.attrs["stride_h"], step.attrs["stride_w"])
    is_flat = 1 in step.outputs[0].shape[1:3]
    if target == "ethos-u" and (max(strides) > 2 or (strides[0] != strides[1] and not is_flat)):
        return "a transposed convolution's strides are 1x1 or 2x2"
    return None


row(
    "CONV_2D",
    _conv,
    (3, 4),
    options="Conv2D",
    weights=Weights((3, 0, 1, 2), _PACKED),
    fuses=True,
    version=lambda op: 7 if op.is_packed else 6 * (op.attrs["groups"] > 1),
    objection=stride_objection,
    **RESCALE,
)
row(
    "DEPTHWISE_CONV_2D",
    _depthwise,
    (3, 5),
    options="DepthwiseConv2D",
    weights=Weights((2, 0, 1, 3), _PACKED),
    fuses=True,
    version=lambda op: 7 * op.is_packed,
    objection=stride_objection,
    **RESCALE,
)
row(
    "TRANSPOSE_CONV",
    _transposed,
    (3, 3),
    options="TransposeConv",
    weights=Weights((3, 0, 1, 2)),
    fuses=True,
    order=(3, 1, 0, 2),
    version=lambda op: 4 * bool(op.activation),
    objection=_transposed_objection,
    **RESCALE,
)


def spatial(node: Node, attr: str) -> list[Any]:
    """Returns the entries of an attribute that belong to the spatial axes."""
    values = node.attr(attr)
    if attr == "explicit_paddings":
        values = np.reshape(values, (-1, 2)).tolist()
    return values[2:] if node.attr("data_format").startswith("NC") else values[1:-1]


def padding_of(node: Node) -> Padding:
    padding = node.attr("padding")
    return spatial(node, "explicit_paddings") if padding == "EXPLICIT" else padding


def same_padding(size: int, window: int, stride: int) -> list[int]:
    total = max((size - 1) // stride * stride + window - size, 0)
    return [total // 2, total - total // 2]


def _convolve(
    b: Builder,
    x: Tensor,
    weights: Expr,
    shape: Sequence[int],
    epilogue: Epilogue,
    *,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Padding,
) -> Tensor:
    """Emits a convolution of an NHWC tensor with [height, width, group size, outputs] weights."""
    *window, group_size, outputs = shape
    (inputs,) = known(x.shape[-1])
    reach = [(size - 1) * rate + 1 for size, rate in zip(window, rates)]
    if padding == "SAME" and b.target == "ethos-u" and max(strides) > 3:
        padding = list(map(same_padding, known(*x.shape[1:3]), reach, strides))
    if not isinstance(padding, str):
        x, padding = layout.pad(b, x, [[0, 0], *padding, [0, 0]]), "VALID"
    attrs: dict[str, Any] = {
        "padding": padding,
        "stride_h": strides[0],
        "stride_w": strides[1],
        "dilation_h_factor": rates[0],
        "dilation_w_factor": rates[1],
    }
    if group_size == 1 and inputs > 1:
        kernel, attrs["depth_multiplier"] = "DEPTHWISE_CONV_2D", outputs // inputs
    else:
        kernel, attrs["groups"] = "CONV_2D", inputs // group_size
    sizes = [
        size and (size - (1 if padding == "SAME" else extent)) // stride + 1
        for size, extent, stride in zip(x.shape[1:3], reach, strides)
    ]
    return b.emit(
        kernel,
        x,
        *epilogue.fold(weights, outputs),
        shape=(x.shape[0], *sizes, outputs),
        activation=epilogue.activation,
        **attrs,
    )


def _conv_2d(conv: Node, b: Builder, x: Tensor, rates: Sequence[int], padding: Padding) -> Tensor:
    """Lowers a Conv2D or a depthwise one over `x`, which has a rank of 3 for a 1-D one."""
    weights = b.static(conv.inputs[1], "filter")
    shape = known(*shape_of(conv.inputs[1]))
    if conv.op == "DepthwiseConv2dNative":
        shape = [*shape[:2], 1, shape[2] * shape[3]]
        weights = call("reshape", weights, shape)
    axis = affine.channel_axis(conv, x.rank)
    epilogue = absorb_epilogue(b, axis)
    image = b.move_axis(x, axis, -1)
    if x.rank == 3:
        unit = 0 if shape[0] == 1 else 1
        image = layout.expand_dims(b, image, unit + 1)
        rates = np.insert(rates, unit, 1).tolist()
        padding = padding if isinstance(padding, str) else np.insert(padding, unit, 0, 0).tolist()
    strides = spatial(conv, "strides")
    y = _convolve(b, image, weights, shape, epilogue, strides=strides, rates=rates, padding=padding)
    y = layout.squeeze(b, y, [unit + 1]) if x.rank == 3 else y
    return epilogue.finish(b, b.move_axis(y, -1, axis))


@lowers("Conv2D|DepthwiseConv2dNative")
def _plain(node: Node, b: Builder) -> Tensor:
    return _conv_2d(node, b, b.tensor(node.inputs[0]), spatial(node, "dilations"), padding_of(node))


@recognises("BatchToSpaceND")
def _dilated(root: Node, b: Builder) -> Claim | None:
    conv = root.inputs[0].node
    conv = conv.inputs[0].node if conv.op == "Squeeze" else conv
    found = match_dilated(conv) if conv.op in ("Conv2D", "DepthwiseConv2dNative") else None
    if found is None or found.output is not root.output():
        return None

    def lower(_: Node, b: Builder) -> Tensor:
        return _conv_2d(conv, b, b.tensor(found.input), found.rates, found.padding)

    return Claim([conv, *found.nodes], lower)


@lowers("Conv2DBackpropInput")
def _conv_transpose(node: Node, b: Builder) -> Tensor:
    sizes, filters, data = node.inputs
    if spatial(node, "dilations") != [1, 1] or node.attr("padding") == "EXPLICIT":
        raise Declined("LiteRT's transposed convolution has no dilation or explicit padding")
    axis = affine.channel_axis(node, 4)
    order = [0, 1, 2, 3] if axis == -1 else [0, 2, 3, 1]
    shape = [shape_of(node.output())[i] for i in order]
    (shape[3],) = known(shape_of(filters)[2])
    weights = call("transpose", b.static(filters, "filter"), [0, 1, 3, 2])
    epilogue = absorb_epilogue(b, axis)
    stride_h, stride_w = spatial(node, "strides")
    y = b.emit(
        "TRANSPOSE_CONV",
        b.move_axis(b.tensor(data), axis, -1),
        *epilogue.fold(weights, *known(shape[3])),
        call("gather", b.index(sizes, "output size"), order),
        shape=tuple(shape),
        activation=epilogue.activation,
        padding=node.attr("padding"),
        stride_h=stride_h,
        stride_w=stride_w,
    )
    return epilogue.finish(b, b.move_axis(y, -1, axis))


@lowers("Conv3D")
def _conv_3d(node: Node, b: Builder) -> Tensor:
    """LiteRT's is float only, so the frames under the window become the channels of a 2-D one."""
    axis = affine.channel_axis(node, 5)
    x = b.move_axis(b.tensor(node.inputs[0]), axis, -1)
    depth, height, width, inputs, outputs = known(*shape_of(node.inputs[1]))
    if inputs != x.shape[-1]:
        raise Declined("it is grouped")
    (stride, *strides), (rate, *rates) = spatial(node, "strides"), spatial(node, "dilations")
    reach = (depth - 1) * rate + 1
    if (padding := node.attr("padding")) == "SAME":
        x = layout.pad(
            b, x, [[0, 0], same_padding(*known(x.shape[1]), reach, stride), *[[0, 0]] * 3]
        )
    (frames,) = known(x.shape[1])
    starts = range(0, reach, rate)
    taps = [layout.slice_axis(b, x, 1, range(i, i + frames - reach + 1, stride)) for i in starts]
    x = layout.concatenate(b, taps, 4)
    batch, frames_out, *image = b.sizes(x)
    shape = [height, width, depth * inputs, outputs]
    weights = call("transpose", b.static(node.inputs[1], "filter"), [1, 2, 0, 3, 4])
    epilogue = absorb_epilogue(b, axis)
    x = b.reshape(x, [product([batch, frames_out]), *image])
    weights = call("reshape", weights, literal(shape))
    y = _convolve(b, x, weights, shape, epilogue, strides=strides, rates=rates, padding=padding)
    y = b.reshape(y, [batch, frames_out, *b.sizes(y)[1:]])
    return epilogue.finish(b, b.move_axis(y, -1, axis))
