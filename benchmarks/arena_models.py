"""Networks whose activations are large beside a microcontroller's RAM, and MLPerf Tiny's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from tests.oracles import MODELS


def _convolve(x: Any, filters: int, strides: int = 1) -> Any:
    return layers.Conv2D(filters, 3, strides, "same", activation="relu")(x)


def _classifier(inputs: Any, features: Any) -> Any:
    pool = layers.GlobalAveragePooling2D if features.ndim == 4 else layers.GlobalAveragePooling1D
    return keras.Model(inputs, layers.Dense(10, activation="softmax")(pool()(features)))


def mobilenet_v2(size: int, alpha: float) -> Any:
    return keras.applications.MobileNetV2((size, size, 3), alpha, weights=None, classes=10)


def plain_cnn() -> Any:
    x = inputs = keras.Input((128, 128, 3))
    for filters in (16, 32, 64, 64):
        x = layers.MaxPooling2D()(_convolve(x, filters))
    return _classifier(inputs, x)


def residual() -> Any:
    inputs = keras.Input((96, 96, 3))
    x = _convolve(inputs, 16)
    for filters, strides in ((16, 1), (32, 2), (32, 1), (64, 2), (64, 1)):
        y = layers.Conv2D(filters, 3, padding="same")(_convolve(x, filters, strides))
        x = layers.ReLU()(y + (x if strides == 1 else layers.Conv2D(filters, 1, strides)(x)))
    return _classifier(inputs, x)


def segmenter() -> Any:
    x = inputs = keras.Input((96, 96, 3))
    skips = []
    for filters in (8, 16, 32):
        skips.append(_convolve(_convolve(x, filters), filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = _convolve(x, 64)
    for skip in reversed(skips):
        # The converter writes UpSampling2D with TILE, which tflite-micro lacks.
        x = layers.Concatenate()([layers.Resizing(*skip.shape[1:3], "nearest")(x), skip])
        x = _convolve(x, skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(2, 1)(x))


def raw_audio() -> Any:
    x = inputs = keras.Input((16000, 1))
    for filters, size, strides in ((32, 80, 4), (32, 3, 1), (64, 3, 1), (64, 3, 1)):
        x = layers.Conv1D(filters, size, strides, "same", activation="relu")(x)
        x = layers.MaxPooling1D(4)(x)
    return _classifier(inputs, x)


def _mlperf_tiny(name: str) -> Any:
    import tf_keras

    return tf_keras.models.load_model(MODELS / "mlperf_tiny" / name, compile=False)


NETWORKS: dict[str, Callable[[], Any]] = {
    "mobilenet_v2_0.35_160": functools.partial(mobilenet_v2, 160, 0.35),
    "mobilenet_v2_1.0_224": functools.partial(mobilenet_v2, 224, 1.0),
    "plain_cnn": plain_cnn,
    "residual": residual,
    "segmenter": segmenter,
    "raw_audio": raw_audio,
}
MLPERF_TINY: dict[str, Callable[[], Any]] = {
    name: functools.partial(_mlperf_tiny, path)
    for name, path in {
        "keyword_spotting": "kws_ref_model",
        "visual_wake_words": "vww_96.h5",
        "streaming_wake_word": "str_ww_ref_model.h5",
        "anomaly_detection": "ad01/ad01.h5",
    }.items()
}
