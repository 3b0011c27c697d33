"""TensorFlow forms of the operators that the kernel table lacks, or has in a narrower sense.

Each takes the operands in the file's order, None for an absent one, and the options that it names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers

from graph_transforms import attributes
from quantize import tf_internals
from quantize.kernels import KERNELS
from quantize.sources.custom_ops import DETECTION


def _reshape(x: tf.Tensor, shape: Any = None, new_shape: Sequence[int] | None = None) -> tf.Tensor:
    if shape is None or shape.shape.rank != 1:  # Old files have it in the options, a scalar's as 0.
        shape = [size for size in new_shape or () if size]
    return tf.reshape(x, shape)


def _strided_slice(
    x: tf.Tensor, begin: Any, end: Any, strides: Any, offset: bool, **masks: int
) -> Any:
    return tf.strided_slice(x, begin, begin + end if offset else end, strides, **masks)


def _fully_connected(
    x: tf.Tensor, weights: tf.Tensor, bias: Any = None, keep_num_dims: bool = False
) -> tf.Tensor:
    """The operator cuts its input into rows, whatever its shape, and may have computed weights."""
    if not keep_num_dims and (x.shape.rank != 2 or x.shape[-1] != weights.shape[-1]):
        x = tf.reshape(x, [-1, weights.shape[-1]])
    return KERNELS["FULLY_CONNECTED"].compute(
        x, tf.transpose(weights), 0.0 if bias is None else bias
    )


def grouped_conv(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, **attrs: Any) -> tf.Tensor:
    """The row has an op for each group, and TensorFlow cannot fuse a BiasAdd into this one."""
    strides = attrs["stride_h"], attrs["stride_w"]
    rates = attrs["dilation_h_factor"], attrs["dilation_w_factor"]
    return tf.nn.conv2d(x, weights, strides, attrs["padding"], dilations=rates) + bias


def _volume(native: Callable[..., tf.Tensor], bias: Any, attrs: dict[str, Any]) -> tf.Tensor:
    y = native(
        strides=[1, *(attrs[f"stride_{axis}"] for axis in "dhw"), 1],
        padding=attrs["padding"],
        dilations=[1, *(attrs[f"dilation_{axis}_factor"] for axis in "dhw"), 1],
    )
    return y if bias is None else tf.nn.bias_add(y, bias)


def _conv_3d(x: tf.Tensor, weights: tf.Tensor, bias: Any = None, **attrs: Any) -> tf.Tensor:
    return _volume(lambda **window: tf.nn.conv3d(x, weights, **window), bias, attrs)


def _conv_3d_transpose(shape: Any, weights: Any, x: Any, bias: Any = None, **attrs: Any) -> Any:
    return _volume(
        lambda **window: tf.nn.conv3d_transpose(x, weights, shape, **window), bias, attrs
    )


def _transpose_conv_bias(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor, custom: bytes) -> Any:
    """MediaPipe's transposed convolution, whose options are three 32-bit integers."""
    padding, stride_w, stride_h = np.frombuffer(custom, "<i4", 3).tolist()
    is_same, sizes = padding == 1, tf.shape(x)
    height, width = (
        sizes[axis] * stride + (0 if is_same else weights.shape[axis] - stride)
        for axis, stride in ((1, stride_h), (2, stride_w))
    )
    return KERNELS["TRANSPOSE_CONV"].compute(
        x,
        tf.transpose(weights, [1, 2, 3, 0]),
        bias,
        tf.stack([sizes[0], height, width, weights.shape[0]]),
        padding="SAME" if is_same else "VALID",
        stride_h=stride_h,
        stride_w=stride_w,
    )


