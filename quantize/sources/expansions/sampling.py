"""Reading an image or a table at places that the model computes."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value, reachable
from quantize.kernels.whole_numbers import ROUNDINGS
from quantize.sources.expansions.expander import Expander, constant, rules, sizes

_GATHERS = "Gather|GatherV2|GatherNd"
# A computed box that ends on the image's edge is inside it, though rounding moves it by this share.
_EDGE_MARGIN = 2.0**-13


def _crop_and_resize(node: Node, e: Expander) -> None:
    counts, is_nearest = constant(node.inputs[3]).tolist(), node.attr("method") == "nearest"
    margin = _EDGE_MARGIN * e.varies(node.inputs[1])

    def along(
        boxes: tf.Tensor, axis: int, size: int
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the pixels around each place, the second one's share, and what is inside."""
        count, last = counts[axis], tf.cast(size - 1, tf.float32)
        start, stop = boxes[:, axis : axis + 1], boxes[:, axis + 2 : axis + 3]
        if count == 1:
            places = (start + stop) * (0.5 * last)
        else:  # In the kernel's order, since the last bit decides what is inside.
            places = start * last + (stop - start) * last / (count - 1) * np.arange(
                count, dtype="f"
            )
        places = tf.reshape(places, [-1, 1, count] if axis else [-1, count, 1])
        is_inside = (places >= -margin * last) & (places <= last + margin * last)
        places = tf.clip_by_value(places, 0.0, last)
        low = tf.floor(places + 0.5 if is_nearest else places)
        pixels = (tf.cast(low, tf.int32) + step for step in range(2 - is_nearest))
        return [tf.clip_by_value(p, 0, size - 1) for p in pixels], places - low, is_inside

    def blend(ends: list[tf.Tensor], share: tf.Tensor) -> tf.Tensor:
        return ends[0] if is_nearest else ends[0] + (ends[1] - ends[0]) * share[..., None]

    def expanded(images: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = sizes(images)
        pixels = tf.reshape(tf.cast(images, tf.float32), [-1, channels])
        rows, down, rows_inside = along(boxes, 0, height)
        columns, across, columns_inside = along(boxes, 1, width)
        starts = [(tf.reshape(owners, [-1, 1, 1]) * height + row) * width for row in rows]
        lines = [blend([tf.gather(pixels, s + c) for c in columns], across) for s in starts]
        is_inside = tf.reshape(rows_inside & columns_inside, [-1, *counts, 1])
        return tf.where(is_inside, blend(lines, down), node.attr("extrapolation_value"))

    e.rewrite(node, expanded, *node.inputs[:3])


def _comes_from_rounding(indices: Value, e: Expander) -> bool:
    def sources(node: Node) -> list[Node]:
        is_end = node.op.startswith(("Gather", "Arg", "TopK")) or (
            node.op == "Cast" and not node.attr("SrcT").is_integer
        )
        return [] if is_end else [x.node for x in node.inputs if e.varies(x)]

    casts = (node for node in reachable([indices.node], sources) if node.op == "Cast")
    return any(node.inputs[0].node.op in ROUNDINGS for node in casts)


def _guard(node: Node, e: Expander) -> None:
    """Quantization can move a place just past a table's end, where the runtime would stop."""
    if not _comes_from_rounding(node.inputs[1], e):
        return
    first = constant(node.inputs[2]).item() if node.op == "GatherV2" else 0

    def clipped(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(table, indices.dtype)
        limits = shape[: sizes(indices)[-1]] if node.op == "GatherNd" else shape[first]
        return tf.maximum(tf.minimum(indices, limits - 1), 0)

    node.set_input(1, e.build(node, clipped, *node.inputs[:2]))


RULES = rules("CropAndResize", _crop_and_resize)
GUARDS = rules(_GATHERS, _guard)
