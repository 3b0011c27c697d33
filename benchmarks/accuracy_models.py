"""The models of the accuracy benchmark, each with its samples and its float results."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.datasets import fashion_mnist

CALIBRATION_SAMPLES = 1000
PATCH = 48  # The side of a super-resolution model's input.


@dataclasses.dataclass(frozen=True)
class Case:
    model: Any  # As `quantize.prepare` takes it, along with `options`.
    options: dict[str, Any]
    converter: Callable[[], Any]  # Makes a TFLiteConverter for the model.
    predict: Callable[[np.ndarray], np.ndarray]  # In float TensorFlow.
    calibration: np.ndarray
    x: np.ndarray
    y: np.ndarray  # Labels, or sharp images.


def _frozen(path: pathlib.Path, source: str, result: str, *arrays: np.ndarray) -> Case:
    shapes = {source: [1, *arrays[0].shape[1:]]}

    def converter() -> Any:
        make = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph
        return make(str(path), [source], [result], shapes)

    def predict(x: np.ndarray) -> np.ndarray:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
            return np.concatenate([session.run(f"{result}:0", {f"{source}:0": [s]}) for s in x])

    options = {"inputs": [source], "outputs": [result], "input_shapes": shapes}
    return Case(path, options, converter, predict, *arrays)


def _keras(model: Any, *arrays: np.ndarray) -> Case:
    def converter() -> Any:
        return tf.lite.TFLiteConverter.from_keras_model(model)

    return Case(model, {}, converter, lambda x: model.predict(x, 256, verbose=0), *arrays)


def _speech(path: pathlib.Path, stride: int = 1) -> tuple[np.ndarray, ...]:
    clips, split = np.load(path), CALIBRATION_SAMPLES
    x = np.ascontiguousarray(clips["x"][:, ::stride])
    return x[:split], x[split:], clips["y"][split:]


def _arm(name: str, stride: int, models: pathlib.Path, cache: pathlib.Path) -> Case:
    clips = _speech(models / "speech_commands/arm_mfcc_49x10.npz", stride)
    return _frozen(models / f"arm_kws/{name}.pb", "Mfcc", "labels_softmax", *clips)


def _mlperf(models: pathlib.Path, cache: pathlib.Path) -> Case:
    path = str(models / "mlperf_tiny/kws_ref_model")

    def predict(x: np.ndarray) -> np.ndarray:
        loaded = tf.saved_model.load(path)
        return tf.nest.flatten(loaded.signatures["serving_default"](tf.constant(x)))[0].numpy()

    clips = _speech(models / "speech_commands/mlperf_mfcc_49x10.npz")
    return Case(path, {}, lambda: tf.lite.TFLiteConverter.from_saved_model(path), predict, *clips)


def _gesture(models: pathlib.Path, cache: pathlib.Path) -> Case:
    import tf_keras

    model = tf_keras.models.load_model(models / "hand_gesture/keypoint_classifier.hdf5")
    points = np.load(models / "hand_gesture/keypoint.npz")
    return _keras(model, points["x_train"][:CALIBRATION_SAMPLES], points["x"], points["y"])


def mobilenet_v3_like(x: Any) -> Any:
    def normalised(layer: Any, x: Any, activation: str | None) -> Any:
        x = layers.BatchNormalization(momentum=0.9)(layer(x))
        return layers.Activation(activation)(x) if activation else x

    def pointwise(x: Any, channels: int, activation: str | None) -> Any:
        return normalised(layers.Conv2D(channels, 1, use_bias=False), x, activation)

    x = normalised(layers.Conv2D(16, 3, 2, "same", use_bias=False), x, "hard_swish")
    blocks = [(32, 24, 2, "relu"), (72, 24, 1, "relu"), (72, 40, 2, "hard_swish")]
    for inner, channels, stride, activation in [*blocks, (120, 40, 1, "hard_swish")]:
        depthwise = layers.DepthwiseConv2D(3, stride, "same", use_bias=False)
        y = normalised(depthwise, pointwise(x, inner, activation), activation)
        if activation == "hard_swish":
            gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
            gate = layers.Conv2D(inner // 4, 1, activation="relu")(gate)
            y = y * layers.Conv2D(inner, 1, activation="hard_sigmoid")(gate)
        y = pointwise(y, channels, None)
        x = x + y if stride == 1 else y
    return layers.GlobalAveragePooling2D()(pointwise(x, 128, "hard_swish"))


class Positions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(x: Any, width: int = 48) -> Any:
    x = Positions()(layers.Reshape((16, width))(layers.Conv2D(width, 7, 7)(x)))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(y, y)
        y = layers.Dense(2 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(y)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))


def _fashion(body: Callable[[Any], Any], models: pathlib.Path, cache: pathlib.Path) -> Case:
    (x, y), test = fashion_mnist()
    keras.utils.set_random_seed(0)
    image = keras.Input(x.shape[1:])
    model = keras.Model(image, layers.Dense(10, "softmax")(body(image)))
    path = cache / f"{body.__name__}.weights.h5"
    if not path.exists():
        trainer, epochs, batch = keras.Model(image, model.output), 2, 100
        rate = keras.optimizers.schedules.CosineDecay(4e-3, epochs * len(x) // batch)
        trainer.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
        trainer.fit(x, y, batch, epochs, verbose=0)
        model.save_weights(path)
    model.load_weights(path)
    return _keras(model, x[:CALIBRATION_SAMPLES], *test)


def _upscaler(file: str, models: pathlib.Path, cache: pathlib.Path) -> Case:
    """Takes the luma of the photographs that scikit-learn and Matplotlib ship, tile by tile."""
    from matplotlib import cbook
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    photos.append(Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    side = 2 * PATCH
    tiles = [
        photo.convert("L").crop((left, top, left + side, top + side))
        for photo in photos
        for top in range(0, photo.height - side + 1, side)
        for left in range(0, photo.width - side + 1, side)
    ]
    halved = [tile.resize((PATCH, PATCH), Image.Resampling.BICUBIC) for tile in tiles]
    x, y = (np.array(images, np.float32)[..., None] / 255 for images in (halved, tiles))
    return _frozen(models / file, "IteratorGetNext", "NCHW_output", x[::2], x[1::2], y[1::2])


Loader = Callable[[pathlib.Path, pathlib.Path], Case]
_ARM_STRIDES = {"DS_CNN_S": 1, "DS_CNN_M": 1, "CNN_S": 1, "DNN_S": 2, "Basic_LSTM_S": 1, "GRU_S": 2}
CLASSIFIERS: dict[str, Loader] = {
    "mlperf_ds_cnn": _mlperf,
    **{name: functools.partial(_arm, name, stride) for name, stride in _ARM_STRIDES.items()},
    "hand_gesture": _gesture,
    "mobilenet_v3_like": functools.partial(_fashion, mobilenet_v3_like),
    "transformer": functools.partial(_fashion, transformer),
}
UPSCALERS: dict[str, Loader] = {
    "ESPCN": functools.partial(_upscaler, "espcn/ESPCN_x2.pb"),
    "FSRCNN": functools.partial(_upscaler, "fsrcnn/FSRCNN_x2.pb"),
}
