"""What firmware needs beside a file: its op resolver, its states, and test vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantize.litert import checking
from quantize.litert.interface import FilePort
from quantize.litert.operators import FileGraph, FileTensor
from quantize.litert.runtime import Kernels

# The resolver's methods that are not simply "Add" and the op's name in title case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_TOLERANCE = 0.01  # Of a real-valued output's range.


def resolver_method(code: str) -> str:
    return "Add" + _METHODS.get(code, code.title().replace("_", ""))


def state_pairs(graph: FileGraph) -> list[tuple[int, int]]:
    """Returns the input and the output of each state, by their places."""
    outputs = {FilePort.of(y): i for i, y in enumerate(graph.outputs)}
    wanted = enumerate(FilePort.of(x.like(f"{x.name}_next")) for x in graph.inputs)
    return [(i, outputs[port]) for i, port in wanted if port in outputs]


class SelfTest(NamedTuple):
    calls: int  # With a state there are two, so that the second reads what the first left.
    inputs: dict[int, np.ndarray]  # By their places. States are not among them.
    outputs: list[np.ndarray]  # Of the last call.
    tolerances: list[float]


def _tolerance(y: FileTensor, results: Sequence[np.ndarray]) -> float:
    """Kernels round differently, and a deep network amplifies that. LiteRT's show by how much."""
    first, *others = (result.astype(np.float64) for result in results)
    spread = max(np.abs(other - first).max(initial=0) for other in others)
    span = np.abs(first).max(initial=0) * (y.dtype == "float32")
    span = 2 ** np.iinfo(y.dtype).bits if y.is_quantized else span
    return float(np.nan_to_num(max(2 * spread, _TOLERANCE * span)))


def self_test(graph: FileGraph, sample: Sequence[np.ndarray]) -> SelfTest:
    pairs = dict(state_pairs(graph))
    calls = 2 if pairs else 1

    def run(kernels: Kernels) -> list[np.ndarray]:
        inputs = [
            x.encode(np.zeros(x.shape)) if i in pairs else sample[i]
            for i, x in enumerate(graph.inputs)
        ]
        for _ in range(calls):
            outputs = checking.outputs_of(graph, inputs, kernels)
            inputs = [outputs[pairs[i]] if i in pairs else x for i, x in enumerate(inputs)]
        return outputs

    runs = [run("reference"), run("builtin"), run("default")]
    inputs = {i: x for i, x in enumerate(sample) if i not in pairs}
    return SelfTest(calls, inputs, runs[0], list(map(_tolerance, graph.outputs, zip(*runs))))
