"""Fits the cost model: `python -m benchmarks.op_costs > quantize/targets/measured.py`.

Each op runs alone in a file, on 28x28x64 values: in LiteRT on one thread, in tflite-micro's
reference kernels on this machine, and through Vela, whose cycles are counted at 500 MHz.
"""

import contextlib
import csv
import functools
import io
import math
import pathlib
import tempfile
import time

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ethosu.vela import vela
from scipy.optimize import nnls
from tflite_micro.python.tflite_micro import runtime

from quantize.kernels import KERNELS
from quantize.litert import flatbuffer
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant

SIDE, DEPTH = 28, 64
IMAGE = (1, SIDE, SIDE, DEPTH)
VALUES = math.prod(IMAGE)
NPUS = {"ethos-u": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}
_UNARY = "LOGISTIC TANH HARD_SWISH GELU RELU RELU6 EXP LOG RSQRT LEAKY_RELU ABS ELU SOFTMAX"
_WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
_WINDOW |= {"dilation_h_factor": 1, "dilation_w_factor": 1, "depth_multiplier": 1, "groups": 1}


def forms(bits):
    """Yields each form's name, its operators, and its multiply-accumulates for each value."""

    def tensor(shape=IMAGE, bits=bits, stored=False, fixed=None):
        scale, zero_point = fixed or (2.0 ** (4 - bits), 0)
        made = FileTensor("t", shape, f"int{bits}", np.float32([scale]), zero_point)
        made.data = np.ones(shape, made.dtype) if stored else None
        return made

    def layer(code, shape, weights, attrs):
        bias = constant("bias", np.zeros(DEPTH), f"int{4 * bits}")
        bias.scale = np.float32([2.0 ** (-bits)])
        inputs = [tensor(shape), tensor(weights, 8, stored=True), bias]
        return [Operator(code, inputs, [tensor((*shape[:-1], DEPTH))], attrs)]

    def single(code, *others, y=None, **attrs):
        return code, [Operator(code, [tensor(), *others], [y or tensor()], attrs)], 0

    for code in _UNARY.split():
        fixed = KERNELS[code].fixed and KERNELS[code].fixed(type("Use", (), {"bits": bits}))
        yield single(code, y=tensor(fixed=fixed), beta=1.0, alpha=0.1)
    for code in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "PRELU"):
        yield single(code, tensor((DEPTH,), stored=True))
    yield "ADD/alike", single("ADD", tensor())[1], 0
    for code in ("MEAN", "SUM", "REDUCE_MAX"):
        yield single(code, constant("axes", [1, 2]), y=tensor((1, 1, 1, DEPTH)), keep_dims=True)
    pool = {"padding": "VALID", "stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield single(code, y=tensor((1, SIDE // 2, SIDE // 2, DEPTH)), **pool)
    yield single("TRANSPOSE", constant("order", [0, 2, 1, 3]))
    yield single("QUANTIZE", y=tensor(fixed=(2.0 ** (5 - bits), 0)))
    yield "QUANTIZE/width", single("QUANTIZE", y=tensor(bits=24 - bits))[1], 0
    codes, places = (FileTensor("t", IMAGE, "int32") for _ in range(2))
    lookup = [Operator("CAST", [tensor()], [codes])]
    lookup += [Operator("ADD", [codes, constant("offset", [128])], [places])]
    table, attrs = tensor((256,), stored=True), {"axis": 0, "batch_dims": 0}
    yield "LOOKUP", [*lookup, Operator("GATHER", [table, places], [tensor()], attrs)], 0
    for size in (1, 3, 5, 7):
        ops = layer("DEPTHWISE_CONV_2D", IMAGE, (1, size, size, DEPTH), _WINDOW)
        yield "DEPTHWISE_CONV_2D" + "/large" * (size > 5), ops, size**2
    for size in (1, 3):
        ops = layer("CONV_2D", IMAGE, (DEPTH, size, size, DEPTH), _WINDOW)
        yield "CONV_2D", ops, DEPTH * size**2
    for depth in (64, 256):
        ops = layer("FULLY_CONNECTED", (SIDE**2, depth), (DEPTH, depth), {"keep_num_dims": False})
        yield "FULLY_CONNECTED", ops, depth
        inputs = [tensor((SIDE, SIDE, depth // 4)), tensor((SIDE, depth // 4, DEPTH))]
        attrs = {"adj_x": False, "adj_y": False}
        yield (
            "BATCH_MATMUL",
            [Operator("BATCH_MATMUL", inputs, [tensor(IMAGE[1:])], attrs)],
            depth // 4,
        )


def fastest(invoke):
    def once():
        start = time.thread_time()
        invoke()
        return time.thread_time() - start

    return 1e9 * min(once() for _ in range(5))


def in_litert(content, inputs):
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    for detail, x in zip(interpreter.get_input_details(), inputs):
        interpreter.set_tensor(detail["index"], x)
    return fastest(interpreter.invoke)


def in_micro(content, inputs):
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**22)
    for i, x in enumerate(inputs):
        interpreter.set_input(x, i)
    return fastest(interpreter.invoke)


def in_vela(accelerator, content, inputs):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (path := pathlib.Path(folder, "op.tflite")).write_bytes(content)
        vela.main([str(path), f"--accelerator-config={accelerator}", "--output-dir", folder])
        with next(path.parent.glob("*.csv")).open() as summary:
            return 2 * float(next(csv.DictReader(summary))["cycles_npu"])


def fitted(target, nanoseconds):
    """Returns the nanoseconds for each value and for each multiply-accumulate, by form and bits."""
    points = {}
    for bits in (8, 16):
        for name, ops, macs in forms(bits):
            if bits in KERNELS[name.partition("/")[0]].widths(target):
                fed = [x for x in ops[0].inputs if x.data is None]
                random = np.random.default_rng(0)
                inputs = [random.integers(1, 100, x.shape).astype(x.dtype) for x in fed]
                content = flatbuffer.encode(FileGraph(ops, fed, ops[-1].outputs))
                cost = nanoseconds(content, inputs) / VALUES
                # The errors are relative, so each equation is divided by its cost.
                points.setdefault((name, bits), []).append(np.array([1, macs]) / max(cost, 1e-9))
    return {key: nnls(np.array(rows), np.ones(len(rows)))[0] for key, rows in points.items()}


def main():
    clocks = {"litert": in_litert, "tflite-micro": in_micro}
    clocks |= {target: functools.partial(in_vela, npu) for target, npu in NPUS.items()}
    print('"""Nanoseconds for each value and each multiply-accumulate, at 8 and at 16 bits.\n')
    print('`python -m benchmarks.op_costs` writes this file.\n"""\n')
    print("MEASURED: dict[str, dict[str, dict[int, tuple[float, float]]]] = {")
    for target, clock in clocks.items():
        costs = {}
        for (name, bits), pair in fitted(target, clock).items():
            costs.setdefault(name, {})[bits] = tuple(float(f"{x:.2g}") for x in pair)
        lines = "".join(f'        "{name}": {row},\n' for name, row in costs.items())
        print(f'    "{target}": {{\n{lines}    }},')
    print("}")


if __name__ == "__main__":
    main()
