"""Quantizes published float .tflite files, and compares the error with ai-edge-quantizer's.

python -m benchmarks.published --files=DIR [--models=resnet8,vww] [--samples=128]

DIR is searched for the files by name. They are in the mediapipe 0.10.21 wheel and in
github.com/mlcommons/tiny, with their Keras sources. mobilenetv3_small.tflite is timm's
mobilenetv3_small_100.lamb_in1k, exported by litert-torch. Both tools quantize to W8A8 on the same
samples. The error is the RMS distance from the float file's outputs on as many other samples,
relative to their standard deviation and averaged over the outputs.
"""

from __future__ import annotations

import contextlib
import io
import pathlib
import sys
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import flags
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import quantize
from benchmarks.files import latencies
from graph_transforms import commands
from quantize.litert import flatbuffer
from quantize.litert.decoding import DecodedFile
from quantize.sources.tflite.constants import unpack_constants

DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "models"
_FROM_KERAS = "ours, from Keras"
Samples = Callable[[tuple[int, ...], int], np.ndarray]  # From one sample's shape and a count.


def photos(mean: Any, std: Any) -> Samples:
    def read(shape: tuple[int, ...], count: int) -> np.ndarray:
        is_planar = shape[0] == 3
        size = shape[:0:-1] if is_planar else shape[1::-1]
        with zipfile.ZipFile(DATA / "imagenet/photos.zip") as archive:
            names = np.random.default_rng(0).permutation(sorted(archive.namelist()))[:count]
            pixels = np.stack([Image.open(archive.open(name)).resize(size) for name in names])
        x = (pixels - np.float32(mean)) / np.float32(std)
        return x.transpose(0, 3, 1, 2) if is_planar else x

    return read


def machine_sounds(shape: tuple[int, ...], count: int) -> np.ndarray:
    frames = np.fromfile(DATA / "mlperf_tiny/ad01_sample_normal.bin", np.float32)
    return np.lib.stride_tricks.sliding_window_view(frames, shape)[::128][:count]


