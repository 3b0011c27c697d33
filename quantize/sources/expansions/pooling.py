"""Max pooling that says where each maximum was, and the unpooling that puts values back there."""

from __future__ import annotations

import itertools
import math

import numpy as np
import tensorflow as tf

from graph_transforms.errors import GraphError
from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Node, Value, reachable
from quantize.kernels.convolution import same_padding
from quantize.sources.expansions.expander import Expander, Unexpandable, known, rules

_POOL = "MaxPoolWithArgmax"


def _pool(pool: Node, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the maxima, and how many pixels after its window's corner each first occurs."""
    window, strides, padding = pool.attr("ksize"), pool.attr("strides"), pool.attr("padding")
    y = tf.nn.max_pool2d(x, window, strides, padding)
    amounts = _padding(pool, x)
    is_real = np.pad(np.ones((1, *x.shape[1:3], 1), bool), amounts)
    padded = tf.pad(x, amounts) if np.any(amounts) else x
    taps = list(itertools.product(*map(range, window[1:3])))
    offsets, is_later = tf.zeros_like(y, tf.int32) if len(taps) == 1 else None, None
    for tap, following in itertools.pairwise(taps):
        along = zip(tap, y.shape[1:3], strides[1:3])
        places = (slice(None), *(slice(i, i + (n - 1) * step + 1, step) for i, n, step in along))
        is_less = padded[places] < y
        is_less = is_less if is_real[places].all() else is_less | ~is_real[places]
        is_later = is_less if is_later is None else is_later & is_less
        rows, columns = np.subtract(following, tap).tolist()
        jump = tf.cast(is_later, tf.int32) * (rows * x.shape[2] + columns)
        offsets = jump if offsets is None else offsets + jump
    return y, offsets


def _padding(pool: Node, x: tf.Tensor) -> list[list[int]]:
    axes = zip(map(known, x.shape[1:3]), pool.attr("ksize")[1:3], pool.attr("strides")[1:3])
    is_same = pool.attr("padding") == "SAME"
    return [[0, 0], *(same_padding(*axis) if is_same else [0, 0] for axis in axes), [0, 0]]


def _pool_with_argmax(node: Node, e: Expander) -> None:
    def expanded(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        (y, offsets), (height, width, channels) = _pool(node, x), map(known, x.shape[1:])
        axes = zip(y.shape[1:3], node.attr("strides")[1:3], _padding(node, x)[1:3])
        rows, columns = (np.arange(n, dtype="i") * step - pads[0] for n, step, pads in axes)
        corners = (rows[:, None] * width + columns)[..., None]
        places = (offsets + corners) * channels + tf.range(channels)
        if node.attr("include_batch_in_index"):
            places += tf.range(tf.shape(x)[0])[:, None, None, None] * (height * width * channels)
        return y, tf.cast(places, node.attr("Targmax"))

    e.rewrite(node, expanded)


def _source_pool(indices: Value, e: Expander) -> Node:
    """Returns the pool from whose positions alone some indices are computed."""

    def sources(node: Node) -> list[Node]:
        return [] if node.op == _POOL else [x.node for x in node.inputs if e.varies(x)]

    ends = [node for node in reachable([indices.node], sources) if not sources(node)]
    if len(ends) != 1 or ends[0].op != _POOL:
        raise Unexpandable
    return ends[0]


def _restores_places(node: Node, pool: Node, e: Expander) -> bool:
    """Says whether a scatter puts each value where its maximum was. Models spell the indices in
    many ways, so this runs them."""
    x, updates = pool.inputs[0], node.inputs[1]
    rng = np.random.default_rng(0)
    shape = [e.shape(x)[0] or 2, *map(known, e.shape(x)[1:])]
    distinct = rng.permutation(math.prod(shape)).reshape(shape).astype(np.float32) + 1
    feeds: dict[Value, np.ndarray] = {x: distinct}
    for entry in reachable([node], lambda n: [] if n is pool else n.producers):
        if entry.op == "Placeholder" and entry.output() not in feeds:  # Only shapes may matter.
            whole = [size or shape[0] for size in e.shape(entry.output())]
            feeds[entry.output()] = np.zeros(whole, entry.attr("dtype").as_numpy_dtype)
    try:
        maxima, given = evaluate(e.graph, [pool.output(), updates], feeds)
        (result,) = evaluate(
            e.graph, [node.output()], feeds | {updates: maxima.reshape(given.shape)}
        )
    except (GraphError, ValueError):
        return False
    return np.array_equal(result.ravel(), (distinct * np.isin(distinct, maxima)).ravel())


def _unpool(node: Node, e: Expander) -> None:
    """Each pixel has one value that may land on it, where a scatter would compare all with all."""
    pool = _source_pool(node.inputs[0], e)
    height, width, channels = map(known, e.shape(pool.inputs[0])[1:])
    down, across = pool.attr("ksize")[1:3]
    is_tiled = pool.attr("ksize") == pool.attr("strides") and not height % down + width % across
    if not is_tiled or not _restores_places(node, pool, e):
        return

    def repeated(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.reshape(x, [-1, 1, width // across, channels])] * across, 3)

    def expanded(x: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        own = np.arange(down)[:, None, None] * width + np.arange(across).repeat(channels)
        is_here = tf.equal(repeated(_pool(pool, x)[1]), np.int32(own))
        return tf.reshape(tf.where(is_here, repeated(updates), 0.0), shape)

    e.rewrite(node, expanded, pool.inputs[0], *node.inputs[1:])


UNPOOLING = rules("ScatterNd", _unpool)
RULES = rules(_POOL, _pool_with_argmax)
