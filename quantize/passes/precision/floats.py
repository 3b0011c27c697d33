"""With `allow_float`, keeps in float the layers whose values even 16 bits cannot hold."""

from __future__ import annotations

import dataclasses
import re

from graph_transforms import shapes
from graph_transforms.graph import Graph
from quantize.analysis import latency
from quantize.ir.graph import LoweredGraph
from quantize.passes.compilation import Compilation
from quantize.passes.lowering.lower import lower
from quantize.passes.precision.causes import errors_at_16_bits
from quantize.settings import Rule
from quantize.simulation.executor import input_tensors, output_tensors

_REASON = "its values need more than 16 bits"


def keep_float_beyond_16_bits(c: Compilation) -> LoweredGraph:
    if not c.settings.allow_float:
        return c.graph
    lost = [
        op
        for op, error in errors_at_16_bits(c, c.graph).items()
        if error > latency.UNNOTICED / 3 and not c.settings.rule_for(*op.nodes).activation_bits
    ]
    names = sorted(
        {name for op in lost for name in op.nodes} - {node.name for node in c.graph.floats}
    )
    if not names:
        return c.graph
    rule = Rule(f"^({'|'.join(map(re.escape, names))})$", keep_float=True)
    graph = Graph(c.program.graph_def)
    shapes.infer(graph)
    settings = dataclasses.replace(c.settings, rules=(rule, *c.settings.rules))
    lowered = lower(
        graph, input_tensors(c.program), output_tensors(c.program), settings, c.graph.states
    )
    floats = (
        dataclasses.replace(node, reason=_REASON) if repr(rule.pattern) in node.reason else node
        for node in lowered.floats
    )
    return dataclasses.replace(lowered, floats=tuple(floats))
