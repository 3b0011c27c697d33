"""The real clients of the small targets: the tflite-micro runtime and the Vela compiler."""

import contextlib
import io
import pathlib
import tempfile

import numpy as np
from ai_edge_litert.interpreter import OpResolverType
from ethosu.vela import vela
from tflite_micro.python.tflite_micro import runtime

from tests.oracles import File, decode, encode


def run_on_micro(file, *inputs):
    """Runs each sample in tflite-micro, and returns real values as `File` does."""
    details = file.interpreter()
    ins, outs = details.get_input_details(), details.get_output_details()
    micro = runtime.Interpreter.from_bytes(file.content, arena_size=2**24)
    rows = []
    for sample in zip(*inputs):
        for i, (detail, x) in enumerate(zip(ins, sample)):
            micro.set_input(encode(detail, x).reshape(detail["shape"]), i)
        micro.invoke()
        rows.append([decode(detail, micro.get_output(i).copy()) for i, detail in enumerate(outs)])
    return [np.concatenate(list(map(np.atleast_1d, column))) for column in zip(*rows)]


def first_difference_on_micro(file, *sample):
    """Returns the steps between tflite-micro and LiteRT at the first op where they differ."""
    reference = file.interpreter(
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    keep_all = runtime.InterpreterConfig.kPreserveAllTensors
    # That mode refuses a memory plan, so the plan's name is spoiled.
    unplanned = file.content.replace(b"OfflineMemoryAllocation", b"OfflineMemoryAllocatio_")
    micro = runtime.Interpreter.from_bytes(unplanned, [], 2**26, keep_all)
    for i, (detail, x) in enumerate(zip(reference.get_input_details(), sample)):
        codes = encode(detail, x).reshape(detail["shape"])
        reference.set_tensor(detail["index"], codes)
        micro.set_input(codes, i)
    reference.invoke()
    micro.invoke()
    for index in (int(index) for op in file.graph.operators for index in op.outputs):
        codes = micro.GetTensor(index, 0)["tensor_data"].astype(np.int32)
        if steps := np.abs(codes - reference.get_tensor(index)).max():
            return steps
    return 0


def ops_left_on_cpu(file, target="ethos-u"):
    """Compiles with Vela, and returns the ops that did not go to the NPU."""
    npu = "ethos-u85-256" if target == "ethos-u85" else "ethos-u55-128"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as log:
        path = pathlib.Path(folder, "model.tflite")
        path.write_bytes(file.content)
        status = vela.main([str(path), f"--accelerator-config={npu}", "--output-dir", folder])
        assert status == 0, log.getvalue()
        compiled = File(path.with_name("model_vela.tflite").read_bytes())
    return [op for op in compiled.ops if op != "CUSTOM"]
