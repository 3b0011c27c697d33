"""Finds the overlapping frames of `tf.signal.frame`, which it writes as a gather of blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Pattern
from quantize.sources.expansions.expander import Expander, fit_last_axis, known, rules, sizes

# Where the signal's length is open, so is the number of frames.
_OPEN_PLACES = Pattern("AddV2", Pattern("Reshape", "starts", "_"), "row")


class Frames(NamedTuple):
    blocks: Value  # The signal, with its last axis split in two.
    length: int
    hop: int

    @staticmethod
    def signal(blocks: tf.Tensor) -> tf.Tensor:
        *leading, count, size = sizes(blocks)
        return tf.reshape(blocks, [*leading, count * size])


def _first_places(indices: Value) -> np.ndarray | None:
    """Returns a gather's indices, or their first two rows if their number is open."""
    if (match := _OPEN_PLACES.match(indices)) is None:
        return indices.constant
    starts, row, hop = match["starts"].node, match["row"].constant, np.array(1)
    if starts.op == "Mul" and (factor := starts.inputs[1].constant) is not None:
        starts, hop = starts.inputs[0].node, factor
    is_count = starts.op == "Range" and [x.constant for x in starts.inputs[::2]] == [0, 1]
    is_known = is_count and row is not None and row.shape[:-1] == (1,) and not hop.ndim
    return np.arange(2)[:, None] * hop + row if is_known else None


def find(value: Value, e: Expander) -> Frames | None:
    """Returns the frames that a value holds, if it has all those that fit in a signal."""
    if value.node.op != "Reshape" or (gather := value.node.inputs[0].node).op != "GatherV2":
        return None
    blocks, indices, axis = gather.inputs
    places = _first_places(indices)
    if places is None or places.ndim != 2 or not places.size or gather.attr("batch_dims"):
        return None
    shape, (count, width) = e.shape(blocks), places.shape
    hop = int(places[1, 0]) if count > 1 else shape[-2] or 0
    if hop < 1 or (places != np.arange(count)[:, None] * hop + np.arange(width)).any():
        return None
    if len(shape) < 2 or axis.constant not in (-2, len(shape) - 2) or not (size := shape[-1]):
        return None
    fitting = shape[-2] and (shape[-2] - width) // hop + 1
    is_whole = fitting == e.shape(indices)[0]
    is_merged = e.shape(value) == (*shape[:-2], fitting, width * size)
    is_real = blocks.dtype == tf.float32
    return Frames(blocks, width * size, hop * size) if is_whole and is_merged and is_real else None


def _by_slices(node: Node, e: Expander) -> None:
    """Joins shifted copies of the signal. The small targets gather 8-bit values at most."""
    if (frames := find(node.output(), e)) is None:
        return
    count, copies = known(e.shape(node.output())[-2]), -(-frames.length // frames.hop)

    def expanded(blocks: tf.Tensor) -> tf.Tensor:
        rows = count + copies - 1
        signal = fit_last_axis(frames.signal(blocks), rows * frames.hop)
        hops = tf.reshape(signal, [*sizes(signal)[:-1], rows, frames.hop])
        widths = (min(frames.hop, frames.length - i * frames.hop) for i in range(copies))
        return tf.concat([hops[..., i : i + count, :n] for i, n in enumerate(widths)], -1)

    e.rewrite(node, expanded, frames.blocks)


RULES = rules("Reshape", _by_slices)
