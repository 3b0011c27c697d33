"""Fourier transforms as products with constant matrices, on real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node
from quantize.analysis.waveforms import FOURIER_WEIGHTS
from quantize.sources.expansions.expander import (
    Expander,
    constant,
    fit_last_axis,
    known,
    rules,
    sizes,
)

TRANSFORMS = ("FFT", "IFFT", "RFFT", "IRFFT")
MAX_WEIGHTS = 2**17  # A transform whose matrices would be larger is factored.
Parts = tuple[tf.Tensor, tf.Tensor | None]  # Real and imaginary. None stands for zeros.


def length(node: Node, size: int) -> int:
    """Returns the length of a transform whose input's last axis has a size."""
    return int(constant(node.inputs[1])[-1]) if "RFFT" in node.op else size


def weights(matrix: np.ndarray) -> tf.Tensor:
    """The sine of a multiple of pi must be zero, or a channel's scale would be that of noise."""
    exact = np.where(np.abs(matrix) < 1e-10 * np.abs(matrix).max(), 0, matrix)
    return tf.constant(exact, tf.float32, name=FOURIER_WEIGHTS)


def product(x: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
    """Multiplies the last axis by a real matrix."""
    return tf.matmul(x, weights(matrix)) if x.shape.rank > 1 else product(x[None], matrix)[0]


def _waves(rows: int, columns: int, period: int) -> np.ndarray:
    """A negative period gives those of an inverse transform."""
    return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / period)


def _complex_product(
    parts: Parts, matrix: np.ndarray, swaps: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """With `swaps`, it acts on the last axis but one, and the last two trade places."""
    x, imaginary = parts
    if imaginary is not None:
        x, matrix = tf.concat([x, imaginary], -1 - swaps), np.concatenate([matrix, 1j * matrix])
    x = tf.linalg.matrix_transpose(x) if swaps else x
    return product(x, matrix.real), product(x, matrix.imag)


def _each(function: Callable[[tf.Tensor], tf.Tensor], parts: Parts) -> Parts:
    return function(parts[0]), None if parts[1] is None else function(parts[1])


def _dft(parts: Parts, period: int, count: int, gain: float) -> Parts:
    """Returns the first `count` terms, by one round of Cooley and Tukey's factoring."""
    *leading, size = sizes(parts[0])
    n = abs(period)
    first = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    if first == 1:
        return _complex_product(parts, gain * _waves(size, count, period))
    second = n // first
    rows, columns = -(-size // second), -(-count // first)
    parts = _each(lambda x: tf.reshape(fit_last_axis(x, rows * second), [-1, rows, second]), parts)
    x, y = _complex_product(parts, _waves(rows, first, period // second), swaps=True)
    twiddles = _waves(second, first, period)
    cos, sin = np.float32(twiddles.real), np.float32(twiddles.imag)
    parts = x * cos - y * sin, x * sin + y * cos
    parts = _complex_product(parts, gain * _waves(second, columns, period // first), swaps=True)

    def in_order(x: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tf.linalg.matrix_transpose(x), [*leading, columns * first])
        return fit_last_axis(flat, count)

    return _each(in_order, parts)


def transform(node: Node, parts: Parts) -> Parts:
    """Computes a transform that is too long for one matrix."""
    size = known(parts[0].shape[-1])
    n = length(node, size)
    size = min(size, n // 2 + 1 if node.op == "IRFFT" else n)
    parts = _each(lambda x: fit_last_axis(x, size), parts)
    if node.op in ("FFT", "RFFT"):
        return _dft(parts, n, n if node.op == "FFT" else n // 2 + 1, 1.0)
    if node.op == "IFFT":
        return _dft(parts, -n, n, 1 / n)
    # Every bin also stands for its mirror image, but for the two that are their own.
    shares = np.where(2 * np.arange(size) % n, 1, 0.5).astype(np.float32)
    return _dft(_each(lambda x: x * shares, parts), -n, n, 2 / n)[0], None


def _by_axis(node: Node, e: Expander) -> None:
    """Writes a transform over two or three axes as one for each."""
    kind, rank = node.op[:-2], int(node.op[-2])
    lengths = constant(node.inputs[1]).tolist() if "RFFT" in kind else None

    def expanded(x: tf.Tensor) -> tf.Tensor:
        x = tf.signal.rfft(x, lengths[-1:]) if lengths and kind == "RFFT" else x
        for axis in range(-rank, -1 if lengths else 0):
            order = np.arange(x.shape.rank)
            order[[axis, -1]] = order[[-1, axis]]
            rows = x if axis == -1 else tf.transpose(x, order)
            rows = fit_last_axis(rows, lengths[axis]) if lengths else rows
            rows = tf.signal.ifft(rows) if kind.startswith("I") else tf.signal.fft(rows)
            x = rows if axis == -1 else tf.transpose(rows, order)
        return tf.signal.irfft(x, lengths[-1:]) if lengths and kind == "IRFFT" else x

    e.rewrite(node, expanded, node.inputs[0])


BY_AXIS = rules("|".join(f"{kind}{rank}D" for kind in TRANSFORMS for rank in (2, 3)), _by_axis)
