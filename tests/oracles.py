"""Runs and reads `.tflite` files with LiteRT alone, as a check that shares no code with export."""

import pathlib
import tempfile

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import quantize
from quantize.ir.tuning import untuned
from quantize.simulation.executor import Executor

MODELS = pathlib.Path(__file__).resolve().parents[2] / "shared" / "models"
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
_TYPES = {code: name for name, code in vars(schema.TensorType).items()}


class File:
    """An exported model."""

    def __init__(self, content, report=None):
        self.content = content
        self.report = report
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.graph = self.model.subgraphs[0]
        codes = [
            _OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]
            for code in self.model.operatorCodes
        ]
        self.versions = dict(zip(codes, (code.version for code in self.model.operatorCodes)))
        self.ops = [codes[op.opcodeIndex] for op in self.graph.operators]
        self.types = [_TYPES[tensor.type] for tensor in self.graph.tensors]

    @classmethod
    def export(cls, qmodel, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "model.tflite")
            report = quantize.export(qmodel, path, **{"allow_inaccurate": True, **options})
            return cls(path.read_bytes(), report)

    def interpreter(self, **options):
        interpreter = Interpreter(model_content=self.content, **options)
        interpreter.allocate_tensors()
        return interpreter

    @property
    def output_steps(self):
        return [detail["quantization"][0] for detail in self.interpreter().get_output_details()]

    def __call__(self, *inputs, **options):
        """Runs each sample, and returns real values: a list with an array for each output."""
        interpreter = self.interpreter(**options)
        ins, outs = interpreter.get_input_details(), interpreter.get_output_details()
        rows = []
        for sample in zip(*inputs):
            for detail, x in zip(ins, sample):
                interpreter.set_tensor(detail["index"], encode(detail, x).reshape(detail["shape"]))
            interpreter.invoke()
            rows.append([decode(d, interpreter.get_tensor(d["index"])) for d in outs])
        return [np.concatenate(list(map(np.atleast_1d, column))) for column in zip(*rows)]


def encode(detail, x):
    scale, zero_point = detail["quantization"]
    if not scale:
        return np.asarray(x, detail["dtype"])
    limits = np.iinfo(detail["dtype"])
    codes = np.clip(np.round(np.asarray(x) / scale) + zero_point, limits.min, limits.max)
    return codes.astype(detail["dtype"])


def decode(detail, codes):
    scale, zero_point = detail["quantization"]
    return (codes.astype(np.float32) - zero_point) * scale if scale else codes


def sqnr(reference, actual):
    """Returns the ratio of signal to error in decibels, over all arrays of two nests."""
    a, b = (
        np.concatenate([np.ravel(np.asarray(x, np.float64)) for x in tf.nest.flatten(nest)])
        for nest in (reference, actual)
    )
    return 10 * np.log10(np.sum(a**2) / max(np.sum((a - b) ** 2), 1e-300))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def in_float(qmodel, x):
    """Runs a plan with no rounding, to see that its rewrites are exact."""
    return Executor(qmodel.program, qmodel.plan, untuned(qmodel.parameter_values())).run([x])[0]


def steps_apart(file, actual, wanted):
    """Returns the largest, over the outputs, of the mean distance in output steps."""
    outputs = zip(actual, tf.nest.flatten(wanted), file.output_steps)
    return max(np.abs(np.float32(a) - np.float32(b)).mean() / (step or 1) for a, b, step in outputs)
