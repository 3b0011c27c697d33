"""Makes a layer norm's input zero-mean where it is computed, so that it is not rounded again.

A layer gives centred results if its weights are centred, and so does a sum of such results. That
turns the layer norms of a pre-norm transformer into RMS norms. In a post-norm one, only the
residual is centred by ops, before a branch's outliers widen its range.

Dropout on the way then acts on centred values, and the slight mean that it adds stays.
"""

from __future__ import annotations

import numpy as np

from quantize.analysis import structure
from quantize.analysis.channels import read_in_training, sole_users
from quantize.ir.builder import Declined, Rewrite
from quantize.ir.expressions import Expr, call
from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Operand, Tensor
from quantize.ir.patterns import Pattern
from quantize.kernels import KERNELS
from quantize.passes.compilation import Compilation

_CENTRING = Pattern("SUB", "x", Pattern("MEAN", "x", "axes", name="mean"))


def centre_norm_inputs(c: Compilation) -> LoweredGraph:
    means = {op: mean for op in c.graph.ops if (mean := _mean_of_rows(c, op))}
    return c.graph.replaced(_Centring(c, means).changes()) if means else c.graph


def _mean_of_rows(c: Compilation, op: Op) -> Op | None:
    """Returns the MEAN over the last axis whose result `op` takes from the same tensor."""
    try:
        match = _CENTRING.match(c.graph, op)
    except Declined:
        return None
    if not match or op.activation or not op.outputs[0].is_real:
        return None
    mean, shape = match.ops["mean"], op.outputs[0].shape
    axes = c.evaluate(mean.expressions[0]).numpy().ravel() % len(shape)
    is_last = list(axes) == [len(shape) - 1] and mean.outputs[0].rank == len(shape)
    return mean if is_last and shape[-1] else None


class _Centring:
    def __init__(self, c: Compilation, means: dict[Op, Op]) -> None:
        self._c, self._means, graph = c, means, c.graph
        self._layers = sole_users(graph)
        self._uses = graph.expression_uses
        pinned = read_in_training(c.program, graph)[1] | {y.name for y in graph.outputs}
        # The ops whose rows may be shifted, since only norms read them in the end.
        self._free: set[Op] = set()
        ignorers = {*means, *means.values()}
        for op in reversed(graph.ops):
            if op.outputs[0].name in pinned or not ignorers.issuperset(graph.after(op)):
                continue
            if self._carries(op):
                ignorers.add(op)
                self._free.add(op)
            elif self._has_own_rows(op):
                self._free.add(op)

    def _carries(self, op: Op) -> bool:
        """Says whether an op passes on a shift of each row, and keeps centred rows centred."""
        y, kernel = op.outputs[0], KERNELS[op.kernel]
        if op.activation or not y.is_real or not y.shape or op in self._means:
            return False
        if kernel.elementwise and self._c.graph.reads_shapes(op):
            return False
        if op.kernel in ("ADD", "SUB"):
            shapes = [x.shape if isinstance(x, Tensor) else self._value(x).shape for x in op.inputs]
            return all(shape[-1:] == y.shape[-1:] for shape in shapes)
        if op.kernel == "MUL":
            return len(op.tensors) == 1 and self._value(op.expressions[0]).size == 1
        is_whole = len(op.tensors) == 1 and op.tensors[0].shape[-1:] == y.shape[-1:]
        is_slice = op.kernel in ("SLICE", "STRIDED_SLICE") and is_whole
        is_slice = is_slice and not op.attrs.get("shrink_axis_mask", 0) >> op.tensors[0].rank - 1
        return is_whole and (kernel.only_reshapes or is_slice or op.kernel == "PAD")

    def _value(self, x: Expr) -> np.ndarray:
        return np.asarray(self._c.evaluate(x))

    def _has_own_rows(self, op: Op) -> bool:
        """Says whether centring an op's weights or table centres its results, at no cost."""
        if op.activation or not op.outputs[0].is_real or self._c.graph.reads_shapes(op):
            return False
        if op.kernel == "GATHER":
            table = op.inputs[0]
            if not isinstance(table, Expr) or any(self._uses[n] > 1 for n in table.tensors()):
                return False
            is_whole = op.attrs["axis"] == 0 and self._value(table).ndim == 2
        else:
            is_dense = op.kernel in ("FULLY_CONNECTED", "CONV_2D") and op in self._layers
            is_whole = is_dense and (
                self._value(op.expressions[0]).shape[-2] == op.tensors[0].shape[-1]
            )
        if not is_whole:
            return False
        values = self._value(op.expressions[0])
        return not (structure.is_pruned(values) or structure.is_clustered(values))

    def _terms(self, op: Op) -> list[Tensor]:
        return [] if self._has_own_rows(op) else op.tensors

    def changes(self) -> dict[Op, list[Op]]:
        graph, changes = self._c.graph, dict[Op, list[Op]]()
        # For each op, the tensors before it that only a MEAN and a SUB can centre.
        raw: dict[Op | None, set[Tensor]] = {}
        terms = {op: self._terms(op) for op in graph.ops if op in self._free}
        for op, tensors in terms.items():
            raw[op] = set().union(*(raw.get(graph.producers.get(x), {x}) for x in tensors))
        ends = []
        for sub, mean in self._means.items():
            source = graph.producers.get(sub.tensors[0])
            if source and source in raw and len(raw[source]) <= 1:
                ends.append(source)
                changes[mean] = []
                changes[sub] = [sub.replace(kernel="IDENTITY", inputs=sub.inputs[:1], attrs={})]

        def sources(op: Op) -> list[Op]:
            return [graph.producers[x] for x in terms[op] if graph.producers.get(x) in terms]

        for op in closure(ends, sources):
            b, inputs = Rewrite(op, "centre"), list[Operand](op.inputs)
            for i, x in enumerate(op.inputs):
                if isinstance(x, Expr) and self._is_a_term(op, i):
                    inputs[i] = call("centred", x)
                elif isinstance(x, Tensor) and x in terms[op] and graph.producers.get(x) not in raw:
                    inputs[i] = b.emit("SUB", x, b.reduce("MEAN", x, x.rank - 1))
            changes[op] = [*b.ops, op.replace(inputs=tuple(inputs))]
        return changes

    @staticmethod
    def _is_a_term(op: Op, slot: int) -> bool:
        """Says whether a constant operand's last axis adds to the result's."""
        kernel = KERNELS[op.kernel]
        return bool(kernel.weights or op.kernel in ("ADD", "SUB") or (kernel.gathers and not slot))
