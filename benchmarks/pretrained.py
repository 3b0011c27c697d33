"""Compares our files for pretrained ImageNet classifiers with other tools'.

python -m benchmarks.pretrained --networks=FILE [--models=NAME,...] [--weight_bits=4] [--distill=N]

`--networks` is a Python file with `image_classifier(name)`, which builds a timm model in Keras, and
`photos()`, which returns calibration photos, other photos and their classes.
"""

from __future__ import annotations

import contextlib
import io
import pathlib
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import flags

from benchmarks.files import converter_file, latencies
from graph_transforms import commands

MODELS = (
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
)


def float_file(model: Any) -> bytes:
    import tensorflow as tf

    with commands.silenced_stderr(), contextlib.redirect_stdout(io.StringIO()):
        return bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


def peer_file(content: bytes, x: np.ndarray, bits: int) -> bytes:
    """ai-edge-quantizer's. At 4 bits its depthwise layers stay at 8, and OCTAV clips the rest."""
    from ai_edge_quantizer import qtyping, quantizer

    from benchmarks.published import for_the_peer

    with tempfile.NamedTemporaryFile() as file:
        pathlib.Path(file.name).write_bytes(content)
        signed, name = for_the_peer(pathlib.Path(file.name))
    ops = qtyping.TFLOperationName
    with contextlib.redirect_stdout(io.StringIO()), commands.silenced_stderr():
        tool = quantizer.Quantizer(signed)
        tool.add_static_config(".*", ops.ALL_SUPPORTED, 8, 8)
        for op in [ops.CONV_2D, ops.FULLY_CONNECTED] if bits < 8 else []:
            tool.add_static_config(".*", op, 8, bits, algorithm_key="OCTAV")
        ranges = tool.calibrate({"serving_default": [{name: photo[None]} for photo in x]})
        return bytes(tool.quantize(ranges).quantized_model)


def our_file(model: Any, x: np.ndarray, distill: int = 0, **options: Any) -> bytes:
    import quantize

    qmodel = quantize.prepare(model, x, **options)
    if distill:
        quantize.distill(qmodel, x, steps=distill, batch_size=8)
    with tempfile.TemporaryDirectory() as folder:
        quantize.export(qmodel, path := pathlib.Path(folder, "model.tflite"))
        return path.read_bytes()


def predictions(content: bytes, x: np.ndarray) -> np.ndarray:
    from benchmarks.published import run_file

    return run_file(content, x)[0].reshape(len(x), -1).argmax(1)


def measure(name: str, networks: dict[str, Any], values: flags.FlagValues) -> None:
    model, (calibration, x, classes) = (
        networks["image_classifier"](f"timm/{name}"),
        networks["photos"](),
    )
    x, classes, bits = x[: values.photos], classes[: values.photos], values.weight_bits
    files = {"float": float_file(model)}
    tools: dict[str, Callable[[], bytes]] = {
        "converter": lambda: converter_file(model, [calibration]),
        "ai-edge-quantizer": lambda: peer_file(files["float"], calibration, bits),
        "ours": lambda: our_file(model, calibration, weight_bits=bits),
        "fast": lambda: our_file(model, calibration, weight_bits=bits, effort="fast"),
        "distilled": lambda: our_file(model, calibration, values.distill, weight_bits=bits),
    }
    seconds = {"float": 0.0}
    for tool in values.tools:
        start = time.perf_counter()
        try:
            files[tool], seconds[tool] = tools[tool](), time.perf_counter() - start
        except (RuntimeError, ValueError) as error:
            print(f"| {name} | {tool} | fails: {' '.join(str(error).split())[:150]} |")
    exact = predictions(files["float"], x)
    for (tool, content), times in zip(files.items(), latencies(list(files.values()), 1)):
        found = exact if tool == "float" else predictions(content, x)
        print(
            f"| {name} | {tool} | {np.mean(found == classes):.1%} | {np.mean(found != exact):.1%} "
            f"| {1e3 * statistics.median(times):.2f} | {len(content):,} | {seconds[tool]:.1f} |",
            flush=True,
        )


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("networks", None, "The file that builds the models.", values)
    flags.DEFINE_list("models", list(MODELS), "timm's names for them.", flag_values=values)
    flags.DEFINE_list(
        "tools", "converter,ai-edge-quantizer,ours,fast", "Or distilled.", flag_values=values
    )
    flags.DEFINE_integer("weight_bits", 8, "For all but the converter.", flag_values=values)
    flags.DEFINE_integer("photos", 400, "How many to judge on.", flag_values=values)
    flags.DEFINE_integer("distill", 100, "Steps, for the distilled file.", flag_values=values)

    def run(_: list[str]) -> None:
        commands.require(values, "networks")
        commands.import_tensorflow_quietly()
        networks = runpy.run_path(values.networks)
        print("| Model | File | Top-1 | Changed | ms | Bytes | Seconds to make |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for name in values.models:
            measure(name, networks, values)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
