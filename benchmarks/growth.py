"""Times all else that users wait for, at a usual size and at ten times that.

python -m benchmarks.growth [--models=lstm,transformer,convnet,data]
"""

from __future__ import annotations

import argparse
import gc
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from graph_transforms import commands

# The usual size of each: steps, blocks, blocks, and samples.
SIZES = {"lstm": 20, "transformer": 2, "convnet": 10, "data": 100}


def build(name: str, size: int) -> tuple[Any, np.ndarray]:
    import keras

    layers = keras.layers
    keras.utils.set_random_seed(0)
    shape = {"lstm": (size, 16), "transformer": (32, 64)}.get(name, (16, 16, 16))
    x = inputs = keras.Input(shape)
    if name == "lstm":
        x = layers.LSTM(64)(x)
    elif name == "transformer":
        for _ in range(size):
            y = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(4, 16)(y, y)
            x = x + layers.Dense(64)(layers.Dense(128, "gelu")(layers.LayerNormalization()(x)))
        x = layers.GlobalAveragePooling1D()(x)
    else:
        for _ in range(SIZES["convnet"] if name == "data" else size):
            y = layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x))
            x = layers.ReLU()(0.7 * y + x) if name == "convnet" else layers.ReLU()(y)
        x = layers.GlobalAveragePooling2D()(x)
    count = size if name == "data" else 64
    samples = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    return keras.Model(inputs, layers.Dense(10)(x)), samples


def time_paths(name: str, size: int, folder: pathlib.Path) -> dict[str, float]:
    import keras

    import quantize

    seconds = {}

    def timed(work: str, function: Callable[[], Any]) -> Any:
        gc.collect()  # Or this work would pay for the last model's graphs.
        start = time.perf_counter()
        result = function()
        seconds[work] = time.perf_counter() - start
        return result

    model, x = build(name, size)
    y, file, saved = model.predict(x, verbose=0), folder / "model.tflite", folder / "q.keras"
    timed("inspect", lambda: quantize.inspect(model))
    timed("prepare, fast", lambda: quantize.prepare(model, x, effort="fast"))
    qmodel = timed("prepare, best", lambda: quantize.prepare(model, x))
    report = timed("export", lambda: quantize.export(qmodel, file, allow_inaccurate=True))
    timed("first predict", lambda: qmodel.predict(x, verbose=0))
    timed("predict", lambda: qmodel.predict(x, verbose=0))
    comparison = timed("compare", lambda: quantize.compare(model, file, x))
    timed("report", lambda: comparison.save_html(folder / "report.html"))
    timed("save", lambda: qmodel.save(saved))
    timed("load", lambda: keras.models.load_model(saved))
    qmodel.compile(keras.optimizers.Adam(1e-6), "mse")
    timed("first epoch", lambda: qmodel.fit(x, y, verbose=0))
    timed("next epoch", lambda: qmodel.fit(x, y, verbose=0))
    if name != "lstm":  # Its two layers leave nothing to search.
        budget = int(0.9 * report.bytes)
        timed("choose_widths", lambda: quantize.choose_widths(model, x, max_bytes=budget))
    return seconds


def command_seconds(*arguments: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "quantize", *arguments], capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(SIZES))
    names = parser.parse_args().models.split(",")
    print(f"`--help`: {command_seconds('convert', '--help'):.2f} s. ", end="")
    print(f"A usage error: {command_seconds('convert', '--wrong'):.2f} s.\n")
    commands.import_tensorflow_quietly()
    with tempfile.TemporaryDirectory() as folder:
        time_paths("convnet", 4, pathlib.Path(folder))  # Pays for the imports.
        columns = {
            f"{name} {SIZES[name]} / {10 * SIZES[name]}": [
                time_paths(name, factor * SIZES[name], pathlib.Path(folder)) for factor in (1, 10)
            ]
            for name in names
        }
    print(f"| Seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for work in dict.fromkeys(work for small, _ in columns.values() for work in small):
        cells = [f"{a[work]:.2f} / {b[work]:.2f}" if work in a else "" for a, b in columns.values()]
        print(f"| {work} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
