"""Makes all steps of a recurrence alike in bit widths and ranges, so that one loop can run them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from graph_transforms.graph import reachable
from quantize.analysis.loops import Loop, Vertex, find_loops
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.ir.plan import Plan, Range
from quantize.kernels import KERNELS

Ends = tuple[float, float]
_GATES = frozenset({"LOGISTIC", "TANH"})


def vertex_of(op: Op) -> Vertex:
    constants = tuple(x if isinstance(x, Expr) else None for x in op.inputs)
    options = repr(op.attrs), op.activation, op.activations, op.weights
    results = tuple((y.shape, y.dtype) for y in op.outputs)
    key = op.kernel, constants, options, op.clip_ratio, op.input_mean, results
    has_weights = any(constants) and not KERNELS[op.kernel].keeps_range
    return Vertex(op, key, op.tensors, op.outputs, constants if has_weights else None)


def recurrences(graph: LoweredGraph) -> list[Loop]:
    """Leaves out a block that is merely applied several times: its ranges grow with the depth."""
    return [
        loop
        for loop in find_loops(list(map(vertex_of, graph.ops)))
        if loop.sequences or any(op.kernel in _GATES for op in loop.body)
    ]


def loop_ops(graph: LoweredGraph) -> set[Op]:
    """Returns the ops of every step, and those that give constant initial states."""
    loops = recurrences(graph)
    steps = {vertex.op for loop in loops for copies in loop.copies.values() for vertex in copies}
    starts = (graph.producers.get(x) for loop in loops for x in loop.carried)
    return steps | {op for op in starts if op and not op.tensors}


def tie_extremes(graph: LoweredGraph, extremes: Mapping[str, Ends]) -> dict[str, Ends]:
    """Gives each step's tensors their extremes over all steps, so that passes treat them alike."""
    tied = dict(extremes)
    for loop in recurrences(graph):
        for first, series in loop.series.items():
            if names := [x.name for x in series[first in loop.carried :] if x.name in tied]:
                lows, highs = zip(*(tied[name] for name in names))
                tied.update(dict.fromkeys(names, (min(lows), max(highs))))
    return tied


def tie_spans(graph: LoweredGraph, spans: Mapping[str, float]) -> dict[str, float]:
    tied = tie_extremes(graph, {name: (0.0, span) for name, span in spans.items()})
    return {name: span for name, (_, span) in tied.items()}


def share_step_ranges(plan: Plan, spans: Mapping[str, float]) -> Plan:
    """Merges the ranges that the same tensor has in different steps."""
    links: list[set[int]] = [set() for _ in plan.ranges]
    for series in (s for loop in recurrences(plan) for s in loop.series.values() if s[0].is_real):
        last = plan.range_of(series[-1])
        hub = plan.range_numbers[series[-1].name]
        for x in series:
            own, maker = plan.range_of(x), plan.producers.get(x)
            is_blank = maker is not None and not maker.tensors and not spans.get(x.name)
            if own.bits == last.bits and (own.fixed == last.fixed or is_blank):
                links[hub].add(plan.range_numbers[x.name])
                links[plan.range_numbers[x.name]].add(hub)
    ranges: list[Range] = []
    numbers: dict[int, int] = {}
    for number in range(len(links)):
        if number not in numbers:
            group = reachable([number], links.__getitem__)
            numbers.update(dict.fromkeys(group, len(ranges)))
            ranges.append(functools.reduce(_joined, (plan.ranges[i] for i in group)))
    renumbered = {name: numbers[number] for name, number in plan.range_numbers.items()}
    return dataclasses.replace(plan, ranges=tuple(ranges), range_numbers=renumbered)


def _joined(kept: Range, other: Range) -> Range:
    limits = min(kept.limits[0], other.limits[0]), max(kept.limits[1], other.limits[1])
    return dataclasses.replace(kept, fixed=kept.fixed or other.fixed, limits=limits)
