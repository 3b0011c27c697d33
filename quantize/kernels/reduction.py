"""Kernels that combine many values: pooling, means and sums, softmax and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node
from quantize.ir.builder import Declined, product
from quantize.ir.expressions import call, literal, named, vector
from quantize.ir.ops import Op, Tensor
from quantize.kernels import layout, linear
from quantize.kernels.builder import Builder, constant, known, lowers
from quantize.kernels.convolution import spatial, window_counts
from quantize.kernels.table import ABOVE, BELOW, KERNELS, ONLY_8, Clipping, RangeRule, row
from quantize.targets.target import literal_values

FOLLOWS = RangeRule.FOLLOWS
MAX_TERMS = 2**16 - 1  # The kernels add 16-bit codes in 32 bits, so a longer sum could wrap.


def _pool(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def compute(x: tf.Tensor, **attrs: Any) -> tf.Tensor:
        window = [attrs["filter_height"], attrs["filter_width"]]
        return op(x, window, [attrs["stride_h"], attrs["stride_w"]], attrs["padding"])

    return compute


row(
    "MAX_POOL_2D",
    _pool(tf.nn.max_pool2d),
    (2, 3),
    FOLLOWS,
    options="Pool2D",
    commutes_with_scale=True,
    takes_masks=True,
    clipping=Clipping.MAKES_TIES,
)
row(
    "AVERAGE_POOL_2D",
    _pool(tf.nn.avg_pool2d),
    (2, 3),
    FOLLOWS,
    options="Pool2D",
    rounds=True,
    ties_outwards=True,
    only_width=lambda op: (
        8 if op.attrs["filter_height"] * op.attrs["filter_width"] > MAX_TERMS else None
    ),
    commutes_with_scale=True,
)


def _pool_2d(
    b: Builder, node: Node, x: Tensor, window: Sequence[int], strides: Sequence[int]
) -> Tensor:
    padding, is_max = node.attr("padding"), node.op.startswith("Max")
    if padding == "EXPLICIT":
        raise Declined("LiteRT's pools have no explicit padding")
    sizes = window_counts(x, window, strides, padding)
    if sizes == [1, 1] and tuple(window) == x.shape[1:3]:
        if not is_max:
            # Unlike a pool, a mean has a range of its own, and averages need a far smaller one.
            return reduce(b, "MEAN", x, [1, 2], keep_dims=True)
        padding = "VALID"
    # A stride is never taken along an axis with one result.
    strides = [
        1 if size == 1 and padding == "VALID" and extent == whole else stride
        for size, stride, extent, whole in zip(sizes, strides, window, x.shape[1:3])
    ]
    return b.emit(
        "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D",
        x,
        shape=(x.shape[0], *sizes, x.shape[3]),
        padding=padding,
        filter_height=window[0],
        filter_width=window[1],
        stride_h=strides[0],
        stride_w=strides[1],
    )


@lowers("MaxPool|AvgPool|MaxPool3D|AvgPool3D")
def _lower_pool(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    axis = affine.channel_axis(node, x.rank)
    window, strides = spatial(node, "ksize"), spatial(node, "strides")
    if math.prod(node.attr("ksize")) != math.prod(window):
        raise Declined("it pools over channels or samples")
    x = b.move_axis(x, axis, -1)
    if x.rank == 4:
        return b.move_axis(_pool_2d(b, node, x, window, strides), -1, axis)
    # Pool each frame, then across frames.
    batch, frames, *image = b.sizes(x)
    x = _pool_2d(b, node, b.reshape(x, [product([batch, frames]), *image]), window[1:], strides[1:])
    image = b.sizes(x)[1:]
    x = b.reshape(x, [batch, frames, product(image[:2]), image[2]])
    x = _pool_2d(b, node, x, [window[0], 1], [strides[0], 1])
    return b.move_axis(b.reshape(x, [*b.sizes(x)[:2], *image]), -1, axis)


def _terms(x: Tensor, axes: Sequence[int]) -> float:
    """Returns how many values a reduction combines. An open axis counts as the longest allowed."""
    return math.prod(x.shape[axis] or MAX_TERMS for axis in axes)


def _width_of_sum(op: Op) -> int | None:
    return 8 if _terms(op.tensors[0], literal_values(op, 1)) > MAX_TERMS else None


def _reducer(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def compute(x: tf.Tensor, axes: Any, keep_dims: bool) -> tf.Tensor:
        if (x.shape.rank or 0) > 5:  # TensorFlow's gradient cannot broadcast over so many runs.
            for axis in tf.unstack(axes)[1:]:
                x = op(x, axis, keepdims=True)
        return op(x, axes, keepdims=keep_dims)

    return compute


_SUMS = {
    "options": "Reducer",
    "combines": "sum",
    "ratios": (2.0**-16, 256.0),
    "only_width": _width_of_sum,
}
row("MEAN", _reducer(tf.reduce_mean), (2, 3), reduces=True, clipping=Clipping.TOLERATED, **_SUMS)
row("SUM", _reducer(tf.reduce_sum), (2, 2), reduces=True, clipping=Clipping.TOLERATED, **_SUMS)
row(
    "REDUCE_MAX",
    _reducer(tf.reduce_max),
    (2, 3),
    FOLLOWS,
    options="Reducer",
    reduces=True,
    takes_masks=True,
    clipping=Clipping.MAKES_TIES,
)
row("REDUCE_MIN", _reducer(tf.reduce_min), (2, 3), FOLLOWS, options="Reducer", reduces=True)
row("REDUCE_ANY", _reducer(tf.reduce_any), (1, 1), options="Reducer", reduces=True)
row("REDUCE_ALL", _reducer(tf.reduce_all), (1, 1), options="Reducer", reduces=True)


def reduce(
    b: Builder, kernel: str, x: Tensor, axes: Sequence[int], keep_dims: bool = False
) -> Tensor:
    if not axes:
        return x
    axes = sorted({axis % x.rank for axis in axes})
    shape = tuple(
        1 if i in axes else n for i, n in enumerate(x.shape) if keep_dims or i not in axes
    )
    if not b.in_place and all(x.shape[axis] == 1 for axis in axes):
        return x if keep_dims else layout.squeeze(b, x, axes)
    if kernel == "REDUCE_ANY" and not b.has(kernel):
        none = reduce(b, "REDUCE_ALL", b.emit("LOGICAL_NOT", x), axes, keep_dims)
        return b.emit("LOGICAL_NOT", none)
    is_deep = x.rank == 4 and 3 in axes and 1 not in x.shape[1:]
    is_batch = x.rank > 4 or (x.rank == 4 and x.shape[0] not in (1, None))
    if b.target.averages_one_image and kernel == "MEAN" and (is_deep or is_batch):
        # It averages one image, and over depth only where another axis has one element.
        sizes = b.sizes(x)
        kept = [i for i in range(x.rank) if i not in axes]
        rows = [1, product([sizes[i] for i in kept]), product([sizes[i] for i in axes]), 1]
        y = reduce(b, kernel, b.reshape(b.transpose(x, kept + axes), rows), [2], keep_dims=True)
        return b.reshape(
            y, [1 if i in axes else n for i, n in enumerate(sizes) if keep_dims or i in kept]
        )
    if KERNELS[kernel].combines and x.is_real and (staged := _in_stages(b, kernel, x, axes)):
        return staged if keep_dims else layout.squeeze(b, staged, axes)
    return b.emit(kernel, x, vector(axes), shape=shape, keep_dims=keep_dims)


def _in_stages(b: Builder, kernel: str, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """Splits a sum or mean that is too long for one op at either width. It keeps the axes."""
    longest = int(min(MAX_TERMS, b.target.max_mean_axis if kernel == "MEAN" else MAX_TERMS))
    sizes = [x.shape[axis] for axis in axes]
    if b.bits > 16 or (_terms(x, axes) <= MAX_TERMS and all((n or 0) <= longest for n in sizes)):
        return None
    # Pooling over open sizes is usual and quick as one op, which then stays at 8 bits.
    is_square = any(op.outputs == (x,) and op.kernel == "MUL" for op in b.ops)
    if b.bits == 8 and (b.in_place or (None in sizes and not is_square)):
        return None
    if len(axes) > 1:
        return reduce(b, kernel, reduce(b, kernel, x, axes[-1:], True), axes[:-1], True)
    (axis,), (count,), whole = axes, known(*sizes), b.sizes(x)
    fewest = -(-count // longest)
    parts = next((n for n in range(fewest, 16 * fewest) if count % n == 0), fewest)
    length = -(-count // parts)
    before, after = product(whole[:axis]), product(whole[axis + 1 :])
    y = b.reshape(x, [1, before, count, after])
    y = layout.pad(b, y, [[0, 0], [0, 0], [0, parts * length - count], [0, 0]])
    y = reduce(b, kernel, b.reshape(y, [1, product([before, parts]), length, after]), [2], True)
    y = reduce(b, kernel, b.reshape(y, [1, before, parts, after]), [2], True)
    if kernel == "MEAN" and parts * length > count:
        y = b.emit("MUL", y, parts * length / count)
    return b.reshape(y, [*whole[:axis], 1, *whole[axis + 1 :]])


@lowers("Mean|Sum|Max|Min|Any|All|Prod")
def _lower_reduce(node: Node, b: Builder) -> Tensor:
    x, axes = b.tensor(node.inputs[0]), constant(node.inputs[1], "axis").ravel().tolist()
    if node.op == "Prod":
        return _product(b, x, sorted(axis % x.rank for axis in axes), node.attr("keep_dims"))
    kernel = node.op.upper() if node.op in ("Mean", "Sum") else f"REDUCE_{node.op.upper()}"
    return reduce(b, kernel, x, axes, node.attr("keep_dims"))


def _product(b: Builder, x: Tensor, axes: Sequence[int], keep_dims: bool) -> Tensor:
    """REDUCE_PROD rounds after each factor, and is many steps off; halving keeps the error low."""
    for axis in axes:
        (count,) = known(x.shape[axis])
        while count > 1:
            half = count // 2
            parts = [layout.slice_axis(b, x, axis, range(i, i + half)) for i in (0, half)]
            rest = [layout.slice_axis(b, x, axis, range(2 * half, count))] if count % 2 else []
            x, count = layout.concatenate(b, [b.emit("MUL", *parts), *rest], axis), count - half
    return x if keep_dims or not axes else layout.squeeze(b, x, axes)


@lowers("Cumsum")
def _cumsum(node: Node, b: Builder) -> Tensor:
    """LiteRT's is not quantized, so this multiplies by a triangle of ones."""
    x, axis = b.tensor(node.inputs[0]), constant(node.inputs[1], "axis").item()
    if not x.is_real:
        attrs = {name: node.attr(name) for name in ("exclusive", "reverse")}
        return b.emit("CUMSUM", x, literal(axis), **attrs)
    (count,) = known(x.shape[axis])
    places = literal(range(count))
    distance = call("reshape", places, [-1, 1]) - places
    is_summed = call(
        "Less" if node.attr("exclusive") else "LessEqual",
        -distance if node.attr("reverse") else distance,
        0,
    )
    y = linear.dense(
        b, b.move_axis(x, axis, -1), call("float32", is_summed), count, linear.Epilogue()
    )
    return b.move_axis(y, -1, axis)


