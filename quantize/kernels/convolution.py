"""Convolutions: plain, grouped, dilated, depthwise, transposed, and in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import affine
from graph_transforms.attributes import Shape
from graph_transforms.dilation import match_dilated
from graph_transforms.graph import Node
from quantize.ir.builder import Declined, Size, product
from quantize.ir.expressions import Expr, call, vector
from quantize.ir.ops import Tensor
from quantize.kernels import layout
from quantize.kernels.builder import Builder, Claim, known, lowers, recognises, shape_of
from quantize.kernels.linear import RESCALE, Epilogue, absorb_epilogue
from quantize.kernels.table import Clipping, Weights, row

Padding = str | Sequence[Sequence[int]]


def _windowed(
    native: Callable[..., tf.Tensor], x: tf.Tensor, weights: tf.Tensor, **attrs: Any
) -> tf.Tensor:
    """Runs a convolution in a form that has a gradient on every device."""
    strides = [attrs["stride_h"], attrs["stride_w"]]
    rates = [attrs["dilation_h_factor"], attrs["dilation_w_factor"]]
    if rates == [1, 1]:
        padding = attrs["padding"]
        if padding == "VALID" and _is_padded_as_same(x, weights.shape[:2], strides):
            x, padding = x.op.inputs[0], "SAME"
        return native(x, weights, [1, *strides, 1], padding)
    if strides != [1, 1]:
        return native(x, weights, [1, *strides, 1], attrs["padding"], dilations=rates)
    return tf.nn.with_space_to_batch(
        x,
        rates,
        attrs["padding"],
        lambda batches, num_spatial_dims, padding: native(batches, weights, [1] * 4, padding),
        filter_shape=weights.shape,
    )


def _is_padded_as_same(x: tf.Tensor, window: Sequence[int], strides: Sequence[int]) -> bool:
    """Says whether a graph can skip the Pad that made `x`, and with it two copies in training."""
    if not tf.is_symbolic_tensor(x) or x.op.type != "Pad":
        return False
    source, amounts = x.op.inputs
    if not source.shape[1:3].is_fully_defined():
        return False
    same = [[0, 0], *map(same_padding, source.shape[1:3], window, strides), [0, 0]]
    return np.array_equal(tf.get_static_value(amounts), same)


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


def _is_dynamic(op: Any) -> bool:
    return bool(op.reads("float32") and op.reads("int8", 1))


row(
    "CONV_2D",
    _conv,
    (3, 4),
    options="Conv2D",
    weights=Weights((3, 0, 1, 2)),
    fuses=True,
    version=lambda op: 7 if op.is_packed else 6 if op.attrs["groups"] > 1 else 5 * _is_dynamic(op),
    clipping=Clipping.TOLERATED,
    **RESCALE,
)
row(
    "DEPTHWISE_CONV_2D",
    _depthwise,
    (3, 5),
    options="DepthwiseConv2D",
    weights=Weights((2, 0, 1, 3)),
    fuses=True,
    version=lambda op: 7 * op.is_packed,
    clipping=Clipping.TOLERATED,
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
    version=lambda op: 4 if op.activation else 3,
    clipping=Clipping.TOLERATED,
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


def window_counts(
    x: Tensor, window: Sequence[int], strides: Sequence[int], padding: str
) -> list[int | None]:
    """Returns the height and width of the result of sliding a window over an NHWC tensor."""
    return [
        size and (size - (1 if padding == "SAME" else extent)) // stride + 1
        for size, extent, stride in zip(x.shape[1:3], window, strides)
    ]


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
    is_depthwise = group_size == 1 and inputs > 1
    if max(strides) > b.target.max_padded_stride:
        if padding == "SAME":
            padding = list(map(same_padding, known(*x.shape[1:3]), reach, strides))
        if is_depthwise or (padding != "VALID" and np.any(padding)):
            # It takes such strides only without padding: take shorter ones, and drop results.
            short = [max(n for n in (1, 2, 3) if stride % n == 0) for stride in strides]
            x = _convolve(
                b, x, weights, shape, epilogue, strides=short, rates=rates, padding=padding
            )
            for axis, stride, taken in zip((1, 2), strides, short):
                x = layout.slice_axis(b, x, axis, range(*known(0, x.shape[axis], stride // taken)))
            return x
    if not isinstance(padding, str):
        x, padding = layout.pad(b, x, [[0, 0], *padding, [0, 0]]), "VALID"
    attrs: dict[str, Any] = {
        "padding": padding,
        "stride_h": strides[0],
        "stride_w": strides[1],
        "dilation_h_factor": rates[0],
        "dilation_w_factor": rates[1],
    }
    if is_depthwise:
        kernel, attrs["depth_multiplier"] = "DEPTHWISE_CONV_2D", outputs // inputs
    else:
        kernel, attrs["groups"] = "CONV_2D", inputs // group_size
    sizes = window_counts(x, reach, strides, padding)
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


def _spread(weights: Expr, shape: list[int], axis: int, rate: int) -> Expr:
    """Puts zeros between the taps along an axis, and updates `shape`."""
    if rate == 1:
        return weights
    places = np.arange((shape[axis] - 1) * rate + 1)
    taps = np.where(places % rate, shape[axis], places // rate)
    zeros = [[0, int(i == axis)] for i in range(len(shape))]
    shape[axis] = len(places)
    return call("take", call("pad", weights, zeros), taps, axis)


def _conv_transpose_2d(
    node: Node, b: Builder, x: Tensor, weights: Expr, window: list[int], sizes: Expr, shape: Shape
) -> tuple[Tensor, Epilogue]:
    """Emits the op over NHWC, with [height, width, inputs, outputs] weights."""
    if node.attr("padding") == "EXPLICIT":
        raise Declined("LiteRT's transposed convolution has no explicit padding")
    for axis, rate in enumerate(spatial(node, "dilations")[-2:]):
        weights = _spread(weights, window, axis, rate)
    epilogue = absorb_epilogue(b, affine.channel_axis(node, len(shape_of(node.output()))))
    stride_h, stride_w = spatial(node, "strides")[-2:]
    y = b.emit(
        "TRANSPOSE_CONV",
        x,
        *epilogue.fold(weights, window[3]),
        sizes,
        shape=(*shape[:3], window[3]),
        activation=epilogue.activation,
        padding=node.attr("padding"),
        stride_h=stride_h,
        stride_w=stride_w,
        window=tuple(window[:2]),
    )
    return y, epilogue


@lowers("Conv2DBackpropInput")
def _conv_transpose(node: Node, b: Builder) -> Tensor:
    sizes, filters, data = node.inputs
    axis = affine.channel_axis(node, 4)
    order = [0, 1, 2, 3] if axis == -1 else [0, 2, 3, 1]
    height, width, outputs, inputs = known(*shape_of(filters))
    y, epilogue = _conv_transpose_2d(
        node,
        b,
        b.move_axis(b.tensor(data), axis, -1),
        call("transpose", b.static(filters, "filter"), [0, 1, 3, 2]),
        [height, width, inputs, outputs],
        call("gather", b.index(sizes, "output size"), order),
        tuple(shape_of(node.output())[i] for i in order),
    )
    return epilogue.finish(b, b.move_axis(y, -1, axis))


def _stacked_frames(
    b: Builder, x: Tensor, padding: Sequence[int], offsets: Sequence[int], stride: int, gap: int = 0
) -> tuple[Tensor, list[Size]]:
    """Turns an NDHWC tensor into images whose channels hold the frames under one window.

    LiteRT's 3-D convolutions are float only, and a 2-D one over these does the same. `gap` frames
    of zeros follow each one. Also returns the sizes of the two axes that were merged.
    """
    batch, frames, height, width, channels = b.sizes(x)
    pixels = product([height, width])
    if gap:
        x = b.reshape(x, [batch, frames, pixels, channels])
        x = layout.pad(b, x, [[0, 0], [0, 0], [0, gap * known(x.shape[2])[0]], [0, 0]])
    x = b.reshape(x, [batch, product([frames, gap + 1]), pixels, channels])
    x = layout.pad(b, x, [[0, 0], np.maximum(padding, 0).tolist(), [0, 0], [0, 0]])
    starts = known(x.shape[1])[0] + min(padding[1], 0) - max(offsets)
    taps = [layout.slice_axis(b, x, 1, range(i, i + starts, stride)) for i in offsets]
    x = layout.concatenate(b, taps, 3)
    _, frames, _, channels = b.sizes(x)
    return b.reshape(x, [product([batch, frames]), height, width, channels]), [batch, frames]


@lowers("Conv3D")
def _conv_3d(node: Node, b: Builder) -> Tensor:
    axis = affine.channel_axis(node, 5)
    x = b.move_axis(b.tensor(node.inputs[0]), axis, -1)
    depth, height, width, inputs, outputs = known(*shape_of(node.inputs[1]))
    if inputs != x.shape[-1]:
        raise Declined("it is grouped")
    (stride, *strides), (rate, *rates) = spatial(node, "strides"), spatial(node, "dilations")
    reach, padding = (depth - 1) * rate + 1, node.attr("padding")
    amounts = same_padding(known(x.shape[1])[0], reach, stride) if padding == "SAME" else [0, 0]
    x, leading = _stacked_frames(b, x, amounts, range(0, reach, rate), stride)
    shape = [height, width, depth * inputs, outputs]
    weights = call("transpose", b.static(node.inputs[1], "filter"), [1, 2, 0, 3, 4])
    weights, epilogue = call("reshape", weights, shape), absorb_epilogue(b, axis)
    y = _convolve(b, x, weights, shape, epilogue, strides=strides, rates=rates, padding=padding)
    return epilogue.finish(b, b.move_axis(b.reshape(y, leading + b.sizes(y)[1:]), -1, axis))


@lowers("Conv3DBackpropInputV2")
def _conv_3d_transpose(node: Node, b: Builder) -> Tensor:
    """Along the depth, this is a plain convolution of the spread frames with the taps reversed."""
    _, filters, data = node.inputs
    axis, result = affine.channel_axis(node, 5), shape_of(node.output())
    x = b.move_axis(b.tensor(data), axis, -1)
    depth, height, width, outputs, inputs = known(*shape_of(filters))
    frames, *image = known(*(result[1:4] if axis == -1 else result[2:]))
    stride, rate = spatial(node, "strides")[0], spatial(node, "dilations")[0]
    reach = (depth - 1) * rate + 1
    cropped = same_padding(frames, reach, stride)[0] if node.attr("padding") == "SAME" else 0
    amounts = [reach - 1 - cropped, frames + cropped - stride * known(x.shape[1])[0]]
    x, leading = _stacked_frames(b, x, amounts, range(reach - 1, -1, -rate), 1, stride - 1)
    window = [height, width, depth * inputs, outputs]
    weights = call(
        "reshape", call("transpose", b.static(filters, "filter"), [1, 2, 0, 4, 3]), window
    )
    sizes = vector([b.sizes(x)[0], *image, outputs])
    y, epilogue = _conv_transpose_2d(node, b, x, weights, window, sizes, (x.shape[0], *image))
    return epilogue.finish(b, b.move_axis(b.reshape(y, [*leading, *image, outputs]), -1, axis))