def _lstm(
    x: tf.Tensor, *operands: Any, cell_clip: float, time_major: bool, activate: Callable[..., Any]
) -> tf.Tensor:
    """Starts each call from zeros, as the Keras layer that the converter fused into it does."""
    kernel, recurrent, bias = operands[0:4], operands[4:8], operands[11:15]
    extras = (*operands[8:11], *operands[15:17], *operands[19:])
    if kernel[0] is None or any(part is not None for part in extras):
        raise ValueError("it has coupled gates, peepholes, a projection or layer norms")
    kernel, recurrent = (tf.transpose(tf.concat(gates, 0)) for gates in (kernel, recurrent))
    bias = tf.concat(bias, 0)

    def step(state: Any, frame: tf.Tensor) -> Any:
        h, c = state
        i, f, g, o = tf.split(tf.matmul(frame, kernel) + tf.matmul(h, recurrent) + bias, 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * activate(g)
        c = tf.clip_by_value(c, -cell_clip, cell_clip) if cell_clip else c
        return tf.sigmoid(o) * activate(c), c

    frames = x if time_major else tf.transpose(x, [1, 0, 2])
    zeros = tf.zeros([tf.shape(frames)[1], recurrent.shape[0]])
    y, _ = tf.scan(step, frames, (zeros, zeros))
    return y if time_major else tf.transpose(y, [1, 0, 2])


def _suppress(boxes: Any, scores: Any, count: Any, overlap: Any, least: Any, *sigma: Any) -> Any:
    native = tf.raw_ops.NonMaxSuppressionV5 if sigma else tf.raw_ops.NonMaxSuppressionV4
    limits = {"iou_threshold": overlap, "score_threshold": least}
    limits |= {"soft_nms_sigma": sigma[0]} if sigma else {}
    return native(
        boxes=boxes, scores=scores, max_output_size=count, pad_to_max_output_size=True, **limits
    )


def _detections(boxes: tf.Tensor, scores: tf.Tensor, anchors: tf.Tensor, custom: bytes) -> Any:
    """Calls a stand-in, as TensorFlow's own detectors do. `custom_ops` gives it its meaning."""
    options = flexbuffers.GetRoot(custom).AsMap.Value
    named = tf.compat.v1.NameAttrList(name=DETECTION)
    for option, value in options.items():
        named.attr[option].CopyFrom(attributes.encode(value))
    rows = options["max_detections"] * options["max_classes_per_detection"]

    @tf.function(experimental_implements=str(named), autograph=False)
    def stand_in(boxes: tf.Tensor, scores: tf.Tensor, anchors: tf.Tensor) -> list[tf.Tensor]:
        return [tf.zeros(shape) for shape in ([1, rows, 4], [1, rows], [1, rows], [1])]

    return stand_in(boxes, scores, anchors)


def _scalar(axis: tf.Tensor) -> tf.Tensor:
    return tf.reshape(axis, [])


BUILTINS: dict[str, Callable[..., Any]] = {
    # Their rows guard against zero, leave an option out, or take another form of an operand.
    "ARG_MAX": lambda x, axis, dtype: tf.argmax(x, _scalar(axis), dtype),
    "ARG_MIN": lambda x, axis, dtype: tf.argmin(x, _scalar(axis), dtype),
    "CAST": lambda x, dtype: tf.cast(x, dtype),
    "DEQUANTIZE": lambda x: tf.cast(x, tf.float32),
    "FAKE_QUANT": tf.quantization.fake_quant_with_min_max_args,
    "FULLY_CONNECTED": _fully_connected,
    "LOG": tf.math.log,
    "RESHAPE": _reshape,
    "RSQRT": tf.math.rsqrt,
    "SOFTMAX": lambda x, beta: tf.nn.softmax(x * beta),
    "STRIDED_SLICE": _strided_slice,
    # These have no integer kernel.
    "ADD_N": lambda *terms: tf.add_n(terms),
    "ATAN2": tf.atan2,
    "BITCAST": lambda x, dtype: tf.bitcast(x, dtype),
    "BITWISE_XOR": tf.bitwise.bitwise_xor,
    "BROADCAST_ARGS": tf.broadcast_dynamic_shape,
    "BUCKETIZE": lambda x, boundaries: tf.raw_ops.Bucketize(input=x, boundaries=boundaries),
    "CEIL": tf.math.ceil,
    "COMPLEX_ABS": tf.abs,
    "CONV_3D": _conv_3d,
    "CONV_3D_TRANSPOSE": _conv_3d_transpose,
    "COS": tf.cos,
    "DIV": lambda x, y: tf.realdiv(x, y) if x.dtype.is_floating else tf.truncatediv(x, y),
    "DYNAMIC_UPDATE_SLICE": tf_internals.dynamic_update_slice,
    "EMBEDDING_LOOKUP": lambda ids, table: tf.gather(table, ids),
    "FILL": tf.fill,
    "FLOOR": tf.floor,
    "IMAG": tf.math.imag,
    "L2_NORMALIZATION": lambda x: tf.math.l2_normalize(x, -1),
    "LOCAL_RESPONSE_NORMALIZATION": lambda x, radius, bias, alpha, beta: tf.nn.lrn(
        x, radius, bias, alpha, beta
    ),
    "MATRIX_DIAG": tf.linalg.diag,
    "MATRIX_SET_DIAG": tf.linalg.set_diag,
    "NEG": tf.negative,
    "NON_MAX_SUPPRESSION_V4": _suppress,
    "NON_MAX_SUPPRESSION_V5": _suppress,
    "ONE_HOT": lambda ids, depth, on, off, axis: tf.one_hot(ids, depth, on, off, axis),
    "POW": tf.pow,
    "RANGE": tf.range,
    "RANK": tf.rank,
    "REAL": tf.math.real,
    "REDUCE_PROD": lambda x, axes, keep_dims: tf.reduce_prod(x, axes, keep_dims),
    "REVERSE_SEQUENCE": lambda x, lengths, seq_dim, batch_dim: tf.reverse_sequence(
        x, lengths, seq_dim, batch_dim
    ),
    "RFFT2D": tf.signal.rfft2d,
    "RIGHT_SHIFT": tf.bitwise.right_shift,
    "ROUND": tf.round,
    "SCATTER_ND": tf.scatter_nd,
    "SEGMENT_SUM": tf.math.segment_sum,
    "SELECT": tf.compat.v1.where,
    "SHAPE": lambda x, dtype: tf.shape(x, dtype),
    "SIGN": tf.sign,
    "SIN": tf.sin,
    "SQRT": tf.sqrt,
    "SQUARE": tf.square,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "UNSORTED_SEGMENT_MAX": tf.math.unsorted_segment_max,
    "UNSORTED_SEGMENT_MIN": tf.math.unsorted_segment_min,
    "UNSORTED_SEGMENT_PROD": tf.math.unsorted_segment_prod,
    "UNSORTED_SEGMENT_SUM": tf.math.unsorted_segment_sum,
    "WHERE": tf.where,
    "ZEROS_LIKE": tf.zeros_like,
    # Custom operators.
    "Convolution2DTransposeBias": _transpose_conv_bias,
    DETECTION: _detections,
    # Only the reader's own rewrites make these.
    "IDENTITY": tf.identity,
    "LIST_FROM_TENSOR": lambda x: tf.TensorArray(
        x.dtype, tf.shape(x)[0], element_shape=x.shape[1:]
    ).unstack(x),
    "LIST_READ": lambda items, index: items.read(index),
    "LIST_WRITE": lambda items, places, row: items.write(
        tf.cast(places[0], tf.int32), tf.squeeze(row, 0)
    ),
    "LIST_STACK": lambda items: items.stack(),
}
