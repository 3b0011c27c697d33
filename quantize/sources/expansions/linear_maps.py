"""Fuses a short Fourier transform with the linear ops around it, into one matrix.

A window, padding, a transform, fixed gains, a slice and a real part are each linear along the last
axis. So a DCT is one dense layer, and a short-time transform is a strided convolution.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value, reachable
from quantize.sources.expansions import fourier, framing
from quantize.sources.expansions.expander import Expander, known, rules, sizes

Step = Callable[[np.ndarray], np.ndarray]  # What an op does to rows of values.
_PARTS: dict[str, Step] = {"Real": np.real, "Imag": np.imag, "Conj": np.conj, "Neg": np.negative}


class _Map(NamedTuple):
    """A value as `source @ matrix`. A complex source has rows for both its parts, real first."""

    source: Value
    matrix: np.ndarray


def _is_complex(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_complex


def _last_axis_slice(node: Node, rank: int) -> slice | None:
    begin, end, strides = (value.constant for value in node.inputs[1:])
    if begin is None or end is None or strides is None:
        return None
    last = len(begin) - 1
    from_start, to_end, dots = (node.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis"))
    is_whole = (from_start & to_end | dots) % 2**last == 2**last - 1 and (strides[:-1] == 1).all()
    reaches_last = 0 < dots < 2**last or (not dots and last == rank - 1)
    if not (is_whole and reaches_last) or node.attr("new_axis_mask") | node.attr(
        "shrink_axis_mask"
    ):
        return None
    start, stop = (
        None if m >> last & 1 else v[-1] for m, v in ((from_start, begin), (to_end, end))
    )
    return slice(start, stop, strides[-1])


def _step(node: Node, e: Expander) -> tuple[Value, Step] | None:
    """Returns a node's operand and what it does to it, if that is linear along the last axis."""
    operands = list(filter(e.varies, node.inputs))
    if len(operands) != 1 or node is e.graph.sink or not node.output().shape:
        return None
    (x,) = operands
    if not x.shape or not x.shape[-1] or x.shape[:-1] != e.shape(node.output())[:-1]:
        return None
    other = next((value.constant for value in node.inputs if value is not x), None)
    if node.op in fourier.TRANSFORMS:
        n = fourier.length(node, x.shape[-1])
        return x, functools.partial(getattr(np.fft, node.op.lower()), n=n)
    if node.op in _PARTS:
        return x, _PARTS[node.op]
    if node.op == "Cast" and x.dtype == tf.float32 and _is_complex(node.output()):
        return x, np.asarray
    if node.op == "StridedSlice" and (kept := _last_axis_slice(node, len(x.shape))):
        return x, lambda rows: rows[:, kept]
    if other is None:
        return None
    if node.op == "Pad":
        return (x, lambda rows: np.pad(rows, [(0, 0), other[-1]])) if not other[:-1].any() else None
    if node.op == "Complex" and x is node.inputs[0] and not other.any():
        return x, np.asarray
    is_row = other.size in (1, *other.shape[-1:])
    return (x, lambda rows: rows * other.ravel()) if node.op == "Mul" and is_row else None


def _fits(rows: int, y: Value) -> bool:
    return rows * known((y.shape or (None,))[-1]) * (1 + _is_complex(y)) <= fourier.MAX_WEIGHTS


def _starting_map(transform: Node, e: Expander) -> _Map | None:
    """Returns the map from as far before a transform as is linear, if its matrix is small."""
    x, steps = transform.output(), list[Step]()
    while x.node.op != "StridedSlice" and (found := _step(x.node, e)):
        x, steps = found[0], [found[1], *steps]
    size = known(e.shape(x)[-1])
    if not steps or not _fits(size * (1 + _is_complex(x)), transform.output()):
        return None
    rows = np.concatenate([np.eye(size), 1j * np.eye(size)]) if _is_complex(x) else np.eye(size)
    return _Map(x, functools.reduce(lambda rows, step: step(rows), steps, rows))


def _convolve(frames: framing.Frames, blocks: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
    *leading, length = sizes(signal := frames.signal(blocks))
    image = tf.reshape(signal, [functools.reduce(lambda a, b: a * b, leading, 1), 1, length, 1])
    y = tf.nn.conv2d(image, fourier.weights(matrix[None, :, None]), [1, frames.hop], "VALID")
    return tf.reshape(y, [*leading, *sizes(y)[2:]])


def _write(y: Value, found: _Map, e: Expander) -> None:
    frames = framing.find(found.source, e)

    def expanded(x: tf.Tensor) -> tf.Tensor:
        x = tf.concat([tf.math.real(x), tf.math.imag(x)], -1) if x.dtype.is_complex else x
        apply = functools.partial(_convolve, frames) if frames else fourier.product
        real = apply(x, found.matrix.real)
        return tf.complex(real, apply(x, found.matrix.imag)) if _is_complex(y) else real

    e.rewrite(y.node, expanded, frames.blocks if frames else found.source)


def _fuse(node: Node, e: Expander) -> None:
    e.shape(node.output())
    if node in e.cache or (start := _starting_map(node, e)) is None:
        return
    maps = {node: start}

    def onward(before: Node) -> list[Node]:
        source, matrix = maps[before]
        for reader in before.consumers:
            if (found := _step(reader, e)) and _fits(len(matrix), reader.output()):
                maps[reader] = _Map(source, found[1](matrix))
        return [reader for reader in before.consumers if reader in maps]

    e.cache.update(reachable([node], onward))
    for last, found in maps.items():
        if any(use.node not in maps for use in last.output().uses):
            _write(last.output(), found, e)


RULES = rules("|".join(fourier.TRANSFORMS), _fuse)
