"""Finds the ops that treat every channel alike, so that channels can be reordered or parted."""

from __future__ import annotations

from collections.abc import Set

from quantize.ir.expressions import Evaluator
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS

_POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")


class ChannelOrder:
    def __init__(
        self, graph: LoweredGraph, evaluate: Evaluator, adjustable: Set[Op], pinned: Set[str]
    ) -> None:
        """Only `adjustable` layers' weights may be moved. `pinned` tensors stay as they are."""
        self._graph, self._evaluate = graph, evaluate
        self._adjustable, self._pinned = adjustable, pinned

    def mixes(self, op: Op) -> bool:
        """Says whether an op is a layer that makes each output channel from all input channels."""
        is_dense = op.kernel in ("CONV_2D", "FULLY_CONNECTED") and op in self._adjustable
        return is_dense and self._evaluate(op.expressions[0]).shape[-2] == op.tensors[0].shape[-1]

    def keeps_apart(self, op: Op) -> bool:
        """Says whether each output channel depends on the same input channel alone."""
        kernel, (y, *others) = KERNELS[op.kernel], op.outputs
        if others or not y.is_real or not y.shape or op.attrs.get("in_place"):
            return False
        if not all(x.is_real and x.shape[-1:] == y.shape[-1:] for x in op.tensors):
            return False
        if self._graph.reads_shapes(op) and not kernel.only_reshapes:
            return False
        if op.kernel == "DEPTHWISE_CONV_2D":
            return op in self._adjustable
        if op.kernel == "TRANSPOSE":
            return int(self._evaluate(op.expressions[0])[-1]) == y.rank - 1
        if kernel.reduces:
            axes = self._evaluate(op.expressions[0]).numpy() % op.tensors[0].rank
            return op.tensors[0].rank - 1 not in axes
        return kernel.elementwise or kernel.only_reshapes or op.kernel in ("PAD", *_POOLS)

    def run_after(self, first: Op) -> list[Op]:
        """Returns a layer, the ops that keep its channels apart, and the one layer that reads them.

        The list is empty if anything else needs a tensor on the way.
        """
        inner, last, tensors = [], set(), list(first.outputs)
        for x in tensors:
            for op in self._graph.readers.get(x, ()):
                if KERNELS[op.kernel].weights:
                    last.add(op)
                elif not self.keeps_apart(op) or (
                    KERNELS[op.kernel].only_reshapes and op.outputs[0].shape.count(None) > 1
                ):
                    return []
                elif op not in inner:
                    inner.append(op)
                    tensors += op.outputs
        is_closed = all(x in tensors for op in inner for x in op.tensors)
        if len(last) != 1 or not is_closed or any(x.name in self._pinned for x in tensors):
            return []
        return [first, *sorted(inner, key=self._graph.ops.index), *last]

    def sharing_order(self, start: Tensor) -> list[Tensor]:
        """Returns the tensors that must take on `start`'s order of channels, if they all can."""
        tensors = [start]
        for x in tensors:
            source = self._graph.producers.get(x)
            if x.name in self._pinned or source is None:
                return []
            for op in [*self._graph.readers.get(x, ()), *[source] * (x != start)]:
                if self.keeps_apart(op):
                    alike = dict.fromkeys([*op.tensors, *op.outputs])
                    tensors += [t for t in alike if t not in tensors]
                elif not self.mixes(op):
                    return []
        return tensors
