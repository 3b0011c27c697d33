"""Runs a file in the LiteRT interpreter and compares it with the simulation."""

from __future__ import annotations

import bisect
import collections
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from quantize.data import Samples
from quantize.data.examples import Examples
from quantize.errors import ExportError
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, island
from quantize.kernels.table import as_builtin
from quantize.litert import flatbuffer
from quantize.litert.operators import FileGraph, FileTensor
from quantize.litert.runtime import Kernels, Runtime, RuntimeFailure
from quantize.simulation.simulator import Simulator

# Extreme samples are run until so many values have gone through the file: about a second's work.
_EXTREME_VALUES, _LEAST_EXTREMES = 2**27, 4
# An island's error may be this share of its result's size, or affect this share of its integers.
FLOAT_TOLERANCE = 0.01
# Ops with several right results: rounding makes scores equal, and runtimes order ties differently.
_UNSETTLED = re.compile(r".*(NonMaxSuppression|TopK|Random|Multinomial|TruncatedNormal).*")


class KernelFault(ExportError):
    """LiteRT failed at a layer, or did not compute there what was simulated."""

    def __init__(self, message: str, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer


def outputs_of(
    graph: FileGraph, inputs: Sequence[np.ndarray], kernels: Kernels = "default"
) -> list[np.ndarray]:
    """Encodes a graph and runs it once. Raises a `RuntimeFailure` if LiteRT cannot."""
    numbers = {tensor: i for i, tensor in enumerate(graph.tensors)}
    call = {numbers[x]: array for x, array in zip(graph.inputs, inputs)}
    runtime = Runtime(flatbuffer.encode(graph), kernels)
    return runtime.run([call], [numbers[y] for y in graph.outputs])[0]


def check(
    content: bytes, graph: FileGraph, simulator: Simulator, examples: Examples | None = None
) -> tuple[int, float]:
    """Returns the most integer levels by which one op is off, and the mean over the outputs.

    The simulator holds the values of one run. Each op is judged on the interpreter's own inputs
    to it, since a deep network amplifies a single rounding that went the other way. That uses
    LiteRT's built-in kernels; the outputs are judged under XNNPACK, its default.

    Sums wrap and tables run out at the ends of a range, so each op is judged again on those
    `examples` that take it there.
    """
    checker = _Checker(content, graph, simulator)
    mean = checker.output_gap()
    worst = checker.every_op()
    if examples and examples.extremes:
        worst = max(worst, checker.extremes(examples.extremes, examples.extreme_rows))
    return worst, mean


class _Checker:
    def __init__(self, content: bytes, graph: FileGraph, simulator: Simulator) -> None:
        self._graph, self._simulator, self._plan = graph, simulator, simulator.plan
        self._numbers = {tensor: i for i, tensor in enumerate(graph.tensors)}
        self._first = [simulator.values[x.name].numpy() for x in self._plan.inputs]
        # The built-in blockwise kernel is 500 times slower, and no one would ship on it.
        self._is_float = self._plan.settings.has_float_activations
        self._content = content
        self._kernels: Kernels = "unfused" if self._is_float else "builtin"
        self._runtime = Runtime(content, self._kernels)

    def _run(self, runtime: Runtime, kernels: Kernels, values: Sequence[np.ndarray]) -> None:
        inputs = [x.encode(value) for x, value in zip(self._graph.inputs, values)]
        try:
            runtime.run([{self._numbers[x]: v for x, v in zip(self._graph.inputs, inputs)}])
        except RuntimeFailure as error:
            layer = self._failing_layer(inputs, kernels)
            where = f" at {layer!r}" if layer else ""
            message = f"LiteRT cannot run the file{where}, so it was not written: {error}"
            raise KernelFault(message, layer) from None

    def _failing_layer(self, inputs: Sequence[np.ndarray], kernels: Kernels) -> str | None:
        """An abort names no operator, so ever shorter beginnings of the file are tried."""
        graph, operators = self._graph, self._graph.operators

        def fails(last: int) -> bool:
            part = FileGraph(operators[: last + 1], graph.inputs, operators[last].outputs)
            try:
                outputs_of(part, inputs, kernels)
            except RuntimeFailure:
                return True
            return False

        first = bisect.bisect_left(range(len(operators)), True, key=fails)
        ops = reversed(self._plan.ops)  # An IDENTITY shares the tensor of the op before it.
        layers = {graph.simulated[y.name]: op.layer for op in ops for y in op.outputs}
        return next(
            (layers[y] for op in operators[first:] for y in op.outputs if y in layers), None
        )

    def output_gap(self) -> float:
        self._run(runtime := Runtime(self._content), "default", self._first)
        gaps = [np.zeros(0)]
        for tensor, outer in zip(self._plan.outputs, self._graph.outputs):
            if tensor.is_real:
                inner = self._graph.simulated[tensor.name]
                codes = inner.encode(outer.decode(runtime.read([self._numbers[outer]])[0]))
                simulated = self._simulator.values[tensor.name].numpy()
                gaps.append(_levels_apart(inner, codes, simulated, None).ravel())
        every_gap = np.concatenate(gaps)
        return float(every_gap.sum() / max(every_gap.size, 1))

    def every_op(self) -> int:
        self._run(self._runtime, self._kernels, self._first)
        return max(map(self._judge, self._plan.ops), default=0)

    def extremes(self, samples: Samples, rows_by_tensor: Mapping[str, Sequence[int]]) -> int:
        pairs = list(zip(samples.inputs, self._first))
        # Samples of another size might hold indices that the file's does not have.
        if any(first.shape[first.ndim - x.ndim + 1 :] != x.shape[1:] for x, first in pairs):
            return 0
        sizes = sum(math.prod(tensor.shape) for tensor in self._numbers)
        count = max(_EXTREME_VALUES // max(sizes, 1), _LEAST_EXTREMES)
        worst = 0
        for row, ops in sorted(_ops_by_row(self._plan.ops, rows_by_tensor).items())[:count]:
            inputs = [np.broadcast_to(x[row], first.shape) for x, first in pairs]
            self._run(self._runtime, self._kernels, [*inputs, *self._first[len(inputs) :]])
            loaded: dict[Tensor, bool] = {}
            for op in ops:
                if all(self._load(x, loaded) for x in op.tensors):
                    worst = max(worst, self._judge(op))
        return worst

    def _codes(self, tensor: Tensor) -> np.ndarray | None:
        """Returns what the last run left in a tensor, if the file has it and it is not empty."""
        stored, shape = (
            self._graph.simulated[tensor.name],
            self._simulator.values[tensor.name].shape,
        )
        if stored not in self._numbers or not shape.num_elements():
            return None
        (codes,) = self._runtime.read([self._numbers[stored]])
        # The file may hold it with fewer axes.
        return codes.reshape(shape) if codes.size == shape.num_elements() else codes

    def _load(self, tensor: Tensor, loaded: dict[Tensor, bool]) -> bool:
        """Gives the simulator a tensor of the last run. Says whether that could be done."""
        if tensor not in loaded:
            stored, op = self._graph.simulated[tensor.name], self._plan.producers.get(tensor)
            if stored.open_axes and self._plan.floats:  # Its size may depend on the values.
                loaded[tensor] = False
            elif (codes := self._codes(tensor)) is not None:
                self._simulator.admit(tensor, stored.decode(codes))
                loaded[tensor] = True
            else:  # The file merged it into its neighbours.
                loaded[tensor] = False
                if op and op.kernel != "FLOAT" and all(self._load(x, loaded) for x in op.tensors):
                    loaded[tensor] = bool(self._simulator.run(op))
        return loaded[tensor]

    def _judge(self, op: Op) -> int:
        """Returns how far an op is off. The simulator goes on from the file's results."""
        worst = 0
        results = self._simulator.run(op if self._is_float else as_builtin(op))
        for tensor, simulated in zip(op.outputs, results):
            if (codes := self._codes(tensor)) is None:
                continue
            stored = self._graph.simulated[tensor.name]
            if op.kernel == "FLOAT" or tensor.dtype == island.UNROUNDED:
                judge_float(op, codes, simulated.numpy())
            else:
                gap = int(_levels_apart(stored, codes, simulated.numpy(), op.layer).max())
                allowed = KERNELS[op.kernel].tolerance[op.bits == 16] if tensor.is_real else 0
                if gap > allowed:
                    raise KernelFault(
                        f"In LiteRT, the {op.kernel} for {op.layer!r} is {gap} integer levels from "
                        f"the simulation, where {allowed} is allowed, so the file was not written.",
                        op.layer,
                    )
                worst = max(worst, gap)
            self._simulator.admit(tensor, stored.decode(codes))
        return worst


def _ops_by_row(
    ops: Sequence[Op], rows_by_tensor: Mapping[str, Sequence[int]]
) -> dict[int, list[Op]]:
    """A tensor that a later pass made, or a comparison's, takes the rows of what it comes from."""
    known, found = dict(rows_by_tensor), collections.defaultdict(list)
    for op in ops:
        inherited = [row for x in op.tensors for row in known.get(x.name, ())][:2]
        rows = {row for y in op.outputs for row in known.setdefault(y.name, inherited)}
        kernel = KERNELS[op.kernel]
        only_moves = kernel.keeps_range and not kernel.rounds
        for row in () if only_moves or op.kernel == "FLOAT" else rows:
            found[row].append(op)
    return found


def _levels_apart(
    tensor: FileTensor, codes: np.ndarray, simulated: np.ndarray, layer: str | None
) -> np.ndarray:
    if codes.shape != simulated.shape:
        raise KernelFault(
            f"{tensor.name!r} has the shape {codes.shape} in LiteRT but {simulated.shape} in the "
            "simulation, so the file was not written.",
            layer,
        )
    return np.abs(codes.astype(np.int64) - tensor.encode(simulated))


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind not in "fc":
        return bool(np.count_nonzero(actual != expected) <= FLOAT_TOLERANCE * expected.size)
    finite = np.isfinite(expected)
    error = np.linalg.norm((actual[finite] - expected[finite]).astype(complex))
    size = np.linalg.norm(expected[finite].astype(complex))
    return bool(error <= FLOAT_TOLERANCE * size + 1e-5 * np.sqrt(expected.size))


def judge_float(op: Op, actual: np.ndarray, expected: np.ndarray) -> None:
    """Raises an error unless a float op gave in LiteRT what it gives in TensorFlow."""
    if _agree(np.asarray(actual), np.asarray(expected)):
        return
    if op.kernel == "FLOAT":
        graph = island.view(op.attrs)
        inner = (node for function in graph.library.function for node in function.node_def)
        if any(_UNSETTLED.fullmatch(node.op) for node in (*graph, *inner)):
            return
    raise ExportError(
        f"In LiteRT, the float ops at {op.layer!r} do not give what they give in TensorFlow, so "
        "the file was not written. Cut them off with `inputs` and `outputs`."
    )
