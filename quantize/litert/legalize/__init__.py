"""Rewrites the operators of a file that its target gets wrong. No value changes.

A target lists its defects, each with the name of a rewrite in this package. Rewrites that change
values belong to lowering, or to `passes/legalize`, so that the simulation follows them.
"""

from __future__ import annotations

import collections

from quantize.errors import ExportError
from quantize.ir.builder import Declined
from quantize.litert.legalize import axes, elementwise, layers  # noqa: F401 (each adds rewrites)
from quantize.litert.legalize.aliases import copy_live_aliases
from quantize.litert.legalize.builder import REWRITES, FileBuilder
from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.targets import TARGETS
from quantize.targets.target import Release, Target


def legalize(graph: FileGraph, target: str) -> None:
    for subgraph in graph.subgraphs:
        legalizer = _Legalizer(TARGETS[target])
        for op in subgraph.operators:
            legalizer.add(op)
        legalizer.finish(subgraph)
        if TARGETS[target].overwrites_aliases:
            copy_live_aliases(subgraph)


def record_oldest_release(graph: FileGraph, target: str) -> Release | None:
    """Finds the release from which every later one runs a file, and notes it in the metadata."""
    release = TARGETS[target].oldest_release(op for g in graph.subgraphs for op in g.operators)
    if release:
        graph.metadata["min_runtime_version"] = release.runtime_version.encode().ljust(16, b"\0")
    return release


class _Legalizer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._operators: list[Operator] = []
        self._reshaped: dict[FileTensor, FileTensor] = {}

    def add(self, op: Operator) -> None:
        for defect in self._target.defects_of(op):
            if not defect.rewrite:
                continue
            b = FileBuilder(op, self._reshaped)
            try:
                REWRITES[defect.rewrite](b, op)
            except Declined as reason:
                if defect.fixed_in:
                    continue  # The file then needs that release.
                raise ExportError(
                    f"On {self._target.name}, {defect.description}, and the {op.code} for "
                    f"{op.outputs[0].name!r} cannot be written in another way, as {reason}."
                ) from None
            for part in b.operators:
                self.add(part)
            return
        if op.code == "RESHAPE" and op.inputs[0].has_codes_of(op.outputs[0]):
            self._reshaped[op.outputs[0]] = op.inputs[0]
        self._operators.append(op)

    def finish(self, graph: FileGraph) -> None:
        """Gives the graph the new operators, less the reshapes that rewrites have read past."""
        uses = collections.Counter(
            [*graph.outputs, *(x for op in self._operators for x in op.inputs)]
        )
        kept = []
        for op in reversed(self._operators):
            if op.code == "RESHAPE" and not uses[op.outputs[0]]:
                uses.subtract(op.inputs)
            else:
                kept.append(op)
        graph.operators = kept[::-1]
        for name, tensor in graph.simulated.items():
            # The check of the file finds the same codes there.
            while not uses[tensor] and tensor in self._reshaped:
                graph.simulated[name] = tensor = self._reshaped[tensor]
