"""Lowers a graph so that the first step of a recurrence has the same ops as every other step.

A constant initial state would otherwise be folded into that step, which a loop could then not run.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.duplicates import attribute_digest
from graph_transforms.graph import Graph, Node, Value, reachable
from quantize.analysis.loops import Finder, Vertex
from quantize.ir.expressions import call, named
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.passes.lowering import control
from quantize.passes.lowering.lower import lower
from quantize.passes.lowering.region import Region
from quantize.settings import Settings

Use = tuple[Node, int]


def lower_with_initial_states(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], settings: Settings, states: int
) -> LoweredGraph:
    """Is `lower`, with an op that reads no tensor for each constant initial state."""
    region = Region(graph, *([graph.value(n) for n in names] for names in (inputs, outputs)))
    runs = _steps(region)
    _share_constants(region, runs)
    stand_ins: dict[Value, Value] = {}
    for (initial, _), uses in _initial_states(region, runs).items():
        name = f"{uses[0][0].name}/initial_state"
        stand_in = graph.add("Placeholder", name, dtype=initial.dtype).output()
        stand_in.node.specs, stand_ins[stand_in] = [(initial.dtype, initial.shape)], initial
        for node, slot in uses:
            node.set_input(slot, stand_in)
    names = [stand_in.name for stand_in in stand_ins]
    lowered = lower(graph, [*names, *inputs], outputs, settings, states)
    tensors = lowered.inputs[: len(names)]
    readers = [op for x in tensors for op in lowered.readers.get(x, ())]
    if any(op.kernel in ("FLOAT", "TO_FLOAT") for op in readers):
        for stand_in, initial in stand_ins.items():
            stand_in.replace_uses(initial)
        return lower(graph, inputs, outputs, settings, states)
    internal = {x: dataclasses.replace(x, is_internal=True) for x in tensors}
    replacements = {op: [op.renamed(internal)] for op in readers}
    for x, initial in zip(tensors, stand_ins.values()):
        first, value = lowered.readers[x][0], named(initial.name)
        made = Op("RESHAPE", (value, call("shape", value)), (internal[x],), nodes=(first.layer,))
        replacements[first].insert(0, made)
    return dataclasses.replace(lowered.replaced(replacements), inputs=lowered.inputs[len(names) :])


def _steps(region: Region) -> list[list[Node]]:
    """Returns the copies of each node of a recurrence, step by step."""

    def vertex(node: Node) -> Vertex:
        weights = (x for x in node.inputs[1:] if x.dtype == "float32" and region.is_parameter(x))
        key = node.op, attribute_digest(node)
        return Vertex(node, key, node.inputs, control.results(node), tuple(weights) or None)

    active = set(region.nodes)
    needed = reachable(active, lambda node: node.producers)
    finder = Finder([vertex(n) for n in region.graph.sorted_nodes() if n in needed and n.inputs])
    runs: list[list[Vertex]] = []
    for chain in reversed(finder.chains()):  # Else a backward layer would match the one before.
        if chain[1].op in active and finder.taken.isdisjoint(chain):
            runs += [run for run in finder.runs(chain) if run[1].op in active]
            finder.taken.update(*runs)
    reals = (run for run in runs if run[0].outputs[0].dtype == "float32")
    for run in (found for known in reals for found in finder.reading(known)):
        runs.append(run)
        finder.taken.update(run)
    return [[vertex.op for vertex in run] for run in runs if run[1].op in active]


def _share_constants(region: Region, runs: list[list[Node]]) -> None:
    """Lets all steps read the first step's constant, where each makes its own from a shape."""
    for first, *later in runs:
        for node, (slot, x) in itertools.product(later, enumerate(first.inputs)):
            if x.dtype == "float32" and region.is_static(x) and _is_same(x, node.inputs[slot]):
                node.set_input(slot, x)


def _is_same(x: Value, y: Value) -> bool:
    a, b = x.node, y.node
    if a is b or a.op != b.op or x.index != y.index or not a.inputs:
        return x is y
    if a.op in SHAPE_READERS:
        return all(p.shape == q.shape is not None for p, q in zip(a.inputs, b.inputs))
    return attribute_digest(a) == attribute_digest(b) and all(map(_is_same, a.inputs, b.inputs))


def _initial_states(region: Region, runs: list[list[Node]]) -> dict[tuple[Value, Value], list[Use]]:
    """Returns the uses of each constant, with the activation that the next step reads instead."""
    found = collections.defaultdict(list)
    firsts = {run[0] for run in runs}
    for first, second, *_ in runs:
        for slot, (x, y) in enumerate(zip(first.inputs, second.inputs)):
            is_initial = region.is_static(x) and not region.is_static(y) and x.node not in firsts
            if is_initial and x.dtype == "float32" and x.shape == y.shape:
                found[x, y].append((first, slot))
    return found
