"""Train, quantize and export a small digit classifier. Nothing is downloaded."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from absl import flags

from graph_transforms import paths
from quantize.cli import running

USAGE = """
usage: quantize demo [--output=digits.tflite] [--report=digits.html]

Trains a small network on scikit-learn's handwritten digits, quantizes it, fine-tunes it with 4-bit
weights, and prints the accuracy and size of each file beside the float model's.
"""
_TEST_SAMPLES = 500
_BATCH_SIZE = 32
_EPOCHS, _FINETUNE_EPOCHS = 15, 4


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "Where to keep the last .tflite file.", values)
    flags.DEFINE_string("report", None, "An HTML page to write, on where accuracy went.", values)


def _digits() -> tuple[Any, Any]:
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    x, x_test, y, y_test = model_selection.train_test_split(
        digits.images[..., None] / 16, digits.target, test_size=_TEST_SAMPLES, random_state=0
    )
    return (x.astype("float32"), y), (x_test, y_test)


def _network() -> Any:
    import keras

    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Conv2D(16, 3, use_bias=False, name="conv1"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ReLU(),
        keras.layers.Conv2D(32, 3, activation="relu", name="conv2"),
        keras.layers.MaxPooling2D(name="pool"),
        keras.layers.Flatten(),
        keras.layers.Dense(96, activation="relu", name="hidden"),
        keras.layers.Dense(10, name="logits"),
    ]
    return keras.Sequential(layers, name="digits")


def _fit(model: Any, data: Any, description: str, epochs: int, learning_rate: float) -> None:
    import keras

    from quantize import progress

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    with progress.bar(description, epochs) as advance:
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: advance(1))
        model.fit(*data, batch_size=_BATCH_SIZE, epochs=epochs, verbose=0, callbacks=[callback])


def run(values: flags.FlagValues) -> None:
    paths.check_paths(None, read=[], write=[values.output, values.report])
    with running.working_on(None), tempfile.TemporaryDirectory() as folder:
        from quantize.inspection import Comparison, compare
        from quantize.litert.exporting import export
        from quantize.preparation import prepare

        train, test = _digits()
        print(f"Training on {len(train[0]):,} handwritten digits, testing on {_TEST_SAMPLES}.")
        model = _network()
        _fit(model, train, "Training", _EPOCHS, 3e-3)

        def measure(qmodel: Any, path: str | None = None, layers: bool = False) -> Comparison:
            path = path or os.path.join(folder, "digits.tflite")
            export(qmodel, path)
            return compare(qmodel, path, test, layers=layers)

        results = {"8-bit weights": measure(prepare(model, train))}
        qmodel = prepare(model, train, weight_bits=4)
        results["4-bit weights"] = measure(qmodel)
        _fit(qmodel, train, "Fine-tuning", _FINETUNE_EPOCHS, 1e-4)
        last = results["4-bit, fine-tuned"] = measure(qmodel, values.output, bool(values.report))

    print(f"\n{'':18}{'top-1':>8}{'changed':>9}{'bytes':>9}")
    print(f"{'float':18}{last.float_accuracy:8.1%}{'':9}{last.float_bytes:9,}")
    for name, result in results.items():
        print(f"{name:18}{result.accuracy:8.1%}{result.changed:9.1%}{result.bytes:9,}")
    print("\nEach integer row is a .tflite file with no float tensor, run in LiteRT.")
    if values.report:
        last.save_html(values.report)
