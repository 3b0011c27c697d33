"""Runs a file in the LiteRT interpreter and compares it with the simulation."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from graph_transforms.commands import silenced_stderr
from quantize.errors import ExportError
from quantize.ir.ops import Op
from quantize.kernels import KERNELS, island
from quantize.kernels.table import as_builtin
from quantize.litert.operators import FileGraph, FileTensor
from quantize.simulation.simulator import Simulator

# An island's error may be this share of its result's size, or affect this share of its integers.
FLOAT_TOLERANCE = 0.01
# Ops with several right results: rounding makes scores equal, and runtimes order ties differently.
_UNSETTLED = re.compile(r".*(NonMaxSuppression|TopK|Random|Multinomial|TruncatedNormal).*")


def invoke(
    content: bytes, inputs: Sequence[np.ndarray], keep_all: bool = False, delegates: bool = False
) -> Interpreter:
    """Runs the file once: as users do, or with every tensor kept. The latter is on the built-in
    kernels, unless it `delegates` each op to XNNPACK by itself."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if keep_all else OpResolverType.AUTO
    try:
        with silenced_stderr(), warnings.catch_warnings():  # XNNPACK announces itself.
            warnings.filterwarnings("ignore", ".*preserve_all_tensors")
            interpreter = Interpreter(
                model_content=content,
                experimental_op_resolver_type=OpResolverType.BUILTIN if delegates else kernels,
                experimental_preserve_all_tensors=keep_all,
                experimental_disable_delegate_node_fusion=delegates,
            )
            details = interpreter.get_input_details()
            for detail, array in zip(details, inputs):
                if tuple(detail["shape"]) != array.shape:
                    interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
            interpreter.allocate_tensors()
            for detail, array in zip(details, inputs):
                interpreter.set_tensor(detail["index"], array)
            interpreter.invoke()
    except (RuntimeError, ValueError) as error:
        raise ExportError(
            f"LiteRT cannot run the file, so it was not written: {error} "
            "A rule can keep the layer float, or give it another width."
        ) from error
    return interpreter


def _steps_apart(tensor: FileTensor, codes: np.ndarray, simulated: np.ndarray) -> np.ndarray:
    if codes.shape != simulated.shape:
        raise ExportError(
            f"{tensor.name!r} has the shape {codes.shape} in LiteRT but {simulated.shape} in the "
            "simulation, so the file was not written. A rule can keep the layer float."
        )
    return np.abs(codes.astype(np.int64) - tensor.encode(simulated))


def check(content: bytes, graph: FileGraph, simulator: Simulator) -> tuple[int, float]:
    """Returns the most steps by which one op is off, and the mean over the model's outputs.

    The simulator holds the values of one run. Each op is judged on the interpreter's own inputs
    to it, since a deep network amplifies a single rounding that went the other way. That uses
    LiteRT's built-in kernels; the outputs are judged under XNNPACK, its default.
    """
    plan, values = simulator.plan, simulator.values
    inputs = [x.encode(values[t.name].numpy()) for x, t in zip(graph.inputs, plan.inputs)]
    numbers = {tensor: i for i, tensor in enumerate(graph.tensors)}

    interpreter = invoke(content, inputs)
    gaps = [np.zeros(0)]
    for tensor, outer in zip(plan.outputs, graph.outputs):
        inner = graph.simulated[tensor.name]
        if tensor.is_real:
            codes = inner.encode(outer.decode(interpreter.get_tensor(numbers[outer])))
            gaps.append(_steps_apart(inner, codes, values[tensor.name].numpy()).ravel())
    every_gap = np.concatenate(gaps)

    # The built-in blockwise kernel is 500 times slower, and no one would ship on it.
    is_float = plan.settings.has_float_activations
    interpreter = invoke(content, inputs, keep_all=True, delegates=is_float)
    worst = 0
    for op in plan.ops:
        for tensor, simulated in zip(op.outputs, simulator.run(op if is_float else as_builtin(op))):
            stored = graph.simulated[tensor.name]
            if stored not in numbers or simulated.shape.num_elements() == 0:
                continue
            codes = interpreter.get_tensor(numbers[stored])
            if op.kernel == "FLOAT" or tensor.dtype == island.UNROUNDED:
                judge_float(op, codes, simulated.numpy())
            else:
                gap = int(_steps_apart(stored, codes, simulated.numpy()).max())
                _judge(op, gap, tensor.is_real)
                worst = max(worst, gap)
            simulator.admit(tensor, stored.decode(codes))
    return worst, float(every_gap.sum() / max(every_gap.size, 1))


def _judge(op: Op, gap: int, is_real: bool) -> None:
    allowed = KERNELS[op.kernel].tolerance[op.bits == 16] if is_real else 0
    if gap > allowed:
        raise ExportError(
            f"In LiteRT, the {op.kernel} for {op.layer!r} is {gap} steps from the simulation, "
            f"where {allowed} is allowed, so the file was not written. A rule can keep the layer "
            "float, or give it another width."
        )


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
