"""Finds from a graph's structure the ops that need 16 bits, for plans that have no samples."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping

from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.passes.recurrence import loop_ops

# The greatest variance over the least. At this ratio, rounding the variance to 8 bits costs the
# faintest row less than the rounding of its own values has.
NARROW = 32
LONG = 64  # An even softmax of this length has 4 steps of 1/256 for each entry.
_TOO_LONG = 256  # Past this it has under one, and past twice this the whole row rounds to zero.
_MIXERS = ("BATCH_MATMUL", "FULLY_CONNECTED", "MUL")
_ARITHMETIC = frozenset({"ADD", "SUB", "MUL", "ABS", "RSQRT"})
_AVERAGES = frozenset({"MEAN", "SUM"})
_GATES = frozenset({"LOGISTIC", "TANH"})


def _is_weighted(op: Op) -> bool:
    return KERNELS[op.kernel].weights is not None


def recurrent(graph: LoweredGraph) -> set[Op]:
    """Returns the ops of cells and of loops. A loop can be rolled only if its steps are alike."""
    return _gated_cells(graph) | loop_ops(graph)


def _gated_cells(graph: LoweredGraph) -> set[Op]:
    """Returns the ops of gated cells, through which rounding error would build up over time.

    A cell lies between two uses of one weight, or between the reading and writing of a state.
    """
    lowered = graph
    uses = collections.Counter(op.inputs[1] for op in lowered.ops if _is_weighted(op))
    bits = {weight: 2 << i for i, (weight, count) in enumerate(uses.items()) if count > 1}
    if not bits and not lowered.states:
        return set()
    first_state = len(lowered.inputs) - lowered.states, len(lowered.outputs) - lowered.states
    state = {*lowered.inputs[first_state[0] :], *lowered.outputs[first_state[1] :]}

    def own(op: Op) -> int:
        return bits.get(op.inputs[1], 0) if _is_weighted(op) else 0

    def spread(ops: Iterable[Op], neighbours: Callable[[Op], list[Op]], side: str) -> dict[Op, int]:
        seen: dict[Op, int] = {}
        for op in ops:
            seen[op] = int(not state.isdisjoint(getattr(op, side)))
            for other in neighbours(op):
                seen[op] |= seen[other] | own(other)
        return seen

    upstream = spread(lowered.ops, graph.before, "tensors")
    downstream = spread(reversed(lowered.ops), graph.after, "outputs")
    loops = {op: upstream[op] & downstream[op] for op in lowered.ops}
    gated = 1
    for op in lowered.ops:
        gated |= loops[op] if op.kernel in _GATES else 0
    cells = {op for op in lowered.ops if (loops[op] | own(op)) & gated}
    # The last step's gates, and the sums that feed each step, lie outside but belong to the cell.
    tails = closure(cells, lambda s: [n for n in graph.after(s) if _is_cell_op(n)])
    return closure(
        tails,
        lambda s: (
            [] if _is_weighted(s) else [n for n in graph.before(s) if _is_cell_op(n) or own(n)]
        ),
    )


def _is_cell_op(op: Op) -> bool:
    return op.kernel in _ARITHMETIC | _GATES or KERNELS[op.kernel].keeps_range


def _is_statistic(op: Op) -> bool:
    is_arithmetic = op.kernel in _ARITHMETIC | _AVERAGES or is_square(op)
    return is_arithmetic or KERNELS[op.kernel].keeps_range


def is_square(op: Op) -> bool:
    """Says whether an op multiplies each element, or each row, by itself."""
    is_row = op.kernel == "BATCH_MATMUL" and op.outputs[0].shape[-2:] == (1, 1)
    return (op.kernel == "MUL" or is_row) and op.inputs[0] == op.inputs[1]


def _normalising(graph: LoweredGraph, roots: set[Op]) -> set[Op]:
    """Returns the ops from a variance to the value that is divided by its root."""

    def sources(op: Op) -> list[Op]:
        before = [other for other in graph.before(op) if _is_statistic(other)]
        if op.kernel in _AVERAGES:
            return [other for other in before if is_square(other)]
        # What is squared is the input or its mean. The input has no more bits to give.
        return [s for s in before if s.kernel in _AVERAGES] if is_square(op) else before

    found = closure(roots, sources)
    factors: set[Tensor] = set()  # Roots, alone or scaled.
    terms: set[Tensor] = set()  # Products of those with the data.
    for op in graph.ops:
        inputs = set(op.tensors)
        is_scaled = op.kernel == "MUL" or KERNELS[op.kernel].keeps_range
        if op in roots or (is_scaled and inputs <= factors):
            factors.update(op.outputs)
            found.add(op)
        elif op.kernel == "MUL" and (inputs & factors or len(inputs & terms) == 2):
            terms.update(op.outputs)
            found.add(op)
        elif op.kernel in ("ADD", "SUB") and inputs <= terms:
            # In x * root + (beta - mean * root), two large terms cancel.
            if len(inputs) == 2:
                found.update([op, *graph.before(op)])
            else:
                terms.update(op.outputs)
    return found


def mixers(graph: LoweredGraph, softmax: Op) -> list[Op]:
    """Returns the products in which a softmax weighs other values, as in attention."""

    def onward(op: Op) -> list[Op]:
        return graph.after(op) if op is softmax or KERNELS[op.kernel].keeps_range else []

    return [op for op in closure([softmax], onward) if op.kernel in _MIXERS]


def sensitive(graph: LoweredGraph, spans: Mapping[str, float] | None = None) -> set[Op]:
    """Returns recurrent cells, variances and their roots, and attention over long rows.

    With `spans`, it leaves out the roots whose inputs span little.
    """

    def is_wide(root: Op) -> bool:
        most, result = ((spans or {}).get(t.name, math.inf) for t in (*root.tensors, *root.outputs))
        return most * result**2 > NARROW

    found = recurrent(graph) | _normalising(
        graph, {op for op in graph.ops if op.kernel == "RSQRT" and is_wide(op)}
    )
    for op in graph.ops:
        if op.kernel == "SOFTMAX" and (op.outputs[0].shape[-1] or 0) > _TOO_LONG:
            found.update(products := mixers(graph, op), [op] * bool(products))
    return found


def is_scaling(op: Op) -> bool:
    """Says whether an op is a scale and shift for each channel, written as a convolution."""
    weights = op.expressions[0] if op.kernel == "DEPTHWISE_CONV_2D" else None
    while weights and weights.op == "Mul":  # Equalization puts its factors in front.
        weights = weights.args[1]
    return weights is not None and weights.op == "broadcast"


def overflowing(lowered: LoweredGraph, spans: Mapping[str, float]) -> list[Op]:
    """Returns the ops whose inputs span more than their 16-bit kernels can scale."""
    return [
        op
        for op in lowered.ops
        if any(spans.get(x.name, 0) > KERNELS[op.kernel].input_spans[1] / 2 for x in op.tensors)
    ]
