"""Greedy CTC decoding into a dense tensor, without the sparse one whose size varies."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.sources.expansions.expander import Expander, fit_last_axis, known, rules


def _uncast(value: Value) -> Value:
    return _uncast(value.node.inputs[0]) if value.node.op == "Cast" else value


def _dense_labels(node: Node, e: Expander) -> None:
    indices, shape, labels, filler = node.inputs
    decoder = indices.node
    if decoder.op != "CTCGreedyDecoder" or _uncast(labels) is not decoder.output(1):
        return
    if e.varies(shape) or e.varies(filler):
        return
    steps, _, classes = e.shape(decoder.inputs[0])
    places = known(e.shape(node.output())[-1])

    def counted(lengths: tf.Tensor) -> tf.Tensor:
        return tf.range(known(steps)) < lengths[:, None]

    def by_sample(logits: tf.Tensor) -> tf.Tensor:
        return tf.transpose(logits, [1, 0, 2])

    def expanded(logits: tf.Tensor, lengths: tf.Tensor, filler: tf.Tensor) -> tf.Tensor:
        best = tf.argmax(by_sample(logits), 2, tf.int32)
        is_kept = tf.not_equal(best, decoder.attr("blank_index") % known(classes)) & counted(
            lengths
        )
        if decoder.attr("merge_repeated"):
            is_kept &= tf.not_equal(best + 1, tf.pad(best + 1, [[0, 0], [1, 0]])[:, :-1])
        kept, blank = tf.cast(is_kept, tf.int32), tf.cast(filler, tf.int32)
        # The n-th label that is kept goes to place n, counted from 1.
        is_placed = tf.equal((tf.cumsum(kept, 1) * kept)[:, None], tf.range(1, steps + 1)[:, None])
        moved = tf.reduce_sum(tf.cast(is_placed, tf.int32) * (best - blank)[:, None], 2)
        return tf.cast(fit_last_axis(moved, places) + blank, filler.dtype)

    def score(logits: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        peaks = tf.where(counted(lengths), tf.reduce_max(by_sample(logits), 2), 0.0)
        return -tf.reduce_sum(peaks, 1, keepdims=True)

    e.rewrite(node, expanded, *decoder.inputs, filler)
    e.replace(decoder.output(3), e.build(decoder, score, *decoder.inputs))


RULES = rules("SparseToDense", _dense_labels)
