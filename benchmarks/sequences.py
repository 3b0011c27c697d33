"""Measures recurrent layers as loops, and models as streams.

python -m benchmarks.sequences [--parts=loops,keywords,streams,training]

It needs the three builds of tflite-micro and the models in ../shared. An arena is the most that any
build used. Times are LiteRT's on one thread.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from absl import flags

from graph_transforms import commands

Rows = Iterator[tuple[Any, ...]]


def _arena(file: Any) -> int:
    from tests.quantize.memory.support import on_builds

    inputs = [np.zeros(port.shape, port.dtype) for port in file.report.inputs]
    return max(on_builds(file.content, inputs, runs=1)[1])


def _microseconds(file: Any) -> int:
    interpreter, times = file.interpreter(num_threads=1), []
    for _ in range(200):
        start = time.perf_counter()
        interpreter.invoke()
        times.append(time.perf_counter() - start)
    return round(1e6 * min(times))


def _prepared(shape: tuple[int, ...], network: Any, target: str) -> tuple[Any, Any]:
    import keras

    import quantize
    from tests.oracles import normal

    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape)
    model = keras.Model(inputs, keras.layers.Dense(3)(network(inputs)))
    return model, quantize.prepare(model, normal(16, *shape), target=target, effort="fast")


def loops() -> Rows:
    """40 units on 10 features. With an open batch, every step is written out."""
    from keras import layers

    from tests.oracles import File

    yield "Layer", "Steps", "Ops", "Bytes beside the weights", "Arena", "LiteRT µs", "Written out"
    for name, steps in (("LSTM", 20), ("LSTM", 80), ("GRU", 80)):
        model, qmodel = _prepared((steps, 10), layer := getattr(layers, name)(40), "tflite-micro")
        file, (_, on_litert) = File.export(qmodel), _prepared((steps, 10), layer, "litert")
        rolled, flat = (File.export(on_litert, batch_size=size) for size in (1, None))
        sizes = sum(file.report.ops.values()), len(file.content) - model.count_params()
        written_out = f"{_microseconds(flat)} µs, {len(flat.content):,} bytes"
        yield name, steps, *sizes, _arena(file), _microseconds(rolled), written_out


def keywords() -> Rows:
    import quantize
    from benchmarks.accuracy_models import CLASSIFIERS as cases
    from tests.oracles import MODELS, File

    yield "Model", "Float top-1", "The file's", "Ops", "Bytes", "Arena"
    for name in ("Basic_LSTM_S", "GRU_S"):
        case = cases[name](MODELS, None)
        qmodel = quantize.prepare(
            case.model, case.calibration, target="tflite-micro", **case.options
        )
        file = File.export(qmodel)
        scores = (np.mean(y.argmax(1) == case.y) for y in (case.predict(case.x), *file(case.x)))
        sizes = sum(file.report.ops.values()), len(file.content), _arena(file)
        yield name, *(f"{score:.2%}" for score in scores), *sizes


def _tcn(x: Any) -> Any:
    from keras import layers

    x = layers.Conv1D(32, 1)(x)
    for rate in (1, 2, 4, 8, 16):
        x = x + layers.Conv1D(32, 3, padding="causal", dilation_rate=rate, activation="relu")(x)
    return x


def streams() -> Rows:
    import quantize
    from tests.oracles import MODELS, File

    clips = np.load(MODELS / "mlperf_tiny/str_ww_calibration_samples.npz")["specs"]
    path = MODELS / "mlperf_tiny/str_ww_ref_model.h5"
    models = {
        "TCN over 128 frames": _prepared((128, 16), _tcn, "tflite-micro")[1],
        "MLPerf streaming wake word": quantize.prepare(path, clips, target="tflite-micro"),
    }
    yield "Model", "Whole MACs", "MACs for one frame", "Share", "Whole arena", "Stream's arena"
    for name, qmodel in models.items():
        files = [File.export(qmodel, stream_frames=frames) for frames in (None, 1)]
        whole, part = (file.report.macs for file in files)
        yield name, whole, part, f"{part / whole:.1%}", *map(_arena, files)


def training() -> Rows:
    from keras import layers

    from tests.oracles import normal

    yield "LSTM steps", "First batch, s", "Later batches, ms"
    for steps in (20, 200):
        _, qmodel = _prepared((steps, 10), layers.LSTM(40), "litert")
        qmodel.compile("adam", "mse")
        batch, times = (normal(32, steps, 10), normal(32, 3)), []
        for _ in range(6):
            start = time.perf_counter()
            qmodel.train_on_batch(*batch)
            times.append(time.perf_counter() - start)
        yield steps, f"{times[0]:.1f}", round(1e3 * min(times))


def main() -> int:
    parts = {part.__name__: part for part in (loops, keywords, streams, training)}
    values = flags.FlagValues()
    flags.DEFINE_list("parts", list(parts), "The tables to print.", flag_values=values)

    def run(_: list[str]) -> None:
        commands.import_tensorflow_quietly()
        for name in values.parts:
            rows = parts[name]()
            headings = next(rows)
            print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
            for row in rows:
                cells = (f"{cell:,}" if isinstance(cell, int) else cell for cell in row)
                print(f"| {' | '.join(cells)} |", flush=True)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
