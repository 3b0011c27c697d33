"""Finds the ops that 8 bits would wreck: recurrences, variances and lopsided joins."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping

from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS

# A joined branch this many times narrower than the whole would be left with 3 bits.
LOPSIDED = 32
_ARITHMETIC = frozenset({"ADD", "SUB", "MUL", "ABS", "RSQRT"})
_AVERAGES = frozenset({"MEAN", "SUM"})
_GATES = frozenset({"LOGISTIC", "TANH"})


def _is_weighted(op: Op) -> bool:
    return KERNELS[op.kernel].weights is not None


def recurrent(graph: LoweredGraph) -> set[Op]:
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


def normalising(graph: LoweredGraph) -> set[Op]:
    """Returns the ops from a variance to the value that is divided by its root."""

    def sources(op: Op) -> list[Op]:
        before = [other for other in graph.before(op) if _is_statistic(other)]
        if op.kernel in _AVERAGES:
            return [other for other in before if is_square(other)]
        # What is squared is the input or its mean. The input has no more bits to give.
        return [s for s in before if s.kernel in _AVERAGES] if is_square(op) else before

    narrow = set(graph.narrow_roots)
    roots = {s for s in graph.ops if s.kernel == "RSQRT" and s.outputs[0].name not in narrow}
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


def lopsided(graph: LoweredGraph, spans: Mapping[str, float]) -> set[Op]:
    """Returns the joins that would flatten a narrow branch, and the ops that read them."""

    def is_lopsided(op: Op) -> bool:
        whole = spans.get(op.outputs[0].name, 0.0)
        return any(0 < spans.get(x.name, 0.0) * LOPSIDED < whole for x in op.tensors)

    joins = [s for s in graph.ops if s.kernel in ("CONCATENATION", "PACK") and is_lopsided(s)]
    return closure(joins, lambda s: graph.after(s) if KERNELS[s.kernel].keeps_range else [])


def overflowing(lowered: LoweredGraph, spans: Mapping[str, float]) -> list[Op]:
    """Returns the ops whose inputs span more than their 16-bit kernels can scale."""
    return [
        op
        for op in lowered.ops
        if any(spans.get(x.name, 0) > KERNELS[op.kernel].input_spans[1] / 2 for x in op.tensors)
    ]
