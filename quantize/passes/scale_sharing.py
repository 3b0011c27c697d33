"""Decides which tensors share a range, and requantizes where they cannot."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from quantize.analysis.caches import find_caches
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import UNBOUNDED, Range
from quantize.kernels import KERNELS, RangeRule
from quantize.passes.precision.bit_widths import requantize

_BOUNDS = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0)}


class _Groups:
    """Union-find over tensors. Each root holds its group's range."""

    def __init__(self) -> None:
        self._parents: dict[Tensor, Tensor] = {}
        self.ranges: dict[Tensor, Range] = {}
        self.busy: set[Tensor] = set()  # Roots of groups with a tensor that several ops read.

    def start(self, tensor: Tensor, grid: Range, is_busy: bool) -> None:
        self._parents[tensor], self.ranges[tensor] = tensor, grid
        if is_busy:
            self.busy.add(tensor)

    def root(self, tensor: Tensor) -> Tensor:
        while (parent := self._parents[tensor]) != tensor:
            self._parents[tensor] = self._parents[parent]
            tensor = parent
        return tensor

    def range(self, tensor: Tensor) -> Range:
        return self.ranges[self.root(tensor)]

    def merge(self, first: Tensor, second: Tensor) -> None:
        first, second = self.root(first), self.root(second)
        if first == second:
            return
        kept, other = self.ranges[first], self.ranges.pop(second)
        limits = min(kept.limits[0], other.limits[0]), max(kept.limits[1], other.limits[1])
        self.ranges[first] = Range(kept.name, kept.bits, kept.fixed or other.fixed, limits)
        self._parents[second] = first
        if second in self.busy:
            self.busy.add(first)

    def numbered(self) -> tuple[tuple[Range, ...], dict[str, int]]:
        numbers = {root: i for i, root in enumerate(self.ranges)}
        return tuple(self.ranges.values()), {t.name: numbers[self.root(t)] for t in self._parents}


_EMPTY = (math.inf, -math.inf)  # The limits of a tensor that only passes on others' values.


class _Sharing:
    def __init__(self, lowered: LoweredGraph, spans: Mapping[str, float]) -> None:
        self.groups = _Groups()
        self.ops: list[Op] = []
        self._spans = spans
        self._readers = lowered.readers
        self._outputs = set(lowered.outputs)
        self.caches = find_caches(lowered)

    def start(self, tensor: Tensor, bits: int, fixed: Any = None, limits: Any = UNBOUNDED) -> None:
        is_busy = len(self._readers.get(tensor, ())) + (tensor in self._outputs) > 1
        self.groups.start(tensor, Range(tensor.name, bits, fixed, limits), is_busy)

    def add(self, op: Op) -> None:
        kernel = KERNELS[op.kernel]
        inputs = [x for x in dict.fromkeys(op.tensors) if x.is_real]
        outputs = [y for y in op.outputs if y.is_real]
        fixed = kernel.fixed(op) if kernel.fixed else None
        if kernel.combines == "sum" and outputs:
            op = op.renamed({x: self._scaled_for_sum(x, op) for x in inputs})
        if not kernel.keeps_range or not inputs:
            for y in outputs:
                self.start(y, op.bits, fixed, _BOUNDS.get(op.activation or "", UNBOUNDED))
        elif kernel.rule is RangeRule.FOLLOWS:
            for y in outputs:
                self.start(y, op.bits, limits=_EMPTY)
                self.groups.merge(inputs[0], y)
        else:
            op = self._share(op, inputs, outputs, fixed)
        self.ops.append(op)

    def _scaled_for_sum(self, tensor: Tensor, op: Op) -> Tensor:
        """A term far smaller than its sum will have its range widened, which must harm no other
        reader, so it gets a copy."""
        span, whole = (self._spans.get(t.name, 0.0) for t in (tensor, op.outputs[0]))
        is_dwarfed = 0 < span < 4 * KERNELS[op.kernel].least_ratio(op.bits) * whole
        return self._copy(tensor, op.bits, op.nodes) if is_dwarfed else tensor

    def _copy(self, tensor: Tensor, bits: int, nodes: tuple[str, ...]) -> Tensor:
        self.ops.append(requantize(tensor, f"to{len(self.ops)}", bits, nodes))
        (copy,) = self.ops[-1].outputs
        self.start(copy, bits, limits=self.groups.range(tensor).limits)
        return copy

    def _share(self, op: Op, inputs: list[Tensor], outputs: list[Tensor], fixed: Any) -> Op:
        has_constants = bool(op.expressions) and not KERNELS[op.kernel].gathers
        grids = {self.groups.range(x).fixed for x in inputs}
        if len(grids) == 1 and not has_constants:
            fixed = fixed or grids.pop()
        # A comparison has no real output, so its first operand stands for the group.
        hub = outputs[0] if outputs else inputs[0]
        if outputs:
            self.start(hub, op.bits, fixed, UNBOUNDED if has_constants else _EMPTY)
        return op.renamed({x: self.joined(x, hub, op.nodes) for x in inputs})

    def _holds_cache(self, tensor: Tensor) -> bool:
        """A cache's codes must go from one call to the next untouched, whatever that costs."""
        return any(self.groups.root(x) == self.groups.root(tensor) for x in self.caches)

    def joined(self, tensor: Tensor, hub: Tensor, nodes: tuple[str, ...]) -> Tensor:
        """Returns `tensor` on the hub's range: itself if it can share that, or else a copy."""
        own, shared = self.groups.range(tensor), self.groups.range(hub)
        is_busy = self.groups.root(tensor) in self.groups.busy
        if own.fixed or shared.fixed:
            can_share = own.fixed == shared.fixed or not (own.fixed or is_busy)
        else:
            # Sharing would cost the tensor's other readers more than one bit.
            span, whole = (self._spans.get(t.name, 0.0) for t in (tensor, hub))
            can_share = not (is_busy and 0 < 2 * span < whole) or self._holds_cache(tensor)
        can_share &= own.bits == shared.bits
        if not can_share and self.groups.root(tensor) != self.groups.root(hub):
            tensor = self._copy(tensor, shared.bits, nodes)
        self.groups.merge(tensor, hub)
        return tensor


def share_ranges(
    lowered: LoweredGraph,
    widths: Mapping[Tensor, int],
    spans: Mapping[str, float],
) -> tuple[LoweredGraph, tuple[Range, ...], dict[str, int]]:
    """Returns the final ops, the ranges, and the number of each real tensor's range.

    `spans` has the observed extent of tensors, where it is known.
    """
    sharing = _Sharing(lowered, spans)
    for tensor in lowered.inputs:
        if tensor.is_real:
            sharing.start(tensor, widths[tensor])
    for op in lowered.ops:
        sharing.add(op)
    groups = sharing.groups
    results = list(lowered.outputs)
    for i in range(-lowered.states, 0):
        if results[i].is_real:
            results[i] = sharing.joined(results[i], lowered.inputs[i], (results[i].name,))
    for cache, written in sharing.caches.items():
        results = [sharing.joined(y, cache, (y.name,)) if y in written else y for y in results]
    lowered = dataclasses.replace(lowered, ops=tuple(sharing.ops), outputs=tuple(results))
    return lowered, *groups.numbered()
