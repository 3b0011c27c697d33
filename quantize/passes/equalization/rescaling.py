"""Puts the chosen factors into the graph, and keeps its statistics true."""

from __future__ import annotations

import numpy as np

from quantize.analysis.channels import Space, excitation
from quantize.analysis.saturation import Saturation
from quantize.ir.builder import Rewrite
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.passes import gates
from quantize.passes.compilation import Compilation


class Rescaling:
    def __init__(self, c: Compilation) -> None:
        self._c, self._statistics = c, c.statistics
        self._saturation = Saturation(c.graph, c.evaluate, c.statistics.extremes)
        self._ops = {op: op for op in c.graph.ops}  # As they are by now.
        self._before: dict[Op, list[Op]] = {op: [] for op in c.graph.ops}
        self._gates: dict[Op, Expr] = {}
        self._excitations: dict[Op, np.ndarray] = {}  # What each gate must be multiplied by.

    def applied(self, spaces: list[tuple[Space, np.ndarray]]) -> LoweredGraph:
        # An exit of one space may feed an entry of another.
        for space, factors in spaces:
            for x, readers in space.exits.items():
                self._bridge(x, readers, 1 / factors, is_exit=True)
        for space, factors in spaces:
            for x, readers in space.entries.items():
                self._bridge(x, readers, factors, is_exit=False)
        for space, factors in spaces:
            self._rescale(space, factors)
        for op, factors in self._excitations.items():
            operands = excitation(op)
            assert operands
            self._bridge(operands[1], [op], factors, is_exit=False)
        forms = {old: [*self._before[old], *self._form(old)] for old in self._ops}
        return self._c.graph.replaced(forms if spaces else {})

    def _form(self, old: Op) -> list[Op]:
        if old not in self._gates:
            return [self._ops[old]]
        form = gates.gate_form(self._ops[old], self._gates[old])
        self._statistics.describe_gate(
            form, (0.0, 1.0) if old.kernel == "HARD_SWISH" else gates.GATES[old.kernel][1]
        )
        return form

    def _vector(self, role: str, factors: np.ndarray, like: Tensor) -> Expr:
        return self._c.tuning.add(role, np.resize(factors, like.shape[-1] or 1))

    def _bridge(self, x: Tensor, readers: list[Op], factors: np.ndarray, is_exit: bool) -> None:
        summary, slot = self._statistics.summaries[x.name], readers[0].inputs.index(x)
        # An exit serves all its readers. Theirs may differ for an entry, if some have passed one.
        for group in [readers] if is_exit else [[op] for op in readers]:
            first, slot = group[0], group[0].inputs.index(x)
            b = Rewrite(first, f"{'exit' if is_exit else 'entry'}{slot}.")
            source, like = self._ops[first].inputs[slot], x if is_exit else first.outputs[0]
            assert isinstance(source, Tensor)
            scale = self._vector("bridge", factors, like)
            if source.shape[-1] == like.shape[-1]:
                y = gates.scale_channels(b, source, scale)
            else:
                y = b.emit("MUL", source, scale, shape=(*source.shape[:-1], like.shape[-1]))
            if is_exit:
                after = summary.clipped(*self._saturation.for_readers(x, readers))
            else:
                after = summary.scaled(np.resize(factors, like.shape[-1] or 1))
            size = self._statistics.sizes[x.name] * len(after.lows) / len(summary.lows)
            for op in b.ops:
                is_first = KERNELS[op.kernel].only_reshapes and op is b.ops[0]
                self._statistics.describe(op.outputs[0], (0.0, 0.0) if is_first else after, size)
            self._before[first] += b.ops
            self._ops.update((op, self._ops[op].renamed({source: y})) for op in group)

    def _rescale(self, space: Space, factors: np.ndarray) -> None:
        for ops, power in ((space.producers, 1), (space.consumers, -1)):
            for op in (op for op in ops if not KERNELS[op.kernel].weights):
                share = np.resize(factors, op.outputs[0].shape[-1] or 1) ** power
                self._excitations[op] = self._excitations.get(op, 1) * share
        for old in (op for op in space.producers if KERNELS[op.kernel].weights):
            x, weights, bias, *rest = self._ops[old].inputs
            (y,), own = old.outputs, factors
            if old in space.parts:
                joined, channels = space.parts[old]
                own = np.resize(factors, joined.shape[-1] or 1)[channels]
                self._describe(y, own)
            scale = self._vector("output_scale", own, y)
            self._ops[old] = self._ops[old].replace(
                inputs=(x, scale * weights, scale * bias, *rest)
            )
        for old in (op for op in space.consumers if KERNELS[op.kernel].weights):
            x, weights, *rest = self._ops[old].inputs
            *_, group_size, outputs = self._c.evaluate(old.expressions[0]).shape
            columns = (
                np.resize(1 / factors, old.tensors[0].shape[-1] or 1).reshape(-1, group_size).T
            )
            groups = columns.shape[1]
            scale = self._c.tuning.add(
                "input_scale", columns if groups == 1 else np.repeat(columns, outputs // groups, 1)
            )
            self._ops[old] = self._ops[old].replace(inputs=(x, scale * weights, *rest))
        for old in space.carriers:
            op, y = self._ops[old], old.outputs[0]
            if op.kernel in gates.GATES:
                self._gates[old] = self._vector("bridge", 1 / factors, y)
            elif op.kernel in ("ADD", "SUB") and op.expressions:
                scale = self._vector("output_scale", factors, y)
                inputs = tuple(scale * x if isinstance(x, Expr) else x for x in op.inputs)
                self._ops[old] = op.replace(inputs=inputs)
        for x in space.tensors:
            self._describe(x, factors)

    def _describe(self, x: Tensor, factors: np.ndarray) -> None:
        scaled = self._statistics.summaries[x.name].scaled(np.resize(factors, x.shape[-1] or 1))
        self._statistics.describe(x, scaled, self._statistics.sizes[x.name])
