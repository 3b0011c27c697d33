"""Runs a graph that takes a fixed number of samples on any number of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def in_pieces(
    run: Callable[[list[tf.Tensor], Any], tuple[Any, Any]],
    inputs: Sequence[tf.Tensor],
    size: int,
    carried: Any,
    specs: Any,
) -> tuple[Any, Any]:
    """Calls `run(piece, carried)`, which returns results and what the next piece is to carry.

    A `size` of 0 gives it single samples. The last piece is filled up with the first samples.
    Returns the results, which `specs` describe, stacked on a new axis, and the last that was
    carried.
    """
    count, step = tf.shape(inputs[0])[0], size or 1
    pieces = (count + step - 1) // step
    rows = tf.reshape(tf.range(pieces * step) % count, [-1, size] if size else [-1])
    arrays = [
        tf.TensorArray(spec.dtype, pieces, element_shape=spec.shape)
        for spec in tf.nest.flatten(specs)
    ]
    stacked = [tf.gather(x, rows) for x in inputs]

    def body(i: tf.Tensor, arrays: list[tf.TensorArray], before: Any) -> Any:
        results, after = run([x[i] for x in stacked], before)
        arrays = [array.write(i, y) for array, y in zip(arrays, tf.nest.flatten(results))]
        # As between two calls, no gradient passes from one piece to the one before.
        after = tf.nest.map_structure(
            lambda new, old: tf.ensure_shape(tf.stop_gradient(new), old.shape), after, before
        )
        return i + 1, arrays, after

    _, arrays, carried = tf.while_loop(
        lambda i, *_: i < pieces, body, (0, arrays, carried), maximum_iterations=pieces
    )
    return tf.nest.pack_sequence_as(specs, [array.stack() for array in arrays]), carried


def joined(stacked: tf.Tensor, size: int, count: tf.Tensor) -> tf.Tensor:
    """Returns one output of all pieces as that of `count` samples."""
    rows = stacked.shape[1] if stacked.shape.rank > 1 else 0
    if size == 0 or rows == 0 or (size == 1 and rows not in (1, None)):
        return stacked  # Each piece gave one result.
    whole = tf.reshape(stacked, tf.concat([[-1], tf.shape(stacked)[2:]], 0))
    if size > 1 and (rows or size) % size == 0:
        whole = whole[: count * tf.shape(stacked)[1] // size]
    return tf.ensure_shape(whole, [None, *stacked.shape[2:]])
