"""Kernels that change an image's size: resizing, and trading space for depth or batch."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Pattern
from quantize.kernels.builder import Builder, Claim, known, lowers, product, recognises
from quantize.kernels.expressions import vector
from quantize.kernels.steps import Step, Tensor
from quantize.kernels.table import NEVER, ONLY_8, RangeRule, row

FOLLOWS = RangeRule.FOLLOWS


def _resize_objection(step: Step, target: str) -> str | None:
    before, after = step.tensors[0].shape[1:3], step.outputs[0].shape[1:3]
    if target != "ethos-u" or before in ((1, 1), after):
        return None
    corner = step.attrs["align_corners"]
    pairs = zip(known(*before), known(*after))
    factors = {(new - corner) / max(old - corner, 1) for old, new in pairs if new > 1}
    is_centred = step.kernel == "RESIZE_BILINEAR" and step.attrs["half_pixel_centers"]
    if len(factors) == 1 and factors <= ({2} if is_centred else {2, 4, 8}):
        return None
    return f"a resize enlarges both axes by {'2' if is_centred else '2, 4 or 8'}"


def _resize(op: Any) -> Any:
    return lambda x, size, **attrs: op(images=x, size=size, **attrs)


row(
    "RESIZE_NEAREST_NEIGHBOR",
    _resize(tf.raw_ops.ResizeNearestNeighbor),
    (2, 4),
    FOLLOWS,
    options="ResizeNearestNeighbor",
    version=lambda op: 3 * any(op.attrs.values()),
    objection=_resize_objection,
)
row(
    "RESIZE_BILINEAR",
    _resize(tf.raw_ops.ResizeBilinear),
    (2, 4),
    FOLLOWS,
    options="ResizeBilinear",
    micro=ONLY_8,
    rounds=True,
    # Positions have 10 fractional bits, which shows at 16 bits, and on large images at 8.
    tolerance=(1, 64),
    version=lambda op: 3 * op.attrs["half_pixel_centers"],
    objection=_resize_objection,
)


@lowers("ResizeBilinear|ResizeNearestNeighbor")
def _lower_resize(node: Node, b: Builder) -> Tensor:
    kernel = "RESIZE_BILINEAR" if node.op == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
    x = b.tensor(node.inputs[0])
    if not x.is_real and kernel == "RESIZE_BILINEAR":
        x = b.emit("FROM_INTEGER", x, dtype="float32")
    attrs = {name: node.attr(name) for name in ("align_corners", "half_pixel_centers")}
    return b.like(node, kernel, x, b.index(node.inputs[1], "size"), **attrs)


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
    if b.target == "ethos-u" and factors not in ([2, 2], [4, 4], [8, 8]):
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
            # From pixel centres, rounding error cannot land a position on the wrong pixel.
            half_pixel_centers=True,
        )
        return b.move_axis(y, -1, channels)

    return Claim(nodes, lower)


_BLOCKS = {"litert": ONLY_8, "micro": ONLY_8, "ethos": NEVER}
row("DEPTH_TO_SPACE", tf.nn.depth_to_space, (2, 2), FOLLOWS, options="DepthToSpace", **_BLOCKS)
row("SPACE_TO_DEPTH", tf.nn.space_to_depth, (2, 2), FOLLOWS, options="SpaceToDepth", **_BLOCKS)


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


_BATCHES = {"micro": ONLY_8, "ethos": NEVER, "version": lambda op: 3 * (op.rank != 4)}
row("SPACE_TO_BATCH_ND", tf.space_to_batch, (2, 4), FOLLOWS, covers="SpaceToBatchND", **_BATCHES)
row("BATCH_TO_SPACE_ND", tf.batch_to_space, (2, 4), FOLLOWS, covers="BatchToSpaceND", **_BATCHES)
