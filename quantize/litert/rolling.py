"""Writes each recurrence as a WHILE loop, so that the file and its arena hold one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantize.litert.operators import FileGraph, FileTensor, Operator, constant
from quantize.litert.scans import Rows, Scan, resized, with_scans
from quantize.litert.tidying import reshape
from quantize.targets.target import Target


def roll(graph: FileGraph, target: Target) -> FileGraph:
    """Returns a graph with the same results, or the graph itself if it has no recurrence."""
    if (scanned := with_scans(graph, target.min_loop_steps)) is graph:
        return graph
    operators = [
        part
        for op in scanned.operators
        for part in (_Writer(op.attrs["scan"], target).operators() if op.code == "SCAN" else [op])
    ]
    return dataclasses.replace(graph, operators=operators)


def _fresh(x: FileTensor, name: str) -> FileTensor:
    return x.like(name, data=None)


def _tabled(op: Operator) -> Operator:
    """Gives the schema's tables to an operator that the kernel table has no row for."""
    op.tables = _, table = schema.OperatorCodeT(), schema.OperatorT()
    if op.calls:
        table.builtinOptionsType = schema.BuiltinOptions.WhileOptions
        table.builtinOptions = schema.WhileOptionsT()
    return op


class _Writer:
    """Whatever the body uses is one of the loop's variables, whether or not it changes."""

    def __init__(self, scan: Scan, target: Target) -> None:
        self.scan, self.target = scan, target
        self.before: list[Operator] = []
        self.body: list[Operator] = []
        # Each variable as the body reads it: its initial value, and its next.
        self.initial: dict[FileTensor, FileTensor] = {}
        self.following: dict[FileTensor, FileTensor] = {}
        self.counter = self._variable(constant("zero", 0))
        self._places = {range(scan.length): self.counter}

    def _variable(self, initial: FileTensor) -> FileTensor:
        variable = _fresh(initial, f"v{len(self.initial)}")
        self.initial[variable] = initial
        return variable

    def _emit(
        self, code: str, inputs: list[FileTensor], like: FileTensor, **attrs: int
    ) -> FileTensor:
        self.body.append(Operator(code, inputs, [_fresh(like, code.lower())], attrs))
        return self.body[-1].outputs[0]

    def _reshaped(self, x: FileTensor, shape: tuple[int, ...]) -> FileTensor:
        self.body.append(reshape(x, x.like("row", shape=shape)))
        return self.body[-1].outputs[0]

    def operators(self) -> list[Operator]:
        scan, counter = self.scan, self.counter
        tensors = {x: self._variable(x) for x in (*scan.carried, *scan.invariants)}
        wholes = {x: self._variable(x) for x in dict.fromkeys(whole for whole, _ in scan.reads)}
        tensors.update((rows.element, self._read(wholes[x], rows)) for x, rows in scan.reads)
        self.body += scan.step(tensors)
        for y in (y for op in self.body for y in op.outputs):
            y.name = y.name.rpartition("/")[2]  # Whole paths would be a sixth of the loop's bytes.
        for x, y in scan.carried.items():
            self._advance(tensors[x], tensors[y])
        final = {self._result(y, source, tensors): y for y, source in scan.results.items()}
        self._advance(counter, self._emit("ADD", [counter, constant("one", 1)], counter))

        variables = list(self.initial)
        body = FileGraph(self.body, variables, [self.following.get(v, v) for v in variables])
        tested, goes_on = [_fresh(v, v.name) for v in variables], FileTensor("more", (), "bool")
        less = Operator("LESS", [tested[0], constant("steps", scan.length)], [goes_on])
        condition = FileGraph([less], tested, [goes_on])
        results = [final.get(v) or _fresh(v, v.name) for v in variables]
        loop = Operator("WHILE", list(self.initial.values()), results, {"steps": scan.length})
        loop.calls = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
        return [*self.before, _tabled(loop)]

    def _result(
        self, y: FileTensor, source: Rows | FileTensor, tensors: Mapping[FileTensor, FileTensor]
    ) -> FileTensor:
        """Returns the variable that ends as `y`."""
        for variable, value in self.following.items():
            if not isinstance(source, Rows) and value is tensors[source]:
                return variable
        variable = self._variable(self._blank(y))
        if isinstance(source, Rows):
            self._advance(variable, self._written(variable, source, tensors[source.element]))
        else:
            self._advance(variable, tensors[source])
        return variable

    def _advance(self, variable: FileTensor, value: FileTensor) -> None:
        is_taken = value in self.following.values()  # A tensor can be one output only.
        self.following[variable] = self._reshaped(value, value.shape) if is_taken else value

    def _blank(self, like: FileTensor) -> FileTensor:
        """Returns a tensor to start a result from. As a constant, it would grow the file."""
        zero = like.like("zero", shape=(1,), data=np.zeros(1, like.dtype))
        blank = _fresh(like, "blank")
        self.before.append(Operator("BROADCAST_TO", [zero, constant("shape", like.shape)], [blank]))
        return blank

    def _place(self, places: range) -> FileTensor:
        if places not in self._places:
            place, first = self.counter, constant("first", places[0])
            if abs(places.step) != 1:
                place = self._emit("MUL", [place, constant("stride", abs(places.step))], place)
            self._places[places] = self._emit(
                "ADD" if places.step > 0 else "SUB", [first, place], place
            )
        return self._places[places]

    def _corner(self, whole: FileTensor, rows: Rows) -> FileTensor:
        rank, zero = len(whole.shape), constant("zero", 0)
        parts = [self._place(rows.places) if axis == rows.axis else zero for axis in range(rank)]
        return self._emit("PACK", parts, constant("corner", [0] * rank), axis=0, values_count=rank)

    def _read(self, whole: FileTensor, rows: Rows) -> FileTensor:
        row = resized(whole, rows.axis, 1)
        if whole.dtype == "int8":  # tflite-micro gathers no other integers.
            row.shape = (*row.shape[: rows.axis], *row.shape[rows.axis + 1 :])
            inputs = [whole, self._place(rows.places)]
            row = self._emit("GATHER", inputs, row, axis=rows.axis, batch_dims=0)
        else:
            row = self._emit(
                "SLICE", [whole, self._corner(whole, rows), constant("size", row.shape)], row
            )
        return row if row.shape == rows.element.shape else self._reshaped(row, rows.element.shape)

    def _written(self, whole: FileTensor, rows: Rows, value: FileTensor) -> FileTensor:
        row = self._reshaped(value, resized(whole, rows.axis, 1).shape)
        if whole.dtype in self.target.updates_in_place:
            inputs = [whole, row, self._corner(whole, rows)]
            updated = self._emit("DYNAMIC_UPDATE_SLICE", inputs, whole)
            _tabled(self.body[-1])
            return updated
        # Each row enters at one end, and has reached its place by the last step.
        kept, step = resized(whole, rows.axis, self.scan.length - 1), rows.places.step
        corner = [int(axis == rows.axis and step > 0) for axis in range(len(whole.shape))]
        inputs = [whole, constant("corner", corner), constant("size", kept.shape)]
        parts = [self._emit("SLICE", inputs, kept), row][::step]
        return self._emit("CONCATENATION", parts, whole, axis=rows.axis)
