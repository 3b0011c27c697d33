"""Lets calibration see that the uses of a layer with batch norm have one set of folded weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from graph_transforms.duplicates import attribute_digest
from graph_transforms.graph import Graph, Node
from quantize.ir.expressions import Expr, named
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.passes.compilation import Compilation


def share_folded_norms(c: Compilation) -> LoweredGraph:
    """Makes each use read the first one's scale, or tuning would leave the file a copy for each.

    The program keeps them apart, since each has batch statistics of its own if those are live.
    """
    program, plan = c.program, c.graph
    if not program.training.norm_detours:
        return plan
    graph = Graph(program.graph_def)
    detours = [graph.value(name).node for name in program.training.norm_detours]
    if len({node.inputs[0] for node in detours}) == len(detours):
        return plan
    firsts: dict[Hashable, Node] = {}
    same: dict[Node, Node] = {}
    for node in graph.sorted_nodes():
        if node.inputs and node.name not in program.training.detours:
            inputs = tuple((same.get(value.node, value.node), value.index) for value in node.inputs)
            same[node] = firsts.setdefault((node.op, inputs, attribute_digest(node)), node)

    def first(name: str) -> Expr:
        value = graph.value(name)
        return named(same.get(value.node, value.node).output(value.index).name)

    def shared(op: Op) -> Op:
        if not KERNELS[op.kernel].weights or not isinstance(weights := op.inputs[1], Expr):
            return op
        weights = weights.substitute({named(name): first(name) for name in weights.tensors()})
        return op.replace(inputs=(op.inputs[0], weights, *op.inputs[2:]))

    return dataclasses.replace(plan, ops=tuple(map(shared, plan.ops)))
