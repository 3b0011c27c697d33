"""Compares our file for a trained DeepLab portrait segmenter with the converter's.

python -m benchmarks.segmenter [--samples=32]

The graph is `frozen_inference_graph.pb` of github.com/anilsathyan7/Portrait-Segmentation. It gets
those ImageNet photos in which the float file finds the most of a person.
"""

from __future__ import annotations

import pathlib
import statistics
import sys
import tempfile
import time
from typing import Any

import numpy as np
from absl import flags

from benchmarks.files import latencies
from graph_transforms import commands

SOURCE, RESULT, SHAPE = "MobilenetV2/MobilenetV2/input", "logits/semantic/BiasAdd", (513, 513, 3)
SEARCHED = 256  # Photos.


def converter_file(graph: pathlib.Path, x: np.ndarray | None = None) -> bytes:
    import tensorflow as tf

    make = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph
    converter: Any = make(str(graph), [SOURCE], [RESULT], {SOURCE: [1, *SHAPE]})
    if x is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([photo[None]] for photo in x)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    with commands.silenced_stderr():
        return bytes(converter.convert())


def our_file(graph: pathlib.Path, x: np.ndarray) -> bytes:
    import quantize

    ends = {"inputs": [SOURCE], "outputs": [RESULT], "input_shapes": {SOURCE: [1, *SHAPE]}}
    with tempfile.TemporaryDirectory() as folder:
        quantize.export(
            quantize.prepare(graph, x, **ends), path := pathlib.Path(folder, "m.tflite")
        )
        return path.read_bytes()


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_integer("samples", 32, "How many calibrate, and how many judge.", 8, None, values)

    def run(_: list[str]) -> None:
        commands.import_tensorflow_quietly()
        from benchmarks.published import DATA, photos, run_file

        graph = DATA / "portrait_seg/frozen_inference_graph.pb"
        files, x = {"float": converter_file(graph)}, photos(127.5, 127.5)(SHAPE, SEARCHED)
        masks = run_file(files["float"], x)[0].argmax(-1)
        chosen = np.argsort(-masks.reshape(len(x), -1).mean(1))[: 2 * values.samples]
        seconds = {"float": 0.0}
        for tool, make in (("converter", converter_file), ("ours", our_file)):
            start = time.perf_counter()
            files[tool], seconds[tool] = make(graph, x[chosen[::2]]), time.perf_counter() - start
        print("| File | Pixels changed | ms | Bytes | Seconds to make |\n|---|--:|--:|--:|--:|")
        for (tool, content), times in zip(files.items(), latencies(list(files.values()), 1)):
            changed = np.mean(
                run_file(content, x[chosen[1::2]])[0].argmax(-1) != masks[chosen[1::2]]
            )
            figures = f"{changed:.2%} | {1e3 * statistics.median(times):.1f} | {len(content):,}"
            print(f"| {tool} | {figures} | {seconds[tool]:.1f} |")

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