row("CUMSUM", tf.cumsum, (1, 1), options="Cumsum")


def _arg(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda x, axis, output_type: op(x, axis, output_type=output_type)


row(
    "ARG_MAX",
    _arg(tf.argmax),
    (2, 2),
    options="ArgMax",
    bits=ONLY_8,
    saturates=BELOW,
    takes_masks=True,
    clipping=Clipping.MAKES_TIES,
)
row("ARG_MIN", _arg(tf.argmin), (2, 2), options="ArgMin", bits=ONLY_8, saturates=ABOVE)


@lowers("ArgMax|ArgMin")
def _lower_arg(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    axis = literal(constant(node.inputs[1], "axis").item() % x.rank)
    kernel = "ARG_MAX" if node.op == "ArgMax" else "ARG_MIN"
    dtype = node.attr("output_type").name if b.target.has_int64 else "int32"
    shape = node.output().shape
    return b.emit(kernel, x, axis, shape=shape, dtype=dtype, output_type=dtype)


row(
    "TOPK_V2",
    lambda x, k: tuple(tf.math.top_k(x, k)),
    (2, 3),
    FOLLOWS,
    clipping=Clipping.MAKES_TIES,
)


@lowers("TopKV2")
def _top_k(node: Node, b: Builder) -> list[Tensor]:
    x, shape = b.tensor(node.inputs[0]), node.output().shape or ()
    inputs = (x, b.index(node.inputs[1], "count"))
    return b.emit_many("TOPK_V2", inputs, [shape, shape], [x.dtype, "int32"])


@lowers("|".join(sorted(affine.FUSED_BATCH_NORMS)))
def _batch_norm(node: Node, b: Builder) -> Tensor:
    if (y := linear.scale_and_shift(node, b)) is not None:
        return y
    x = b.tensor(node.inputs[0])
    axis = affine.channel_axis(node, x.rank) % x.rank
    if not node.attr("is_training") or x.shape[0] != 1:
        raise Declined("it normalises over the batch; build the model for inference")
    # Keras 2 writes a layer norm this way, with one "channel" for each row.
    axes = [i for i in range(x.rank) if i != axis]
    centred = b.emit("SUB", x, reduce(b, "MEAN", x, axes, keep_dims=True))
    variance = reduce(b, "MEAN", b.emit("MUL", centred, centred), axes, keep_dims=True)
    y = b.emit(
        "MUL", centred, b.emit("RSQRT", b.emit("ADD", variance, literal(node.attr("epsilon"))))
    )
    for kernel, value, neutral in (("MUL", node.inputs[1], 1), ("ADD", node.inputs[2], 0)):
        filled = value.node.inputs[1].constant if value.node.op == "Fill" else value.constant
        if filled is None or (filled != neutral).any():
            shape = [-1 if i == axis else 1 for i in range(x.rank)]
            y = b.emit(kernel, y, call("reshape", b.static(value, "scale"), shape))
    return y


@lowers("LRN")
def _local_response_norm(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    (count,) = known(x.shape[-1])
    places = literal(range(count))
    is_near = call(
        "LessEqual",
        call("Abs", call("reshape", places, [-1, 1]) - places),
        node.attr("depth_radius"),
    )
    window = call("float32", is_near) * node.attr("alpha")
    energy = linear.dense(b, b.emit("MUL", x, x), window, count, linear.Epilogue())
    damping = (named("x") + node.attr("bias")) ** -node.attr("beta")
    return b.emit("MUL", x, b.emit("LOOKUP", energy, function=damping))
