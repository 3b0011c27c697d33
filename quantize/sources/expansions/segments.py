"""Sums, means and extremes of segments of rows, sorted or not."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.sources.expansions.expander import Expander, Unexpandable, constant, rules, sizes

_OPS = re.compile(r"(Unsorted|Sparse)?Segment(Sum|Mean|SqrtN|Max|Min)(WithNumSegments)?")
_TESTS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
_MAX_MATRIX = 2**16  # A sum over fixed segments is a dense layer of up to this many weights.


def membership(ids: tf.Tensor, count: Any) -> tf.Tensor:
    """Returns a mask with a row for each segment, and a column for each id."""
    return tf.equal(tf.range(count)[:, None], tf.reshape(ids, [1, -1]))


def _members(ids: np.ndarray, count: int) -> np.ndarray:
    """Lists each segment's rows. The number of the row after the last one fills the lists up."""
    order = np.argsort(ids, kind="stable")[np.sum(ids < 0) :]
    ranks = np.arange(len(order)) - np.searchsorted(ids[order], ids[order])
    table = np.full((count, ranks.max(initial=0) + 1), len(ids), np.int32)
    table[ids[order], ranks] = order
    return table


def _bound_of_readers(node: Node, kind: str) -> float:
    """Returns a number that every clamp after an extreme takes as it would an empty segment."""
    clamps = [n for n in node.consumers if n.op in ("Maximum", "Minimum")]
    bounds = [x.constant for n in clamps for x in n.inputs if x.constant is not None]
    pick = np.min if kind == "Max" else np.max
    return float(pick([0, *map(pick, bounds)]))


def _reduce(node: Node, e: Expander) -> None:
    """TensorFlow's empty unsorted segments hold the largest float, which no range could. Here they
    hold a number as far out as any row, unless the model tests for them."""
    order, kind, has_count = _OPS.findall(node.op)[0]
    data, *others = node.inputs
    picked: Value | None = others.pop(0) if order == "Sparse" else None
    ids, fixed, declared = others[0], others[0].constant, e.shape(node.output())[0]
    total = others[1] if has_count or order == "Unsorted" else None
    if node.attr("T") != tf.float32 or (total and e.varies(total)):
        raise Unexpandable
    declared = declared if total else int(constant(ids).max(initial=-1)) + 1
    is_plain = node.op == "UnsortedSegmentSum" and e.varies(data) and len(e.shape(ids)) == 1
    if is_plain and declared and (fixed is None or fixed.size * declared <= _MAX_MATRIX):
        return  # It has a lowering rule.
    is_tested = any(reader.op in _TESTS for reader in node.consumers)

    def expanded(x: tf.Tensor, ids: tf.Tensor, picked: Any, total: Any) -> tf.Tensor:
        x = x if picked is None else tf.gather(x, picked)
        count, inner = declared or tf.cast(total, tf.int32), sizes(x)[ids.shape.rank :]
        rows = tf.reshape(x, [-1, math.prod(inner)])
        is_member = membership(tf.cast(ids, tf.int32), count)
        ones = tf.cast(is_member, tf.float32)
        if kind in ("Max", "Min"):
            reduce, opposite = (tf.reduce_max, tf.reduce_min)[:: 1 if kind == "Max" else -1]
            outer = tf.minimum if kind == "Max" else tf.maximum
            filler = outer(opposite(rows, 0, keepdims=True), _bound_of_readers(node, kind))
        else:
            reduce, filler = tf.reduce_sum, tf.zeros([1, sizes(rows)[1]])
        if fixed is not None and declared:
            table = _members(fixed.ravel(), declared)
            y = reduce(tf.gather(tf.concat([rows, filler], 0), table), 1)
            filled = tf.constant(np.float32(table < fixed.size).sum(1, keepdims=True))
        else:
            filled = tf.reduce_sum(ones, 1, keepdims=True)
            is_sum = reduce is tf.reduce_sum
            y = ones @ rows if is_sum else reduce(tf.where(is_member[..., None], rows, filler), 1)
        if kind in ("Mean", "SqrtN"):
            y /= tf.maximum(filled, 1.0) if kind == "Mean" else tf.sqrt(tf.maximum(filled, 1.0))
        elif kind != "Sum" and (is_tested or not order):
            empty = 0.0 if not order else tf.float32.min if kind == "Max" else tf.float32.max
            y = tf.where(filled > 0.5, y, empty)
        return tf.reshape(y, [count, *inner])

    e.rewrite(node, expanded, data, ids, picked, total)


RULES = rules(
    "UnsortedSegmentSum|UnsortedSegmentMax|UnsortedSegmentMin|SegmentMean|SegmentMax|SegmentMin|"
    "SparseSegmentSum|SparseSegmentMean|SparseSegmentSqrtN|SparseSegmentSumWithNumSegments|"
    "SparseSegmentMeanWithNumSegments|SparseSegmentSqrtNWithNumSegments",
    _reduce,
)
