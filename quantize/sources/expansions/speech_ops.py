"""AudioSpectrogram and Mfcc, the front end of TensorFlow 1's speech models, in `tf.signal` ops."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node
from quantize.sources.expansions import fourier
from quantize.sources.expansions.expander import Expander, constant, known

_LEAST_ENERGY = 1e-12  # Where the Mfcc kernel cuts off its logarithm.


def _spectrogram(node: Node, e: Expander) -> None:
    def expanded(samples: tf.Tensor) -> tf.Tensor:
        window, hop = node.attr("window_size"), node.attr("stride")
        length = 1 << (window - 1).bit_length()
        hann = np.float32(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window) / window))
        frames = tf.signal.frame(tf.transpose(samples), window, hop) * hann
        magnitudes = tf.abs(tf.signal.rfft(frames, [length]))
        return tf.square(magnitudes) if node.attr("magnitude_squared") else magnitudes

    e.rewrite(node, expanded)


def _mel_filters(node: Node, bins: int) -> np.ndarray:
    low, high = (node.attr(f"{end}_frequency_limit") for end in ("lower", "upper"))
    spacing, places = constant(node.inputs[1]).item() / 2 / (bins - 1), np.arange(bins)

    def mel(hertz: np.ndarray) -> np.ndarray:
        return np.log1p(hertz / 700)

    peaks = np.linspace(mel(low), mel(high), node.attr("filterbank_channel_count") + 2)
    triangles = 1 - np.abs(mel(places[:, None] * spacing) - peaks[1:-1]) / (peaks[1] - peaks[0])
    is_used = (places >= int(1.5 + low / spacing)) & (places <= int(high / spacing))
    return triangles.clip(0) * is_used[:, None]


def _mfcc(node: Node, e: Expander) -> None:
    power = node.inputs[0]
    filters = _mel_filters(node, known(e.shape(power)[-1]))
    count, is_square = filters.shape[1], power.node.op == "Square"
    angles = np.outer(np.arange(count) + 0.5, np.arange(node.attr("dct_coefficient_count")))

    def expanded(x: tf.Tensor) -> tf.Tensor:
        bands = fourier.product(tf.abs(x) if is_square else tf.sqrt(x), filters)
        logs = tf.math.log(tf.maximum(bands, _LEAST_ENERGY))
        return fourier.product(logs, np.sqrt(2 / count) * np.cos(np.pi / count * angles))

    e.rewrite(node, expanded, power.node.inputs[0] if is_square else power)


RULES = {"AudioSpectrogram": _spectrogram, "Mfcc": _mfcc}