# Each model's file, its samples, and its Keras source if that is published.
MODELS: dict[str, tuple[str, Samples, str | None]] = {
    "resnet8": ("pretrainedResnet", photos(0, 1), "pretrainedResnet.h5"),
    "vww": ("vww_96_float", photos(0, 255), "vww_96.h5"),
    "anomaly": ("ad01_fp32", machine_sounds, "ad01.h5"),
    "face_short": ("face_detection_short_range", photos(127.5, 127.5), None),
    "face_sparse": ("face_detection_full_range_sparse", photos(127.5, 127.5), None),
    "face_landmark": ("face_landmark", photos(0, 255), None),
    "palm": ("palm_detection_lite", photos(0, 255), None),
    "hand_landmark": ("hand_landmark_lite", photos(0, 255), None),
    "selfie": ("selfie_segmentation_landscape", photos(0, 255), None),
    "torch_mobilenet": (
        "mobilenetv3_small",
        photos([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
        None,
    ),
}


def run_file(content: bytes, x: np.ndarray) -> list[np.ndarray]:
    try:
        (lite := Interpreter(model_content=content)).allocate_tensors()
    except RuntimeError:  # XNNPACK refuses some of the peer's files.
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        lite = Interpreter(model_content=content, experimental_op_resolver_type=plain)
        lite.allocate_tensors()
    (source,), results, rows = lite.get_input_details(), lite.get_output_details(), []
    if scale := source["quantization"][0]:
        limits = np.iinfo(source["dtype"])
        x = np.clip(np.rint(x / scale) + source["quantization"][1], limits.min, limits.max)
    for sample in x.astype(source["dtype"]):
        lite.set_tensor(source["index"], sample[None])
        lite.invoke()
        rows.append([lite.get_tensor(port["index"]) for port in results])
    grids = (port["quantization"] for port in results)
    return [(np.float32(y) - zero) * (scale or 1) for y, (scale, zero) in zip(zip(*rows), grids)]


def our_file(source: pathlib.Path, x: np.ndarray) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.tflite")
        quantize.export(quantize.prepare(source, x), path, allow_inaccurate=True)
        return path.read_bytes()


def for_the_peer(path: pathlib.Path) -> tuple[bytearray, str]:
    """Returns a file with a signature and dense float32 weights, which ai-edge-quantizer needs."""
    file = DecodedFile(path)
    unpack_constants(graph := file.graphs[0])
    model = schema.ModelT.InitFromPackedBuf(file.content)
    for code in model.operatorCodes:  # It would take each operator of an old file for an ADD.
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    main, numbers = model.subgraphs[0], {}
    main.tensors, main.operators = [], [op.tables[1] for op in graph.operators if op.tables]
    model.buffers, model.metadata, model.metadataBuffer = [schema.BufferT()], None, None
    for number, tensor in enumerate(graph.tensors):
        numbers[tensor], table = number, tensor.table
        table.name, table.buffer = f"{tensor.name}@{number}".encode(), len(model.buffers)
        stored = None if tensor.data is None else tensor.data.ravel().view(np.uint8)
        model.buffers.append(schema.BufferT(stored))
        main.tensors.append(table)
    for op, table in zip([graph, *graph.operators], [main, *main.operators]):
        table.inputs, table.outputs = (
            [numbers.get(x, -1) for x in xs] for xs in (op.inputs, op.outputs)
        )
    ends = (
        [schema.TensorMapT(f"t{n}".encode(), n) for n in ns] for ns in (main.inputs, main.outputs)
    )
    model.signatureDefs = [schema.SignatureDefT(*ends, b"serving_default")]
    return bytearray(flatbuffer.pack(model)), f"t{main.inputs[0]}"


def peer_file(source: pathlib.Path, x: np.ndarray) -> bytes:
    from ai_edge_quantizer import quantizer, recipe

    content, name = for_the_peer(source)
    with contextlib.redirect_stdout(io.StringIO()), commands.silenced_stderr():
        tool = quantizer.Quantizer(content, recipe.static_wi8_ai8())
        ranges = tool.calibrate({"serving_default": [{name: sample[None]} for sample in x]})
        return bytes(tool.quantize(ranges).quantized_model)


def measure(name: str, values: flags.FlagValues) -> float | None:
    """Prints a model's rows, and returns our error over the peer's."""
    (stem, read, keras_name), folder = MODELS[name], pathlib.Path(values.files)
    if (source := next(folder.rglob(f"{stem}.tflite"), None)) is None:
        raise commands.UsageError(f"{folder} has no {stem}.tflite.")
    calibration, x = np.array_split(
        read(DecodedFile(source).graphs[0].inputs[0].shape[1:], 2 * values.samples), 2
    )
    files = {"float": source.read_bytes(), "ours": our_file(source, calibration)}
    if keras_source := keras_name and next(folder.rglob(keras_name), None):
        files[_FROM_KERAS] = our_file(keras_source, calibration)
    try:
        files["ai-edge-quantizer"] = peer_file(source, calibration)
        results = {tool: run_file(content, x) for tool, content in files.items()}
    except (RuntimeError, ValueError) as error:  # It refuses some files, and LiteRT some of its.
        print(f"| {name} | ai-edge-quantizer | fails: {str(error)[:200]!r} | | |")
        files.pop("ai-edge-quantizer", None)
        results = {tool: run_file(content, x) for tool, content in files.items()}
    errors = {}
    timed = {tool: file for tool, file in files.items() if values.latency and "ai-edge" not in tool}
    seconds = dict(zip(timed, latencies(list(timed.values()), 1))) if timed else {}
    for tool, outputs in results.items():
        wanted = results["float"]
        if tool == _FROM_KERAS:  # Its published weights need not be the file's.
            import tf_keras

            model = tf_keras.models.load_model(keras_source, compile=False)
            wanted = [model.predict(x, verbose=0)[:, None]]
        pairs = zip(wanted, outputs)
        latency = f"{np.median(seconds[tool]) * 1000:.3g}" if tool in seconds else ""
        errors[tool] = np.mean([np.sqrt(np.mean((a - b) ** 2)) / a.std() for a, b in pairs])
        print(
            f"| {name} | {tool} | {errors[tool]:.2%} | {len(files[tool]):,} | {latency} |",
            flush=True,
        )
    return errors["ours"] / errors["ai-edge-quantizer"] if "ai-edge-quantizer" in errors else None


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("files", None, "The folder that holds the published files.", values)
    flags.DEFINE_list("models", list(MODELS), "Which of them to measure.", flag_values=values)
    flags.DEFINE_integer("samples", 128, "How many calibrate, and how many judge.", 8, None, values)
    flags.DEFINE_bool("latency", True, "Time the files.", values)

    def run(_: list[str]) -> None:
        commands.require(values, "files")
        commands.import_tensorflow_quietly()
        print("| Model | File | Error | Bytes | ms |\n|---|---|--:|--:|--:|")
        ratios = [ratio for name in values.models if (ratio := measure(name, values))]
        mean = np.exp(np.mean(np.log(ratios)))
        print(f"\nOur error over ai-edge-quantizer's, in {len(ratios)} models: {mean:.2f}.")

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
