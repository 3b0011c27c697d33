"""Compares the size and the latency of our files with TFLiteConverter's, over the test zoo.

python -m benchmarks.files [--models=mlp,unet] [--threads=1]

The control is the converter's file against a second copy of itself, so it shows the noise.
"""

from __future__ import annotations

import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import flags

from graph_transforms import commands

# The converter's calibrator ends the process on these.
NOT_CONVERTIBLE = ("lstm", "gru")
# Where a file lands in memory changes its speed by a percent or so, so each is loaded often.
LOADS = 9
ROUNDS = 21
ROUND_SECONDS = 0.001


def converter_file(model: Any, inputs: Sequence[Any]) -> bytes:
    """Returns the converter's full-integer file, for a batch of 1 as ours is."""
    import tensorflow as tf

    specs = [tf.TensorSpec((1, *x.shape[1:]), x.dtype, f"x{i}") for i, x in enumerate(inputs)]
    function = tf.function(lambda *xs: model(list(xs) if len(xs) > 1 else xs[0], training=False))
    with commands.silenced_stderr():
        from tensorflow.python.framework import convert_to_constants

        concrete = function.get_concrete_function(*specs)
        frozen = convert_to_constants.convert_variables_to_constants_v2(concrete)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x[None] for x in xs] for xs in zip(*inputs))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        return converter.convert()


def latencies(contents: Sequence[bytes], threads: int) -> list[list[float]]:
    """Returns the median seconds of a call after each load, for each file. They take turns."""
    from ai_edge_litert.interpreter import Interpreter

    def runner(content: bytes) -> Callable[[int], float]:
        interpreter = Interpreter(model_content=content, num_threads=threads)
        with commands.silenced_stderr():
            interpreter.allocate_tensors()
        details = interpreter.get_input_details()
        inputs = [(d["index"], np.ones(d["shape"], d["dtype"])) for d in details]

        def timed(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                for index, array in inputs:
                    interpreter.set_tensor(index, array)
                interpreter.invoke()
            return (time.perf_counter() - start) / calls

        timed(2)
        return timed

    random = np.random.default_rng(0)
    seconds = np.empty((len(contents), LOADS, ROUNDS))
    for load in range(LOADS):
        runners = {i: runner(contents[i]) for i in random.permutation(len(contents))}
        calls = max(1, int(ROUND_SECONDS / runners[0](3)))
        for turn in range(ROUNDS):
            for i in random.permutation(len(contents)):
                seconds[i, load, turn] = runners[i](calls)
    return np.median(seconds, 2).tolist()


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    low, middle, high = statistics.quantiles(b / a for a, b in zip(ours, theirs))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def compare(name: str, threads: int, effort: str) -> str:
    import keras

    import quantize
    from tests import oracles, zoo

    keras.utils.set_random_seed(0)
    model, shapes, dtypes = zoo.ZOO[name](keras)
    inputs = zoo.samples(shapes, dtypes, 16, seed=0)
    zoo.settle(model, inputs)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.tflite")
        quantize.export(quantize.prepare(model, inputs, effort=effort), path, allow_inaccurate=True)
        ours = path.read_bytes()
    try:
        theirs = None if name in NOT_CONVERTIBLE else converter_file(model, inputs)
        times = latencies([ours, theirs, theirs] if theirs else [ours], threads)
    except Exception:  # The peer's failure is a result.
        theirs, times = None, latencies([ours], threads)
    cells = [name, f"{len(ours):,}", f"{min(times[0]) * 1e6:,.1f}"]
    if theirs is None:
        return f"| {' | '.join(cells)} | fails | | | | |"
    is_float = "FLOAT32" in oracles.File(theirs).types
    cells += [
        f"{len(theirs):,}" + " (part float)" * is_float,
        f"{min(times[1]) * 1e6:,.1f}",
        f"{len(ours) / len(theirs):.2f}",
        _ratio(times[0], times[1]),
        _ratio(times[2], times[1]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_list("models", [], "Zoo models; all by default.", flag_values=values)
    flags.DEFINE_integer("threads", 1, "The interpreter's threads.", flag_values=values)
    flags.DEFINE_string("effort", "best", "As for `prepare`.", flag_values=values)

    def run(_: list[str]) -> None:
        commands.import_tensorflow_quietly()
        from tests import zoo

        print("| Model | Bytes | µs | Converter's bytes | µs | Size ratio | Speed-up | Control |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for name in values.models or zoo.ZOO:
            print(compare(name, values.threads, values.effort), flush=True)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
