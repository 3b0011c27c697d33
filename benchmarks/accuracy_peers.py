"""Writes the other tools' files for one model, in a process of its own since they can crash.

python -m benchmarks.accuracy_peers converter FOLDER MODELS
python -m benchmarks.accuracy_peers ai-edge-quantizer FOLDER
"""

from __future__ import annotations

import pathlib
import sys

import numpy as np


def run_converter(folder: pathlib.Path, models: str) -> None:
    """Also leaves the float file and the samples that ai-edge-quantizer starts from."""
    import tensorflow as tf

    from benchmarks.accuracy_models import CLASSIFIERS, UPSCALERS

    case = {**CLASSIFIERS, **UPSCALERS}[folder.name](pathlib.Path(models), folder.parent)
    np.save(folder / "calibration.npy", case.calibration)
    (folder / "float.tflite").write_bytes(case.converter().convert())
    sets = tf.lite.OpsSet
    schemes = {"W8A8": (sets.TFLITE_BUILTINS_INT8, tf.int8)}
    if folder.name in UPSCALERS:
        schemes["W8A16"] = (
            sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
            tf.int16,
        )
    for scheme, (ops, dtype) in schemes.items():
        converter = case.converter()
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x[None]] for x in case.calibration)
        converter.target_spec.supported_ops = [ops]
        converter.inference_input_type = converter.inference_output_type = dtype
        (folder / f"{scheme}.converter.tflite").write_bytes(converter.convert())


def _signed(path: pathlib.Path) -> tuple[bytearray, str]:
    """Returns a file and its input's name. Calibration needs a signature; TF1 graphs have none."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    if not model.signatureDefs:
        signature, source, result = schema.SignatureDefT(), schema.TensorMapT(), schema.TensorMapT()
        source.name, source.tensorIndex = b"x", model.subgraphs[0].inputs[0]
        result.name, result.tensorIndex = b"y", model.subgraphs[0].outputs[0]
        signature.signatureKey = b"serving_default"
        signature.inputs, signature.outputs = [source], [result]
        model.signatureDefs = [signature]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output(), model.signatureDefs[0].inputs[0].name.decode()


def run_ai_edge_quantizer(folder: pathlib.Path) -> None:
    from ai_edge_quantizer import qtyping, quantizer

    content, name = _signed(folder / "float.tflite")
    data = {"serving_default": [{name: x[None]} for x in np.load(folder / "calibration.npy")]}
    # Its GPTQ takes no convolutions, and depthwise layers stay at 8 bits.
    ops = qtyping.TFLOperationName
    narrow = {"W8A8": [""], "W4A8": ["min_max_uniform_quantize", "OCTAV", "MSE"]}
    for scheme, algorithms in narrow.items():
        for algorithm in algorithms:
            try:
                tool = quantizer.Quantizer(bytearray(content))
                tool.add_static_config(".*", ops.ALL_SUPPORTED, 8, 8)
                for op in [ops.CONV_2D, ops.FULLY_CONNECTED] if algorithm else []:
                    tool.add_static_config(".*", op, 8, 4, algorithm_key=algorithm)
                result = tool.quantize(tool.calibrate(data))
            except Exception as error:  # It refuses some models.
                print(f"{scheme} {algorithm}: {error!r}", file=sys.stderr)
                continue
            variant = f"aeq_{algorithm.split('_')[0].lower()}" if algorithm else "aeq"
            (folder / f"{scheme}.{variant}.tflite").write_bytes(result.quantized_model)


if __name__ == "__main__":
    tools = {"converter": run_converter, "ai-edge-quantizer": run_ai_edge_quantizer}
    tools[sys.argv[1]](pathlib.Path(sys.argv[2]), *sys.argv[3:])  # type: ignore[operator]
