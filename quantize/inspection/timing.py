"""Times a file beside the float file of the same model, and finds where a slower one loses time."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantize import pipeline
from quantize.data import Samples
from quantize.eager import eager_mode
from quantize.errors import QuantizeError
from quantize.inspection import tflite
from quantize.ir.program import Program
from quantize.litert import flatbuffer
from quantize.litert.building import BuiltFile, build
from quantize.litert.operators import ABSENT, FileGraph, FileTensor, Operator
from quantize.litert.report import Latency
from quantize.litert.runtime import Kernels, Runtime, RuntimeFailure
from quantize.passes.compilation import Compilation
from quantize.preparation import lower_program
from quantize.settings import FLOAT16_WEIGHTS, Settings
from quantize.simulation.model import QuantizedModel

_ROUNDS, _ROUND_SECONDS, _ROUND_RUNS = 3, 0.03, 30
# A file counts as slower by this factor, unless it is a matter of a few microseconds.
_SLOWER, _LEAST_SECONDS = 1.2, 2e-5
_NAMED_SHARE, _NAMED_KINDS = 0.1, 3

Values = Mapping[FileTensor, np.ndarray]


class Timer:
    """Measures when it is first called. Making the float file takes as long as making the file."""

    def __init__(self, program: Program, built: BuiltFile) -> None:
        self._program, self._graph, self._inputs = program, built.graph, built.sample

    def __call__(self) -> Latency:
        return self._latency

    @functools.cached_property
    def _latency(self) -> Latency:
        graph = self._graph
        runs: list[tuple[FileGraph, Values]] = [(graph, dict(zip(graph.inputs, self._inputs)))]
        with contextlib.suppress(QuantizeError), eager_mode():
            runs += _float_run(self._program, graph, self._inputs)
        ours, *theirs = _seconds(runs)
        is_slower = bool(theirs) and ours > max(_SLOWER * theirs[0], theirs[0] + _LEAST_SECONDS)
        slowest = _slowest(*runs[0]) if is_slower else ()
        return Latency(1000 * ours, 1000 * theirs[0] if theirs else None, slowest)


def _float_run(
    program: Program, graph: FileGraph, codes: Sequence[np.ndarray]
) -> list[tuple[FileGraph, Values]]:
    """Returns the float file with its inputs, if it takes the same ones as `graph`.

    Its weights are stored as float16, which LiteRT widens once, when it loads them.
    """
    values = [x.decode(array) for x, array in zip(graph.inputs, codes)]
    rows = [x[None] if program.batch_size == 0 else x for x in values[: len(program.inputs)]]
    shapes = [x.shape[1:] for x in rows]
    settings = Settings(FLOAT16_WEIGHTS, "float", allow_float=True)
    if len(values) != len(program.inputs) + len(program.states):  # It streams; the model does not.
        return []
    program, lowered = lower_program(program, settings, shapes)
    samples = Samples(tuple(x.astype(port.dtype) for x, port in zip(rows, program.inputs)))
    made = Compilation(lowered, settings, program, samples).run(pipeline.WEIGHTS_NEAREST)
    twin = QuantizedModel(program, made.plan, made.bounds, shapes, made.tuning.variables)
    floats = build(twin, input_shapes=[x.shape for x in values[: len(program.inputs)]]).graph
    return [(floats, {x: x.encode(value) for x, value in zip(floats.inputs, values)})]


def _loaded(
    graph: FileGraph, values: Values, kernels: Kernels = "default"
) -> tuple[Runtime, dict[int, np.ndarray]]:
    call = {i: values[x] for i, x in enumerate(graph.inputs)}  # The inputs are the first tensors.
    return Runtime(flatbuffer.encode(graph), kernels), call


def _seconds(runs: Sequence[tuple[FileGraph, Values]]) -> list[float]:
    """Returns each graph's quickest run. They take turns, so that a busy moment hits them alike."""
    loaded = [_loaded(*run) for run in runs]
    for runtime, call in loaded * _ROUNDS:
        last = min(runtime.seconds, default=math.inf)
        runtime.run([call] * int(np.clip(_ROUND_SECONDS / (last + 1e-9), 1, _ROUND_RUNS)))
    return [min(runtime.seconds) for runtime, _ in loaded]


def _kind(op: Operator) -> str:
    weights = tflite.weights_of(op)
    packed = f" with {weights.dtype} weights" if weights and tflite.bits_of(weights) < 8 else ""
    return f"{'int16' if op.is_wide else op.outputs[0].dtype} {op.code}{packed}"


def _slowest(graph: FileGraph, inputs: Values) -> tuple[tuple[str, int, float], ...]:
    """Times each kind of operator as a file of its own, on the values that it gets in the whole."""
    numbers = {tensor: i for i, tensor in enumerate(graph.tensors)}
    unpacking = dict.fromkeys(
        op for op in graph.operators if all(x.data is not None for x in op.inputs)
    )
    kinds = collections.defaultdict(list)
    for op in graph.operators:
        if op not in unpacking:
            kinds[_kind(op)].append(op)
    whole, call = _loaded(graph, inputs, kernels="builtin")
    seconds = {}
    with contextlib.suppress(RuntimeFailure):
        whole.run([call])
        for kind, ops in kinds.items():
            read = dict.fromkeys(x for op in ops for x in op.inputs if x is not ABSENT)
            ops = [*(op for op in unpacking if op.outputs[0] in read), *ops]
            made = dict.fromkeys(y for op in ops for y in op.outputs)
            fed = [x for x in read if x.data is None and x not in made]
            part = FileGraph(ops, fed, [y for y in made if y not in read])
            values = dict(zip(fed, whole.read([numbers[x] for x in fed])))
            (seconds[kind],) = _seconds([(part, values)])
    total = sum(seconds.values())
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_NAMED_KINDS]
    shares = ((kind, len(kinds[kind]), seconds[kind] / total) for kind in ranked)
    return tuple(entry for entry in shares if entry[2] >= _NAMED_SHARE)
