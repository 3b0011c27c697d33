"""Scatters, as a gather of each place's last writer or as a reduction over segments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graph_transforms.graph import Node
from quantize.sources.expansions.expander import Expander, Unexpandable, known, rules, sizes
from quantize.sources.expansions.segments import membership

_COMBINED = {
    "TensorScatterMax": tf.math.unsorted_segment_max,
    "TensorScatterMin": tf.math.unsorted_segment_min,
}


def flat_places(indices: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    """Numbers the places that indices name in the first axes of a shape."""
    columns = tf.unstack(tf.cast(indices, tf.int32), known(indices.shape[-1]), -1)
    places = columns[0]
    for column, size in zip(columns[1:], shape[1:]):
        places = places * size + column
    return tf.reshape(places, [-1])


def _last_writers(places: tf.Tensor, count: Any, are_fixed: bool) -> tf.Tensor:
    """Returns a row number for each place: its own, or `count` plus that of its last update."""
    own, updates = tf.range(count), sizes(places)[0]
    if are_fixed:
        return tf.tensor_scatter_nd_update(own, places[:, None], count + tf.range(updates))
    # A first column that stands for no update would win every tie, so it comes last.
    hits = tf.cast(membership(tf.reverse(places, [0]), count), tf.float32)
    back = tf.argmax(tf.pad(hits, [[0, 0], [0, 1]], constant_values=0.5), 1, tf.int32)
    return tf.where(back < updates, count + updates - 1 - back, own)


def _scatter(node: Node, e: Expander) -> None:
    is_new = node.op == "ScatterNd"
    indices, updates = node.inputs[:2] if is_new else node.inputs[1:]
    base = node.inputs[2 if is_new else 0]
    if (is_new and e.varies(base)) or (node.attr("T") != tf.float32 and "Update" not in node.op):
        raise Unexpandable
    are_fixed, depth = not e.varies(indices), known(e.shape(indices)[-1])
    declared = e.shape(node.output())

    def expanded(base: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        whole = tf.cast(base, tf.int32) if is_new else tf.shape(base)
        shape = [whole[axis] if size is None else size for axis, size in enumerate(declared)]
        count, width = math.prod(shape[:depth]), math.prod(shape[depth:])
        places, rows = flat_places(indices, shape), tf.reshape(updates, [-1, width])
        if node.op not in ("TensorScatterUpdate", *_COMBINED):
            sums = tf.reshape(tf.math.unsorted_segment_sum(rows, places, count), shape)
            return sums if is_new else base - sums if node.op.endswith("Sub") else base + sums
        rows = tf.concat([tf.reshape(base, [count, width]), rows], 0)
        if node.op in _COMBINED:
            result = _COMBINED[node.op](rows, tf.concat([tf.range(count), places], 0), count)
        else:
            result = tf.gather(rows, _last_writers(places, count, are_fixed))
        return tf.reshape(result, shape)

    e.rewrite(node, expanded, base, indices, updates)


RULES = rules(
    "ScatterNd|TensorScatterUpdate|TensorScatterAdd|TensorScatterSub|" + "|".join(_COMBINED),
    _scatter,
)
