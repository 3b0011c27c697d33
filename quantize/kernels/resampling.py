"""Kernels that change an image's size: resizing, and trading space for depth or batch."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Pattern
from quantize import tf_internals
from quantize.ir.builder import Declined, product
from quantize.ir.expressions import literal, vector
from quantize.ir.ops import Tensor
from quantize.kernels import layout, linear
from quantize.kernels.builder import Builder, Claim, constant, known, lowers, recognises, shape_of
from quantize.kernels.convolution import same_padding
from quantize.kernels.table import ONLY_8, RangeRule, row

FOLLOWS = RangeRule.FOLLOWS


def _nearest(x: tf.Tensor, size: tf.Tensor, **attrs: bool) -> tf.Tensor:
    return tf.raw_ops.ResizeNearestNeighbor(images=x, size=size, **attrs)


def _bilinear(x: tf.Tensor, size: tf.Tensor, fixed_point: bool = False, **attrs: bool) -> tf.Tensor:
    if not fixed_point:
        return tf.raw_ops.ResizeBilinear(images=x, size=size, **attrs)
    # The built-in kernel steps through the image in 1024ths of a pixel, so its positions drift.
    for axis in (1, 2):
        old, new = tf.shape(x)[axis], size[axis - 1]
        corner = tf.cast(attrs["align_corners"] & (new > 1), tf.int32)
        stride = (1024 * (old - corner) + (new - corner) // 2) // (new - corner)
        start = stride // 2 - 512 if attrs["half_pixel_centers"] else 0
        positions = tf.clip_by_value(tf.range(new) * stride + start, 0, 1024 * (old - 1))
        low, high = (tf.gather(x, (positions + up) // 1024, axis=axis) for up in (0, 1023))
        share = tf.reshape(tf.cast(positions % 1024, x.dtype) / 1024, [-1] + [1] * (3 - axis))
        x = low + (high - low) * share
    return x


row(
    "RESIZE_NEAREST_NEIGHBOR",
    _nearest,
    (2, 4),
    FOLLOWS,
    options="ResizeNearestNeighbor",
    version=lambda op: 3 * any(op.attrs.values()),
    commutes_with_scale=True,
)
row(
    "RESIZE_BILINEAR",
    _bilinear,
    (2, 4),
    FOLLOWS,
    options="ResizeBilinear",
    rounds=True,
    builtin_attrs={"fixed_point": True},
    version=lambda op: 3 * op.attrs["half_pixel_centers"],
    commutes_with_scale=True,
)


@lowers("ResizeBilinear|ResizeNearestNeighbor")
def _lower_resize(node: Node, b: Builder) -> Tensor:
    kernel = "RESIZE_BILINEAR" if node.op == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
    x = b.tensor(node.inputs[0])
    if not x.is_real and kernel == "RESIZE_BILINEAR":
        x = b.emit("FROM_INTEGER", x, dtype="float32")
    attrs = {name: node.attr(name) for name in ("align_corners", "half_pixel_centers")}
    return b.like(node, kernel, x, b.index(node.inputs[1], "size"), **attrs)


@lowers("ResizeBicubic|ResizeArea|ScaleAndTranslate")
def _filtered_resize(node: Node, b: Builder) -> Tensor:
    """Each of these filters rows and columns apart, so it is a matrix product along each axis."""
    x = b.tensor(node.inputs[0])
    if not x.is_real:
        raise Declined("it resizes integers; cast them to float first")
    op = getattr(tf.raw_ops, node.op)
    attrs = {name: node.attr(name) for name in node.attr_names if name[0].islower()}
    names = ("size", "scale", "translation")
    given = {name: constant(value, name) for name, value in zip(names, node.inputs[1:])}
    for axis, old in zip((1, 2), known(*x.shape[1:3])):
        # Resizing an identity matrix along its rows gives the filter.
        others = {"size": 1, "scale": 1.0, "translation": 0.0}
        along = {name: [pair[axis - 1].item(), others[name]] for name, pair in given.items()}
        with tf_internals.eager_mode():
            matrix = op(images=tf.eye(old)[None, :, None, :], **along, **attrs)[0, :, 0].numpy().T
        rows = b.move_axis(x, axis, -1)
        y = linear.dense(b, rows, literal(matrix), matrix.shape[1], linear.Epilogue())
        x = b.move_axis(y, -1, axis)
    return x


_REPEAT = Pattern("Reshape", Pattern("Tile|BroadcastTo", Pattern("*", name="unit"), "_"), "shape")


def _repeat(value: Value) -> tuple[Value, int, int, list[Node]] | None:
    """Finds each row or column of an image repeated: returns the image, axis, count and nodes."""
    match = _REPEAT.match(value)
    if match is None or match["unit"].node.op not in ("ExpandDims", "Reshape"):
        return None
    x = match["unit"].node.inputs[0]
    shape, unit, tiled = x.shape, match["unit"].shape, value.node.inputs[0].shape
    if not shape or len(shape) != 4 or not tiled or len(tiled) != 5:
        return None
    for axis in (1, 2, 3):
        size, count = shape[axis], tiled[axis + 1]
        before, after = shape[:axis], shape[axis + 1 :]
        if count and (unit, tiled, value.shape) == (
            (*before, size, 1, *after),
            (*before, size, count, *after),
            (*before, size and size * count, *after),
        ):
            return x, axis, count, [*match.nodes, match["unit"].node]
    return None


@recognises("Reshape")
def _upsampling(root: Node, b: Builder) -> Claim | None:
    x, nodes, counts = root.output(), [], {}
    while (found := _repeat(x)) and found[1] not in counts:
        x, axis, counts[axis], inner = found
        nodes += inner
    if not counts or counts.keys() >= {1, 3} or x.dtype != tf.float32:
        return None
    channels = 1 if 3 in counts else 3
    factors = [counts.get(axis, 1) for axis in (1, 2, 3) if axis != channels]
    if not b.target.resizes_freely and factors not in ([2, 2], [4, 4], [8, 8]):
        return None

    def lower(_: Node, b: Builder) -> Tensor:
        image = b.move_axis(b.tensor(x), channels, -1)
        sizes = [product(pair) for pair in zip(b.sizes(image)[1:3], factors)]
        shape = [size if isinstance(size, int) else None for size in sizes]
        y = b.emit(
            "RESIZE_NEAREST_NEIGHBOR",
            image,
            vector(sizes),
            shape=(image.shape[0], *shape, image.shape[3]),
            align_corners=False,
            # From pixel centres, rounding cannot land on the wrong pixel; but that is slower.
            half_pixel_centers=any(factor & (factor - 1) for factor in factors),
        )
        return b.move_axis(y, -1, channels)

    return Claim(nodes, lower)


row("DEPTH_TO_SPACE", tf.nn.depth_to_space, (2, 2), FOLLOWS, options="DepthToSpace", bits=ONLY_8)
row("SPACE_TO_DEPTH", tf.nn.space_to_depth, (2, 2), FOLLOWS, options="SpaceToDepth", bits=ONLY_8)


@lowers("DepthToSpace|SpaceToDepth")
def _blocks(node: Node, b: Builder) -> Tensor:
    axis, block = affine.channel_axis(node, 4), node.attr("block_size")
    x = b.move_axis(b.tensor(node.inputs[0]), axis, -1)
    (depth,) = known(x.shape[3])
    batch, height, width, _ = b.sizes(x)
    if node.op == "DepthToSpace":
        kernel, depth = "DEPTH_TO_SPACE", depth // block**2
        sizes = [batch, product([height, block]), product([width, block]), depth]
        runs = [product([batch, height]), width, block, block * depth]
    else:
        kernel = "SPACE_TO_DEPTH"
        sizes = [batch, height // block, width // block, depth * block**2]
        runs = [product(sizes[:2]), block, sizes[2], block * depth]
    if b.has(kernel):
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        y = b.emit(kernel, x, shape=shape, block_size=block)
    else:
        y = b.reshape(b.transpose(b.reshape(x, runs), [0, 2, 1, 3]), sizes)
    return b.move_axis(y, -1, axis)


@lowers("ExtractImagePatches")
def _patches(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    windows, strides, rates = (node.attr(name) for name in ("ksizes", "strides", "rates"))
    batch, sizes = b.sizes(x)[0], [1, *known(*x.shape[1:])]
    counts = [1, *known(*shape_of(node.output())[1:])]
    if all(sizes[i] == counts[i] * windows[i] and strides[i] == windows[i] for i in (1, 2)):
        runs = [product([batch, counts[1]]), windows[1], counts[2], windows[2] * sizes[3]]
        if max(rates) == 1:
            return b.reshape(b.transpose(b.reshape(x, runs), [0, 2, 1, 3]), [batch, *counts[1:]])
    reach = [(window - 1) * rate + 1 for window, rate in zip(windows, rates)]
    if node.attr("padding") == "SAME":
        x = layout.pad(b, x, list(map(same_padding, sizes, reach, strides)))
    for axis in (2, 1):
        span = (counts[axis] - 1) * strides[axis] + 1
        starts = range(0, reach[axis], rates[axis])
        taps = [layout.slice_axis(b, x, axis, range(i, i + span, strides[axis])) for i in starts]
        x = layout.concatenate(b, taps, 3)
    return x


_BATCHES = {"version": lambda op: 3 * (op.rank != 4)}
row("SPACE_TO_BATCH_ND", tf.space_to_batch, (2, 4), FOLLOWS, **_BATCHES)
row("BATCH_TO_SPACE_ND", tf.batch_to_space, (2, 4), FOLLOWS, covers="BatchToSpaceND", **_BATCHES)


@lowers("SpaceToBatchND")
def _space_to_batch(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    blocks, amounts = (b.index(value, "block shape or padding") for value in node.inputs[1:])
    if not b.target.pads_batches_with_zero_point:
        sizes = constant(node.inputs[2], "padding").tolist()
        x = layout.pad(b, x, [[0, 0], *sizes, *[[0, 0]] * (x.rank - len(sizes) - 1)])
        amounts = amounts * 0
    return b.like(node, "SPACE_TO_BATCH_ND", x, blocks, amounts)
