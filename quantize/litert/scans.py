"""Gathers the steps of each recurrence in a file's graph into one operator, "SCAN".

No runtime has that operator: it is written as a WHILE, or as a few steps a call in a stream.
Only steps that are equal in every operator, constant and scale are gathered, so no value changes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import graphlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph_transforms.graph import reachable
from quantize.analysis.loops import Loop, Vertex, find_loops
from quantize.litert.operators import FileGraph, FileTensor, Operator

_MOVES = frozenset({"RESHAPE", "TRANSPOSE", "CONCATENATION"})


class Rows(NamedTuple):
    """Where in a whole sequence one tensor of the body lies, step by step."""

    element: FileTensor
    axis: int
    places: range


@dataclasses.dataclass
class Scan:
    """`body` is the first step as it was, so it reads the initial states."""

    body: list[Operator]
    length: int
    carried: dict[FileTensor, FileTensor]  # Each initial state, and what takes its place.
    invariants: list[FileTensor]
    reads: list[tuple[FileTensor, Rows]]
    # For each of the operator's outputs, the rows that fill it, or the tensor that it last held.
    results: dict[FileTensor, Rows | FileTensor]

    def operator(self) -> Operator:
        inputs = [*self.carried, *self.invariants, *(whole for whole, _ in self.reads)]
        return Operator("SCAN", inputs, list(self.results), {"scan": self})

    def step(self, tensors: dict[FileTensor, FileTensor]) -> list[Operator]:
        """Returns a copy of the body that reads `tensors`, and adds its results to them."""
        tensors.update((y, y.like(y.name)) for op in self.body for y in op.outputs)
        return [renamed(op, tensors) for op in self.body]


def renamed(op: Operator, tensors: Mapping[FileTensor, FileTensor]) -> Operator:
    inputs, outputs = ([tensors.get(x, x) for x in side] for side in (op.inputs, op.outputs))
    return dataclasses.replace(op, inputs=inputs, outputs=outputs)


def resized(x: FileTensor, axis: int, size: int, name: str | None = None) -> FileTensor:
    return x.like(name or x.name, shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]), data=None)


def pack(rows: Sequence[FileTensor], axis: int, name: str) -> Operator:
    shape = (*rows[0].shape[:axis], len(rows), *rows[0].shape[axis:])
    attrs = {"axis": axis, "values_count": len(rows)}
    return Operator("PACK", list(rows), [rows[0].like(name, shape=shape, data=None)], attrs)


def slice_ranges(op: Operator) -> list[range] | None:
    """Returns the places along each axis that a slice takes, if they are constant."""
    x, *bounds = op.inputs
    if op.code not in ("SLICE", "STRIDED_SLICE") or any(b.data is None for b in bounds):
        return None
    ranges = []
    entries: Iterable[Any] = zip(x.shape, *(np.asarray(b.data) for b in bounds))
    for axis, (size, begin, end, *step) in enumerate(entries):
        has = {m: op.attrs.get(f"{m}_mask", 0) >> axis & 1 for m in ("begin", "end", "shrink_axis")}
        if op.code == "SLICE":
            kept = slice(begin, None if end < 0 else begin + end)
        elif has["shrink_axis"]:
            kept = slice(begin, begin + 1 or None)
        else:
            kept = slice(None if has["begin"] else begin, None if has["end"] else end, *step)
        ranges.append(range(size)[kept])
    return ranges


def with_scans(graph: FileGraph, min_steps: float = 0) -> FileGraph:
    """Returns the graph itself if it has no recurrence. Its sizes must all be fixed."""
    loops = [loop for loop in find_loops(_vertices(graph)) if loop.length >= min_steps]
    if not loops:
        return graph
    producers = {y: op for op in graph.operators for y in op.outputs}
    scans = [_scan(loop, producers) for loop in loops]
    for op in dict.fromkeys(producers.values()):
        if op.code == "PACK":
            _collect(op, loops, scans, producers)
    for loop, scan in zip(loops, scans):
        _offer_results(loop, scan, producers)
    operators = _needed(graph.outputs, producers)
    if _narrow_results(operators, graph.outputs, producers):
        operators = _needed(graph.outputs, producers)
    used = {*graph.outputs, *(x for op in operators for x in op.inputs)}
    for op in operators:
        if op.code == "SCAN":
            scan = op.attrs["scan"]
            scan.results = {y: source for y, source in scan.results.items() if y in used}
            op.outputs = list(scan.results)
    return dataclasses.replace(graph, operators=operators)


def _vertices(graph: FileGraph) -> list[Vertex]:
    activations = set(graph.simulated.values())  # An initial state is one, although it has data.

    @functools.cache
    def facts(x: FileTensor) -> Hashable:
        data = None if x.data is None or x in activations else x.data.tobytes()
        return data, x.shape, x.dtype, x.zero_point, x.is_quantized and x.scale.tobytes()

    def vertex(op: Operator) -> Vertex:
        if op.tables:  # The converter's, whose options are not known here.
            return Vertex(op, op, op.inputs, op.outputs)
        key = op.code, repr(op.attrs), op.activation, *map(facts, (*op.inputs, *op.outputs))
        tensors = [x for x in op.inputs if x.data is None or x in activations]
        has_weights = any(x.is_quantized and x not in tensors for x in op.inputs)
        return Vertex(op, key, tensors, op.outputs, has_weights or None)

    return list(map(vertex, graph.operators))


def _scan(loop: Loop, producers: dict[FileTensor, Operator]) -> Scan:
    reads = []
    for x in loop.sequences:
        if not (found := _source(loop.series[x], producers)):
            joined = pack(loop.series[x], 0, f"{x.name}/steps")
            producers[joined.outputs[0]] = joined
            found = joined.outputs[0], Rows(x, 0, range(loop.length))
        reads.append(found)
    return Scan(loop.body, loop.length, loop.carried, loop.invariants, reads, {})


def _source(
    series: Sequence[FileTensor], producers: Mapping[FileTensor, Operator]
) -> tuple[FileTensor, Rows] | None:
    """Returns the tensor whose evenly spaced rows these are, if there is one."""
    rows = [_row(x, producers[x]) if x in producers else None for x in series]
    if not all(rows):
        return None
    wholes, axes, places = zip(*filter(None, rows))
    step = places[1] - places[0] or 1
    spaced = range(places[0], places[0] + step * len(places), step)
    is_regular = len(set(zip(wholes, axes))) == 1 and tuple(spaced) == places
    return (wholes[0], Rows(series[0], axes[0], spaced)) if is_regular else None


def _row(x: FileTensor, op: Operator) -> tuple[FileTensor, int, int] | None:
    """Returns the tensor, the axis and the place along it that `x` is one row of."""
    if op.code == "UNPACK":
        return op.inputs[0], op.attrs["axis"], op.outputs.index(x)
    if op.code == "SPLIT":
        whole, axis = op.inputs[1], np.asarray(op.inputs[0].data).item() % len(x.shape)
        return (whole, axis, op.outputs.index(x)) if x.shape[axis] == 1 else None
    ranges = enumerate(slice_ranges(op) or ())
    cut = [(axis, kept) for axis, kept in ranges if kept != range(op.inputs[0].shape[axis])]
    is_row = len(cut) == 1 and len(cut[0][1]) == 1
    return (op.inputs[0], cut[0][0], cut[0][1][0]) if is_row else None


def _collect(
    op: Operator, loops: list[Loop], scans: list[Scan], producers: dict[FileTensor, Operator]
) -> None:
    """Lets a scan fill a PACK's result, or the part of it after the steps that came before."""
    axis, (y,) = op.attrs["axis"] % len(op.outputs[0].shape), op.outputs
    for loop, scan in zip(loops, scans):
        for series in loop.results:
            for step in (1, -1):
                rows = op.inputs[::step]
                if rows[-scan.length :] != series:
                    continue
                own = y
                if earlier := rows[: -scan.length][::step]:
                    own, head = resized(y, axis, scan.length), pack(earlier, axis, y.name)
                    parts = [*head.outputs, own][::step]
                    producers[parts[::step][0]] = head
                    producers[y] = Operator("CONCATENATION", parts, [y], {"axis": axis})
                scan.results[own] = Rows(series[0], axis, range(scan.length)[::step])
                return


