"""Graphs that carry their own ranges: they need data only where a range cannot be derived."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, Node
from quantize.analysis import observation
from quantize.errors import DataError
from quantize.ir.expressions import Evaluator, Expr, literal
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.kernels import KERNELS
from quantize.kernels.table import compute
from quantize.passes import scale_limits
from quantize.passes.planning import make_plan
from quantize.settings import Settings
from quantize.simulation import in_place, quantizers
from quantize.simulation.executor import Executor

Interval = tuple[float, float]

_LIMIT_MARGIN = 1.01
_MAX_LISTED = 5
_PROBES = 1025
_AVERAGES = frozenset({"MEAN", "QUANTIZE", "FROM_INTEGER", "CAST"})


def is_trained(lowered: LoweredGraph) -> bool:
    return any(op.kernel == "FAKE_QUANT" for op in lowered.ops)


def sample_shapes(program: Program) -> list[tuple[int, ...]]:
    """Returns the shape of one sample of each input, which the model itself must declare."""
    shapes = []
    for port in program.inputs:
        shape = port.shape if program.batch_size == 0 else port.shape[1:]
        if None in shape:
            raise DataError(
                f"The input {port.name!r} has the shape {list(port.shape)}. Without data, give "
                "its open sizes in `input_shapes`."
            )
        shapes.append(tuple(size or 0 for size in shape))
    return shapes


def without_data(
    program: Program, lowered: LoweredGraph, settings: Settings
) -> tuple[Plan, np.ndarray]:
    """Returns a plan and its bounds, from trained and fixed ranges and what follows from them.

    Raises:
      DataError: naming the tensors whose ranges only data can give.
    """
    if not is_trained(lowered):
        raise DataError(
            "The model has no trained ranges, so it needs `data`: a few hundred typical inputs."
        )
    leading = () if program.batch_size == 0 else (program.batch_size or 1,)
    shapes = sample_shapes(program)
    batch = [np.zeros((*leading, *s), port.dtype) for s, port in zip(shapes, program.inputs)]
    plan = keep_weight_grids(program, make_plan(lowered, settings))
    executor = Executor(program, plan, {v.tensor: v.value for v in program.variables})
    evaluate = executor.simulator(batch).evaluate
    known = _derive(plan, evaluate)
    owners = (t for t in (*plan.inputs, *(y for s in plan.ops for y in s.outputs)) if t.is_real)
    if lacking := [t.name.removesuffix(":0") for t in owners if t not in known]:
        more = f" and {len(lacking) - _MAX_LISTED} more" if len(lacking) > _MAX_LISTED else ""
        raise DataError(
            f"The model has no trained range for {', '.join(map(repr, lacking[:_MAX_LISTED]))}"
            f"{more}, and none follows from the others. Give `data`: some typical inputs."
        )
    bounds = observation.bounds_of(plan, {t.name: ends for t, ends in known.items()})
    return plan, scale_limits.within_limits(plan, bounds, evaluate, _LIMIT_MARGIN)


def _derive(plan: Plan, evaluate: Evaluator) -> dict[Tensor, Interval]:
    """Returns an interval for each tensor that is sure to hold the values that matter."""
    known: dict[Tensor, Interval] = {}
    for x in plan.inputs:
        if x.dtype in ("uint8", "bool"):
            known[x] = 0.0, 255.0 if x.dtype == "uint8" else 1.0
    for tensor in (*plan.inputs, *(y for op in plan.ops for y in op.outputs)):
        if tensor.is_real and (trained := plan.range_of(tensor)).fixed:
            known[tensor] = quantizers.fixed_bounds(trained)

    def forwards() -> None:
        for op in plan.ops:
            if op.outputs[0] not in known and (ends := _result(op, known, evaluate)):
                known.update(dict.fromkeys(op.outputs, ends))

    forwards()
    # What only leads to a trained range would be clipped beyond the values that map onto it.
    wanted: dict[Tensor, list[Interval | None]] = {y: [None] for y in plan.outputs}

    def settle(tensor: Tensor) -> None:
        needs = wanted.get(tensor, [None])
        if tensor not in known and tensor.is_real and None not in needs:
            known[tensor] = _hull(np.array(needs))

    for op in reversed(plan.ops):
        for y in op.outputs:
            settle(y)
        for x in op.tensors:
            is_open = x not in known and op.outputs[0] in known
            need = _source(op, known[op.outputs[0]], evaluate) if is_open else None
            wanted.setdefault(x, []).append(need)
    for x in plan.inputs:
        settle(x)
    forwards()
    return known


def _hull(values: np.ndarray) -> Interval:
    return float(np.min(values)), float(np.max(values))


def _is_scale(op: Op) -> bool:
    """Says whether an op with weights only scales and shifts each channel."""
    return bool(KERNELS[op.kernel].weights) and in_place.unfolded(op) is None


def _result(op: Op, known: dict[Tensor, Interval], evaluate: Evaluator) -> Interval | None:
    kernel = KERNELS[op.kernel]
    data = [x for x in op.tensors if x.is_real] or op.tensors[:1]
    if not op.outputs[0].is_real or not all(x in known for x in data):
        return None
    if kernel.keeps_range or op.kernel in _AVERAGES:
        constants = [evaluate(x) for x in op.expressions if _is_constant(x, evaluate)]
        ends = [known[x] for x in data] + [_hull(c.numpy()) for c in constants if tf.size(c)]
        return _hull(np.array(ends)) if ends else None
    # A function with no value at zero is unbounded near it.
    if kernel.elementwise and len(op.inputs) == 1 and kernel.undefined is None:
        probes = tf.constant(np.linspace(*known[data[0]], _PROBES), tf.float32)
        values = np.asarray(compute(op, [probes])[0])
    elif (kernel.elementwise and len(op.inputs) == 2) or _is_scale(op):
        # These take their extremes at the operands' ends, or at zero.
        choices = [
            [tf.constant(end, tf.float32, [1] * x.rank) for end in known[x]]
            if isinstance(x, Tensor)
            else [evaluate(x)]
            for x in op.inputs
        ]
        if _is_scale(op):
            choices[0] = [x * tf.ones_like(choices[2][0]) for x in choices[0]]
        results = [compute(op, list(operands))[0] for operands in itertools.product(*choices)]
        values = np.concatenate([np.ravel(result) for result in results])
    elif op.activation == "RELU6":
        return 0.0, 6.0
    else:
        return None
    return _hull(values) if np.isfinite(values).all() else None


def _is_constant(operand: Expr, evaluate: Evaluator) -> bool:
    is_size = operand.op in ("int32", "stack", "concat", "gather", "shape")
    return not is_size and evaluate(operand).dtype == tf.float32


def _source(op: Op, result: Interval, evaluate: Evaluator) -> Interval | None:
    """Returns the inputs that an op maps onto an interval, if it is a scale and a shift."""
    if KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE":
        return result
    is_affine = op.kernel in ("ADD", "SUB", "MUL") or _is_scale(op)
    if not is_affine or op.activation or len(op.tensors) != 1:
        return None

    def at(value: float) -> np.ndarray:
        operands = [evaluate(x) if isinstance(x, Expr) else tf.constant(value) for x in op.inputs]
        if _is_scale(op):
            return np.ravel(value * operands[1]) + operands[2].numpy()
        return compute(op, operands)[0].numpy()

    shift, slope = at(0.0), at(2.0**10) / 2**10 - at(0.0) / 2**10
    used = np.asarray(slope != 0)
    ends: Sequence[np.ndarray] = [
        (end - np.asarray(shift)[used]) / np.asarray(slope)[used] for end in result
    ]
    return _hull(np.array(ends)) if used.any() else None


def keep_weight_grids(program: Program, plan: Plan) -> Plan:
    """Keeps the one scale that FakeQuant trained weights with, so they are not rounded twice.

    Its range may be asymmetric. A channel that passes the symmetric codes gets a larger scale.
    """
    if not any(node.op.startswith("FakeQuant") for node in program.graph_def.node):
        return plan
    graph = Graph(program.graph_def)
    variables = {variable.tensor: variable.value for variable in program.variables}

    def keep(op: Op) -> Op:
        parts = in_place.stored_weights(op)
        node = graph.value(in_place.source_of(parts[0])).node if parts else None
        if not parts or not node or not (fake_quant := _per_tensor(node)):
            return op
        source = node.inputs[0]
        if (stored := variables.get(source.name, source.constant)) is None:
            return op
        rounded = tf.raw_ops.FakeQuantWithMinMaxArgs(inputs=stored, **fake_quant)
        weights = np.abs(Evaluator(lambda name: rounded)(parts[0]))
        levels = 2 ** fake_quant["num_bits"] - 1 - fake_quant["narrow_range"]
        limit = (fake_quant["max"] - fake_quant["min"]) / levels * (2 ** (op.weights.bits - 1) - 1)
        largest = weights.reshape(-1, weights.shape[-1] if op.weights.per_channel else 1).max(0)
        shares = np.maximum(limit / np.where(largest > 0, largest, limit), 1.0)
        return op.replace(clip_ratio=literal(shares if op.weights.per_channel else shares[0]))

    return dataclasses.replace(plan, ops=tuple(map(keep, plan.ops)))


def _per_tensor(node: Node) -> dict[str, float] | None:
    """Returns the arguments of a FakeQuant node with one constant range."""
    if node.op == "FakeQuantWithMinMaxArgs":
        ends = [node.attr("min"), node.attr("max")]
    elif node.op == "FakeQuantWithMinMaxVars":
        ends = [value.constant for value in node.inputs[1:]]
    else:
        return None
    if any(end is None for end in ends) or not ends[0] < ends[1]:
        return None
    widths = {name: node.attr(name) for name in ("num_bits", "narrow_range")}
    return {"min": float(ends[0]), "max": float(ends[1]), **widths}
