"""Fine-tunes one Fashion-MNIST model in float, with tfmot's n-bit scheme, and with `quantize`.

    python -m benchmarks.finetuning --tfmot_python=ENV/bin/python

All three start from the same weights, and get the same batches, optimizer and schedule. Our
accuracy is that of the exported file. tfmot's is that of its simulation, which leaves biases in
float. It needs `tensorflow-model-optimization` and `tf_keras`.

The gaps are near the noise of 10,000 test images, so the training images that no model was given
are scored as well.
"""

from __future__ import annotations

import json
import pathlib
import subprocess
import sys
import tempfile
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from absl import app, flags

from benchmarks import datasets

BATCH_SIZE = 64
CALIBRATION_SAMPLES = 512
TEST_IMAGES = 10_000
# Top-1 on the test set and on all unseen images, and minus 100 times the loss on those.
Scores = list[float]

_SEEDS = flags.DEFINE_integer("seeds", 3, "How many float models to train.")
_WEIGHT_BITS = flags.DEFINE_integer("weight_bits", 4, "The width of every layer's weights.")
_SAMPLES = flags.DEFINE_integer("samples", 20_000, "How many training images to use.")
_TRAINING_STEPS = flags.DEFINE_integer("training_steps", 2500, "Steps for the float model.")
_STEPS = flags.DEFINE_integer("steps", 1000, "Steps of fine-tuning.")
_LEARNING_RATE = flags.DEFINE_float("learning_rate", 1e-3, "Adam's, at the start of fine-tuning.")
_DATA = flags.DEFINE_string("data", datasets.FASHION_MNIST, "The folder of Fashion-MNIST.")
_TFMOT_PYTHON = flags.DEFINE_string("tfmot_python", sys.executable, "A Python that has tfmot.")
_TFMOT_ON = flags.DEFINE_list("tfmot_on", [], "Run as tfmot's process, on one file for each seed.")


def make_network() -> Any:
    """Returns a small depthwise-separable network, of layers that tfmot accepts."""
    layers = tf_keras.layers

    def block(x: Any, layer: Any) -> Any:
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(layer(x)))

    image = tf_keras.Input((28, 28, 1))
    x = block(image, layers.Conv2D(8, 3, strides=2, padding="same", use_bias=False))
    for filters, stride in ((16, 2), (32, 1), (48, 2)):
        x = block(x, layers.DepthwiseConv2D(3, stride, padding="same", use_bias=False))
        x = block(x, layers.Conv2D(filters, 1, use_bias=False))
    return tf_keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def train(
    keras: ModuleType, model: Any, data: datasets.Labelled, steps: int, rate: float, seed: int
) -> Any:
    """Trains a model in place with Adam and a cosine decay, and returns it."""
    x, y = map(tf.constant, data)
    order = tf.data.Dataset.range(len(y)).shuffle(len(y), seed).repeat().batch(BATCH_SIZE, True)
    batches = order.map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows)))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)
    return model


def fine_tune(keras: ModuleType, model: Any, data: datasets.Labelled, seed: int) -> Any:
    tf.random.set_seed(seed)  # It has a part in the order of the batches.
    return train(keras, model, data, _STEPS.value, _LEARNING_RATE.value, seed + 1000)


def score(logits: np.ndarray, labels: np.ndarray) -> Scores:
    is_right = 100.0 * (logits.argmax(1) == labels)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels.astype(np.int32), logits)
    return [is_right[:TEST_IMAGES].mean(), is_right.mean(), -100 * float(np.mean(losses))]


def keras_score(model: Any, test: datasets.Labelled) -> Scores:
    return score(model.predict(test[0], batch_size=250, verbose=0), test[1])


def with_tfmot(path: str, data: datasets.Labelled, test: datasets.Labelled, seed: int) -> Scores:
    import tensorflow_model_optimization as tfmot

    api = tfmot.quantization.keras
    scheme = api.experimental.default_n_bit.DefaultNBitQuantizeScheme(
        num_bits_weight=_WEIGHT_BITS.value, num_bits_activation=8
    )
    annotated = api.quantize_annotate_model(tf_keras.models.load_model(path, compile=False))
    return keras_score(fine_tune(tf_keras, api.quantize_apply(annotated, scheme), data, seed), test)


def with_quantize(
    model: Any, data: datasets.Labelled, test: datasets.Labelled, seed: int
) -> dict[str, Scores]:
    import keras

    import quantize
    from tests.oracles import File

    def file_score() -> Scores:
        return score(File.export(qmodel)(test[0])[0], test[1])

    # As a rule, the width holds for the depthwise layers too, as it does in tfmot.
    rules = [quantize.Rule("", weight_bits=_WEIGHT_BITS.value)]
    qmodel = quantize.prepare(model, data[0][:CALIBRATION_SAMPLES], rules=rules)
    before = file_score()
    fine_tune(keras, qmodel, data, seed)
    return {"quantize": file_score(), "quantize, before fine-tuning": before}


def _print_table(results: list[dict[str, Scores]]) -> None:
    print(
        f"W{_WEIGHT_BITS.value}A8, {_STEPS.value} steps; mean and standard deviation over seeds\n"
    )
    print("| | Top-1 (%) | Gap, test set | Gap, all unseen | Gap in loss (0.01) |")
    print("|---|--:|--:|--:|--:|")
    for name in results[0]:
        scores = np.array([result[name] for result in results])
        gaps = np.array([result["float"] for result in results]) - scores
        cells = [f"{x.mean():.2f} ± {x.std(ddof=len(x) > 1):.2f}" for x in (scores[:, 0], *gaps.T)]
        print(f"| {name} | {' | '.join(cells)} |")


def main(_: list[str]) -> None:
    (images, labels), test = datasets.fashion_mnist(_DATA.value)
    data = images[: _SAMPLES.value], labels[: _SAMPLES.value]
    test = tuple(np.concatenate([a, b[_SAMPLES.value :]]) for a, b in zip(test, (images, labels)))
    if paths := _TFMOT_ON.value:
        print(json.dumps([with_tfmot(path, data, test, seed) for seed, path in enumerate(paths)]))
        return
    results = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(pathlib.Path(folder, f"{seed}.h5")) for seed in range(_SEEDS.value)]
        for seed, path in enumerate(paths):
            tf_keras.utils.set_random_seed(seed)
            model = train(tf_keras, make_network(), data, _TRAINING_STEPS.value, 1e-2, seed)
            model.save(path, include_optimizer=False)
            ours = with_quantize(model, data, test, seed)
            reference = keras_score(fine_tune(tf_keras, model, data, seed), test)
            results.append({"float": reference, **ours})
        command = [_TFMOT_PYTHON.value, "-m", "benchmarks.finetuning", *sys.argv[1:]]
        answer = subprocess.check_output([*command, f"--tfmot_on={','.join(paths)}"], text=True)
    for result, scores in zip(results, json.loads(answer.splitlines()[-1])):
        result["tfmot"] = scores
    _print_table(results)


if __name__ == "__main__":
    app.run(main)