def _offer_results(loop: Loop, scan: Scan, producers: dict[FileTensor, Operator]) -> None:
    """Makes every step's tensors come from the scan. Those that nothing reads are dropped later."""
    for series in loop.results:
        rows = [*series[: scan.length - 1], series[0].like(series[0].name)]
        (whole,) = pack(rows, 0, f"{series[0].name}/steps").outputs
        scan.results[whole] = Rows(series[0], 0, range(scan.length))
        unpack = Operator("UNPACK", [whole], rows, {"num": len(rows), "axis": 0})
        producers.update(dict.fromkeys(rows, unpack))
        if len(series) == scan.length:
            scan.results[series[-1]] = series[0]
    producers.update(dict.fromkeys(scan.results, scan.operator()))


def _narrow_results(
    operators: Sequence[Operator], outputs: list[FileTensor], producers: dict[FileTensor, Operator]
) -> bool:
    """Moves a conversion to 8 bits into the steps, so that no sequence is held at 16."""
    uses = collections.Counter([*outputs, *(x for op in operators for x in op.inputs)])

    def is_collected(x: FileTensor) -> bool:
        if uses[x] != 1 or not (op := producers.get(x)):
            return False
        if op.code in _MOVES:
            return all(is_collected(part) for part in op.inputs if part.is_quantized)
        return op.code == "SCAN" and isinstance(op.attrs["scan"].results[x], Rows)

    def narrow(x: FileTensor, y: FileTensor) -> FileTensor:
        op = producers[x]
        if scan := op.attrs.get("scan"):
            rows = scan.results[x]
            row = y.like(f"{rows.element.name}/narrow", shape=rows.element.shape)
            scan.body.append(Operator("QUANTIZE", [rows.element], [row]))
            scan.results[y], producers[y] = rows._replace(element=row), op
        else:
            parts = {
                p: narrow(p, y.like(p.name, shape=p.shape)) for p in op.inputs if p.is_quantized
            }
            producers[y] = renamed(op, {**parts, x: y})
        return y

    conversions = [op for op in operators if op.code == "QUANTIZE" and op.reads("int16")]
    narrowing = [op for op in conversions if op.outputs[0].dtype == "int8"]
    return bool([narrow(*op.inputs, *op.outputs) for op in narrowing if is_collected(*op.inputs)])


def _needed(
    outputs: Sequence[FileTensor], producers: Mapping[FileTensor, Operator]
) -> list[Operator]:
    """Returns the operators that make the outputs, each after those that it reads."""

    def makers(tensors: Sequence[FileTensor]) -> list[Operator]:
        return [producers[x] for x in tensors if x in producers]

    needed = reachable(makers(outputs), lambda op: makers(op.inputs))
    return list(graphlib.TopologicalSorter({op: makers(op.inputs) for op in needed}).static_order())
