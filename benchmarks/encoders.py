"""Compares our files for pretrained transformer encoders with other tools'.

python -m benchmarks.encoders [--models=minilm,e5,dinov2] [--files=float,ours-dynamic] [--cache=DIR]

It needs huggingface_hub, safetensors, tokenizers and ai-edge-quantizer. The cosine and the
signal-to-noise ratio are those of each file's embeddings against TensorFlow's, on unseen inputs.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import flags

from benchmarks.files import latencies
from graph_transforms import commands

DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "models"


def converter_file(case: Any, scheme: str) -> bytes:
    import tensorflow as tf
    from tensorflow.python.framework import convert_to_constants

    specs = [
        tf.TensorSpec((1, *s.shape[1:]), s.dtype, s.name) for s in case.function.input_signature
    ]
    function = tf.function(case.function.python_function, autograph=False)
    frozen = convert_to_constants.convert_variables_to_constants_v2(
        function.get_concrete_function(*specs)
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    converter.optimizations = [] if scheme == "float" else [tf.lite.Optimize.DEFAULT]
    if scheme == "integer":
        rows = list(zip(*case.calibration))
        converter.representative_dataset = lambda: ([x[None] for x in row] for row in rows)
    return bytes(converter.convert())


def _with_lookups(content: bytes) -> bytearray:
    """Rewrites each GATHER as EMBEDDING_LOOKUP, or ai-edge-quantizer would leave tables float."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model, kinds = schema.ModelT.InitFromPackedBuf(content, 0), schema.BuiltinOperator
    for number, code in enumerate(model.operatorCodes):
        if code.builtinCode == kinds.GATHER:
            code.builtinCode = code.deprecatedBuiltinCode = kinds.EMBEDDING_LOOKUP
            for op in (op for op in model.subgraphs[0].operators if op.opcodeIndex == number):
                op.inputs, op.builtinOptions, op.builtinOptionsType = (
                    op.inputs[::-1].copy(),
                    None,
                    0,
                )
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def ai_edge_quantizer_file(case: Any, bits: int) -> bytes:
    """Dynamic range, with blocks of 32 at 4 bits."""
    from ai_edge_quantizer import quantizer, recipe

    tool = quantizer.Quantizer(_with_lookups(converter_file(case, "float")))
    chosen = recipe.dynamic_wi8_afp32() if bits == 8 else recipe.dynamic_wi4b32_afp32()
    tool.load_quantization_recipe(chosen)
    return bytes(tool.quantize().quantized_model)


def our_file(case: Any, has_data: bool = True, **options: Any) -> bytes:
    import quantize

    qmodel = quantize.prepare(case.function, case.calibration if has_data else None, **options)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.tflite")
        quantize.export(qmodel, path, allow_inaccurate=True)
        return path.read_bytes()


_dynamic = functools.partial(our_file, activation_bits="dynamic")
FILES: dict[str, Callable[[Any], bytes]] = {
    "float": functools.partial(converter_file, scheme="float"),
    "converter-integer": functools.partial(converter_file, scheme="integer"),
    "ours-integer": our_file,
    "converter-dynamic": functools.partial(converter_file, scheme="dynamic"),
    "ai-edge-quantizer-dynamic": functools.partial(ai_edge_quantizer_file, bits=8),
    "ours-dynamic-no-data": functools.partial(_dynamic, has_data=False),
    "ours-dynamic": _dynamic,
    "ai-edge-quantizer-int4": functools.partial(ai_edge_quantizer_file, bits=4),
    "ours-int4": functools.partial(_dynamic, weight_bits=4, block_size=32),
}


def made(name: str, case: Any, cached: pathlib.Path | None) -> tuple[bytes, str]:
    """Returns a file and the seconds that it took. Only the other tools' are cached."""
    if cached and cached.exists() and not name.startswith("ours"):
        return cached.read_bytes(), "cached"
    start = time.perf_counter()
    with commands.silenced_stderr(), contextlib.redirect_stdout(io.StringIO()):
        content = FILES[name](case)
    seconds = time.perf_counter() - start
    if cached:
        cached.write_bytes(content)
    return content, f"{seconds:.0f}"


def compare(model: str, values: flags.FlagValues) -> None:
    from benchmarks.encoder_models import MODELS
    from tests import oracles

    build, repository = MODELS[model]
    case = build(repository, pathlib.Path(values.data))
    exact = case.function(*case.test).numpy()
    rows, contents = [], []
    for name in values.files:
        cached = pathlib.Path(values.cache, f"{model}.{name}.tflite") if values.cache else None
        content, seconds = made(name, case, cached)
        with commands.silenced_stderr():
            (y,) = oracles.File(content)(*case.test)
        cosines = np.sum(y * exact, 1) / np.linalg.norm(y, axis=1) / np.linalg.norm(exact, axis=1)
        figures = f"{cosines.mean():.5f} | {oracles.sqnr(exact, y):.1f}"
        rows.append(f"| {model} | {name} | {len(content) / 1e6:.2f} | {figures} | {seconds} |")
        contents.append(content)
    times = latencies(contents, 1) if values.latency else [[np.nan]] * len(rows)
    for row, seconds_a_call in zip(rows, times):
        print(f"{row} {min(seconds_a_call) * 1e3:.1f} |", flush=True)


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_list("models", ["minilm"], "Any of minilm, e5 and dinov2.", flag_values=values)
    flags.DEFINE_list("files", list(FILES), "The rows to make.", flag_values=values)
    flags.DEFINE_string("data", str(DATA), "The folder with the passages and photos.", values)
    flags.DEFINE_string("cache", None, "A folder that keeps the other tools' files.", values)
    flags.DEFINE_bool("latency", True, "Time the files.", values)

    def run(_: list[str]) -> None:
        commands.import_tensorflow_quietly()
        print("| Model | File | MB | Cosine | dB | Seconds to convert | ms |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for model in values.models:
            compare(model, values)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
