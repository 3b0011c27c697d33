"""Times one training step of a float model, of tfmot's version of it, and of ours.

    python -m benchmarks.training_step --model=mobilenet_v2 --tfmot_python=ENV/bin/python

Each contender runs in a process of its own, and they take turns step by step, so that a change in
the machine's load falls on all alike. tfmot needs `tensorflow-model-optimization` and `tf_keras`.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import pathlib
import re
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags

# The class in `keras.applications`, its arguments, and the side of an image.
MODELS: dict[str, tuple[str, dict[str, Any], int]] = {
    "mobilenet_v2": ("MobileNetV2", {"alpha": 0.5}, 96),
    "resnet50": ("ResNet50", {}, 64),
    "mobilenet_v1": ("MobileNet", {"alpha": 0.5}, 96),
    "vgg16": ("VGG16", {}, 32),
}
CONTENDERS = ("float", "tfmot", "quantize")
CLASSES = 10
# A node belongs to the first kind whose pattern it matches.
OP_KINDS = {
    "convolutions and products": r":\w*(Conv|MatMul|BiasAddGrad|Pool)\w*$",
    "the optimizer": r"(?i)^sgd/",
    "rounding and the rest": "",
}

_MODEL = flags.DEFINE_enum("model", "mobilenet_v2", list(MODELS), "The network.")
_CONTENDERS = flags.DEFINE_list("contenders", list(CONTENDERS), "Whom to time.")
_THREADS = flags.DEFINE_integer("threads", 0, "TensorFlow's threads; 0 for one on each core.")
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Images in a step.")
_STEPS = flags.DEFINE_integer("steps", 15, "Timed steps, after the first two.")
_WEIGHT_BITS = flags.DEFINE_integer("weight_bits", 8, "The width of our weights.")
_XLA = flags.DEFINE_bool("xla", False, "Compile the step with XLA.")
_CLOCK = flags.DEFINE_enum("clock", "wall", ["wall", "cpu"], "Which seconds to count.")
_TFMOT_PYTHON = flags.DEFINE_string("tfmot_python", sys.executable, "A Python that has tfmot.")
_PROFILE = flags.DEFINE_bool("profile", False, "Show where our step goes, on one thread.")
_WORKER = flags.DEFINE_enum("worker", None, CONTENDERS, "Run as one contender's process.")


def make_step(contender: str) -> Callable[[], object]:
    """Returns a function that trains the contender's model on one batch."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(_THREADS.value)
    tf.config.threading.set_inter_op_parallelism_threads(_THREADS.value)
    if contender == "tfmot":
        import tf_keras as keras
    else:
        import keras

    keras.utils.set_random_seed(0)
    name, options, side = MODELS[_MODEL.value]
    random = np.random.default_rng(0)
    x = random.normal(size=(_BATCH_SIZE.value, side, side, 3)).astype(np.float32)
    y = random.integers(0, CLASSES, len(x))
    model = getattr(keras.applications, name)(
        input_shape=x.shape[1:], weights=None, classes=CLASSES, **options
    )
    _settle_statistics(model, x)
    if contender == "tfmot":
        import tensorflow_model_optimization as tfmot

        model = tfmot.quantization.keras.quantize_model(model)
    elif contender == "quantize":
        import quantize

        model = quantize.prepare(model, x, weight_bits=_WEIGHT_BITS.value, effort="fast")
    optimizer = keras.optimizers.SGD(1e-5, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=_XLA.value)
    # What `fit` runs, without the dataset that `train_on_batch` makes for every call.
    model.make_train_function()
    batches = iter(tf.data.Dataset.from_tensors((x, y)).repeat())
    return lambda: float(model.train_function(batches)["loss"])


def _settle_statistics(model: Any, x: np.ndarray) -> None:
    """Gives batch norms the statistics of a batch, without which activations fade to nothing."""
    norms = [(layer, layer.momentum) for layer in model.layers if hasattr(layer, "moving_mean")]
    for norm, _ in norms:
        norm.momentum = 0.0
    model(x, training=True)
    for norm, momentum in norms:
        norm.momentum = momentum


def serve(contender: str) -> None:
    """Takes a step for each line of input, and answers with its seconds and the peak memory."""
    clock = time.perf_counter if _CLOCK.value == "wall" else time.process_time
    with contextlib.redirect_stdout(sys.stderr):
        step = make_step(contender)
    print("null", flush=True)
    for _ in sys.stdin:
        start = clock()
        step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps([clock() - start, peak]), flush=True)


def _answer(worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout is not None
    if not (line := worker.stdout.readline()):
        sys.exit(f"A contender failed: {worker.args!r}")
    return json.loads(line)


def measure() -> dict[str, np.ndarray]:
    """Returns the seconds and the peak megabytes of each step, for each contender."""
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in _CONTENDERS.value:
            python = _TFMOT_PYTHON.value if name == "tfmot" else sys.executable
            command = [python, "-m", "benchmarks.training_step", *sys.argv[1:], f"--worker={name}"]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[name] = stack.enter_context(
                subprocess.Popen(command, text=True, env=environment, **pipes)
            )
            _answer(workers[name])
        results: dict[str, list[Any]] = {name: [] for name in workers}
        for _ in range(_STEPS.value + 2):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                results[name].append(_answer(worker))
    return {name: np.array(rows) for name, rows in results.items()}


def profile() -> None:
    """Prints the milliseconds of each kind of op. What they leave of the step is dispatch.

    Large convolutions take longer under the profiler, so the parts may add up to more.
    """
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    flags.FLAGS.threads = 1
    step = make_step("quantize")
    whole = min(timeit.repeat(step, number=1, repeat=_STEPS.value)) * 1e3
    with tempfile.TemporaryDirectory() as folder:
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        with tf.profiler.experimental.Profile(folder, options):
            timeit.timeit(step, number=_STEPS.value)
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = xplane_pb2.XSpace.FromString(file.read_bytes()).planes
    least: dict[str, float] = collections.defaultdict(lambda: math.inf)
    for plane in planes:
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            if re.fullmatch(r"[^: ]+:\w+", name):  # A node and its op.
                least[name] = min(least[name], event.duration_ps / 1e9)
    kinds = dict.fromkeys(OP_KINDS, 0.0)
    for name, spent in least.items():
        kinds[next(k for k, pattern in OP_KINDS.items() if re.search(pattern, name))] += spent
    parts = ", ".join(f"{kind} {spent:.1f}" for kind, spent in kinds.items())
    print(f"{_MODEL.value}, {whole:.0f} ms and {len(least):,} ops: {parts}")


def _spread(values: np.ndarray, digits: int) -> str:
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def main(_: list[str]) -> None:
    if _WORKER.value:
        serve(_WORKER.value)
        return
    if _PROFILE.value:
        profile()
        return
    results = measure()
    ours = results.get("quantize", next(iter(results.values())))[2:, 0]
    print(f"{_MODEL.value}, batch {_BATCH_SIZE.value}, {_THREADS.value or 'all'} threads, ", end="")
    print(f"{_CLOCK.value} seconds: median (quartiles)\n")
    print("| | Step | Ratio to ours | First step | Peak MB |\n|---|---|---|---|---|")
    for name, rows in results.items():
        seconds = rows[2:, 0]
        cells = [_spread(seconds, 3), _spread(seconds / ours, 2), f"{rows[0, 0]:.1f}"]
        print(f"| {name} | {' | '.join(cells)} | {rows[-1, 1]:.0f} |")


if __name__ == "__main__":
    app.run(main)
