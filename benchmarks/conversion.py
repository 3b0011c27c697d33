"""Times the ways from a model to a file, against TFLiteConverter and tfmot.

python -m benchmarks.conversion [--models=MobileNetV2] [--threads=1] [--tfmot_python=ENV/bin/python]

Each measurement has a process of its own. Imports and building the float model are not timed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

# Each line of the table: the work, our contender and the peer's.
RACES = [
    ("Trained model to checked file", "export", "tfmot"),
    ('Float model to file, `effort="fast"`', "fast", "converter"),
    ('Float model to file, `effort="best"`', "best", "converter"),
]


def make_work(contender: str, name: str, count: int, path: pathlib.Path) -> Callable[[], object]:
    import numpy as np
    import tensorflow as tf

    if contender == "tfmot":
        import tf_keras as keras
    else:
        import keras
    from tests import zoo

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
    images = np.random.default_rng(0).standard_normal((count, 224, 224, 3), np.float32)
    zoo.settle(model, [images[:4]])

    def convert(source: Any) -> None:
        converter = tf.lite.TFLiteConverter.from_keras_model(source)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if contender == "converter":
            converter.representative_dataset = lambda: ([image[None]] for image in images)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        path.write_bytes(converter.convert())

    if contender == "tfmot":
        import tensorflow_model_optimization as tfmot

        model = tfmot.quantization.keras.quantize_model(model)
        model(images[:2], training=True)
    if contender in ("tfmot", "converter"):
        return lambda: convert(model)

    from quantize import export, prepare

    if contender == "export":
        qmodel = prepare(model, images[:4], effort="fast")
        return lambda: export(qmodel, path, allow_inaccurate=True)
    return lambda: export(prepare(model, images, effort=contender), path, allow_inaccurate=True)


def serve(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = pathlib.Path(folder, "model.tflite")
        work = make_work(options.worker, options.models, options.samples, path)
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def measure(contender: str, model: str, options: argparse.Namespace) -> list[float] | None:
    """Returns the seconds and the peak megabytes of one run, or None if it fails."""
    python = options.tfmot_python if contender == "tfmot" else sys.executable
    flags = [f"--worker={contender}", f"--models={model}", f"--samples={options.samples}"]
    cores = sorted(os.sched_getaffinity(0))[: options.threads or None]
    result = subprocess.run(
        [python, "-m", "benchmarks.conversion", *flags],
        capture_output=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    return json.loads(result.stdout.splitlines()[-1]) if result.returncode == 0 else None


def cells(runs: list[list[float] | None]) -> str:
    done = [run for run in runs if run]
    if len(done) < len(runs):
        return "fails | "
    return f"{statistics.median(run[0] for run in done):.2f} | {max(run[1] for run in done):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="MobileNetV2,ResNet50,MobileNet,ResNet50V2")
    parser.add_argument("--contenders", default="export,tfmot,fast,best,converter")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--threads", type=int, default=0, help="Cores to use; 0 for all.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tfmot_python", default=sys.executable)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        serve(options)
        return
    print("| Model | Work | Ours, s | MB | Peer, s | MB | Speed-up (least-most) |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for model in options.models.split(","):
        runs: dict[str, list[Any]] = {name: [] for name in options.contenders.split(",")}
        for _ in range(options.repeats):
            for contender, results in runs.items():
                results.append(measure(contender, model, options))
        for work, ours, peer in RACES:
            if ours in runs:
                theirs = runs.get(peer, [None])
                ratios = sorted(b[0] / a[0] for a, b in zip(runs[ours], theirs) if a and b)
                spread = (
                    ratios and f"{statistics.median(ratios):.1f} ({ratios[0]:.1f}-{ratios[-1]:.1f})"
                )
                row = [model, work, cells(runs[ours]), cells(theirs), spread or ""]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
