"""Finds the steps that 8 bits would wreck: recurrences, variances and lopsided joins."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping

from graph_transforms.graph import reachable
from quantize.kernels import KERNELS
from quantize.kernels.expressions import Expr
from quantize.kernels.steps import Step, Tensor
from quantize.planning.cover import Cover, producers_of, readers_of

# A joined branch this many times narrower than the whole would be left with 3 bits.
LOPSIDED = 32
_ARITHMETIC = frozenset({"ADD", "SUB", "MUL", "ABS", "RSQRT"})
_AVERAGES = frozenset({"MEAN", "SUM"})
_GATES = frozenset({"LOGISTIC", "TANH"})


def closure(start: Iterable[Step], step: Callable[[Step], Iterable[Step]]) -> set[Step]:
    return set(reachable(start, step))


def _is_weighted(step: Step) -> bool:
    return KERNELS[step.kernel].weights is not None


class Flow:
    """Says which steps feed which."""

    def __init__(self, cover: Cover) -> None:
        self.cover = cover
        self.producers = producers_of(cover.steps)
        self.readers = readers_of(cover.steps)

    def before(self, step: Step) -> list[Step]:
        return [self.producers[x] for x in step.tensors if x in self.producers]

    def after(self, step: Step) -> list[Step]:
        return [reader for y in step.outputs for reader in self.readers.get(y, ())]


def recurrent(flow: Flow) -> set[Step]:
    """Returns the steps of gated cells, through which rounding error would build up over time.

    A cell lies between two uses of one weight, or between the reading and writing of a state.
    """
    cover = flow.cover
    uses = collections.Counter(step.inputs[1] for step in cover.steps if _is_weighted(step))
    bits = {weight: 2 << i for i, (weight, count) in enumerate(uses.items()) if count > 1}
    if not bits and not cover.states:
        return set()
    first_state = len(cover.inputs) - cover.states, len(cover.outputs) - cover.states
    state = {*cover.inputs[first_state[0] :], *cover.outputs[first_state[1] :]}

    def own(step: Step) -> int:
        return bits.get(step.inputs[1], 0) if _is_weighted(step) else 0

    def spread(
        steps: Iterable[Step], neighbours: Callable[[Step], list[Step]], side: str
    ) -> dict[Step, int]:
        seen: dict[Step, int] = {}
        for step in steps:
            seen[step] = int(not state.isdisjoint(getattr(step, side)))
            for other in neighbours(step):
                seen[step] |= seen[other] | own(other)
        return seen

    upstream = spread(cover.steps, flow.before, "tensors")
    downstream = spread(reversed(cover.steps), flow.after, "outputs")
    loops = {step: upstream[step] & downstream[step] for step in cover.steps}
    gated = 1
    for step in cover.steps:
        gated |= loops[step] if step.kernel in _GATES else 0
    cells = {step for step in cover.steps if (loops[step] | own(step)) & gated}
    # The last step's gates, and the sums that feed each step, lie outside but belong to the cell.
    tails = closure(cells, lambda s: [n for n in flow.after(s) if _is_cell_op(n)])
    return closure(
        tails,
        lambda s: (
            [] if _is_weighted(s) else [n for n in flow.before(s) if _is_cell_op(n) or own(n)]
        ),
    )


def _is_cell_op(step: Step) -> bool:
    return step.kernel in _ARITHMETIC | _GATES or KERNELS[step.kernel].keeps_range


def shared_inputs(cells: set[Step], cover: Cover) -> list[list[Tensor]]:
    """Groups the outputs of a cell's products over time, so that their inputs can share a range,
    and with it one stored bias."""
    groups: dict[tuple[Tensor | Expr, ...], list[Tensor]] = collections.defaultdict(list)
    for step in cover.steps:
        if step in cells and _is_weighted(step):
            groups[step.inputs[1:]].append(step.outputs[0])
    return list(groups.values())


def _is_statistic(step: Step) -> bool:
    is_arithmetic = step.kernel in _ARITHMETIC | _AVERAGES or is_square(step)
    return is_arithmetic or KERNELS[step.kernel].keeps_range


def is_square(step: Step) -> bool:
    """Says whether a step multiplies each element, or each row, by itself."""
    is_row = step.kernel == "BATCH_MATMUL" and step.outputs[0].shape[-2:] == (1, 1)
    return (step.kernel == "MUL" or is_row) and step.inputs[0] == step.inputs[1]


def normalising(flow: Flow) -> set[Step]:
    """Returns the steps from a variance to the value that is divided by its root."""

    def sources(step: Step) -> list[Step]:
        before = [other for other in flow.before(step) if _is_statistic(other)]
        if step.kernel in _AVERAGES:
            return [other for other in before if is_square(other)]
        # What is squared is the input or its mean. The input has no more bits to give.
        return [s for s in before if s.kernel in _AVERAGES] if is_square(step) else before

    narrow = set(flow.cover.narrow_roots)
    roots = {s for s in flow.cover.steps if s.kernel == "RSQRT" and s.outputs[0].name not in narrow}
    found = closure(roots, sources)
    factors: set[Tensor] = set()  # Roots, alone or scaled.
    terms: set[Tensor] = set()  # Products of those with the data.
    for step in flow.cover.steps:
        inputs = set(step.tensors)
        is_scaled = step.kernel == "MUL" or KERNELS[step.kernel].keeps_range
        if step in roots or (is_scaled and inputs <= factors):
            factors.update(step.outputs)
            found.add(step)
        elif step.kernel == "MUL" and (inputs & factors or len(inputs & terms) == 2):
            terms.update(step.outputs)
            found.add(step)
        elif step.kernel in ("ADD", "SUB") and inputs <= terms:
            # In x * root + (beta - mean * root), two large terms cancel.
            if len(inputs) == 2:
                found.update([step, *flow.before(step)])
            else:
                terms.update(step.outputs)
    return found


def lopsided(flow: Flow, spans: Mapping[str, float]) -> set[Step]:
    """Returns the joins that would flatten a narrow branch, and the steps that read them."""

    def is_lopsided(step: Step) -> bool:
        whole = spans.get(step.outputs[0].name, 0.0)
        return any(0 < spans.get(x.name, 0.0) * LOPSIDED < whole for x in step.tensors)

    joins = [
        s for s in flow.cover.steps if s.kernel in ("CONCATENATION", "PACK") and is_lopsided(s)
    ]
    return closure(joins, lambda s: flow.after(s) if KERNELS[s.kernel].keeps_range else [])


def overflowing(cover: Cover, spans: Mapping[str, float]) -> list[Step]:
    """Returns the steps whose inputs span more than their 16-bit kernels can scale."""
    return [
        step
        for step in cover.steps
        if any(spans.get(x.name, 0) > KERNELS[step.kernel].input_spans[1] / 2 for x in step.tensors)
    ]
