"""Greedy CTC decoding into a dense tensor, without the sparse one whose size varies."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.sources.expansions.expander import Expander, fit_last_axis, known


def _uncast(value: Value) -> Value:
    return _uncast(value.node.inputs[0]) if value.node.op == "Cast" else value


def _by_sample(logits: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the logits with the batch first, and a mask of the steps that count."""
    return tf.transpose(logits, [1, 0, 2]), tf.range(known(logits.shape[0])) < lengths[:, None]


def _score(node: Node, e: Expander) -> None:
    def expanded(logits: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        rows, counts = _by_sample(logits, lengths)
        return -tf.reduce_sum(tf.where(counts, tf.reduce_max(rows, 2), 0.0), 1, keepdims=True)

    if node.output(3).uses:
        e.replace(node.output(3), e.build(node, expanded, *node.inputs))


def _dense_labels(node: Node, e: Expander) -> None:
    indices, shape, labels, filler = node.inputs
    decoder = indices.node
    if decoder.op != "CTCGreedyDecoder" or _uncast(labels) is not decoder.output(1):
        return
    if e.varies(shape) or e.varies(filler):
        return
    width = known(e.shape(node.output())[-1])

    def expanded(logits: tf.Tensor, lengths: tf.Tensor, filler: tf.Tensor) -> tf.Tensor:
        (rows, counts), (steps, _, classes) = _by_sample(logits, lengths), logits.shape
        best = tf.argmax(rows, 2, tf.int32)
        is_kept = counts & tf.not_equal(best, decoder.attr("blank_index") % known(classes))
        if decoder.attr("merge_repeated"):
            is_kept &= tf.not_equal(best + 1, tf.pad(best + 1, [[0, 0], [1, 0]])[:, :-1])
        kept, blank = tf.cast(is_kept, tf.int32), tf.cast(filler, tf.int32)
        # The n-th label that is kept goes to place n, counted from 1.
        is_placed = tf.equal((tf.cumsum(kept, 1) * kept)[:, None], tf.range(1, steps + 1)[:, None])
        moved = tf.reduce_sum(tf.cast(is_placed, tf.int32) * (best - blank)[:, None], 2)
        return tf.cast(fit_last_axis(moved, width) + blank, filler.dtype)

    e.rewrite(node, expanded, *decoder.inputs, filler)


RULES = {"CTCGreedyDecoder": _score, "SparseToDense": _dense_labels}
