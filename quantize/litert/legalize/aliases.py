"""Keeps LiteRT's built-in kernels from overwriting a tensor that is still needed.

Its memory planner lets reshapes and arithmetic reuse an input's bytes. Before an op writes there,
it counts the readers of that input and of the bytes' first owner, but not of the tensors between.
"""

from __future__ import annotations

import collections
import math

from quantize.litert.operators import FileGraph, FileTensor, Operator

_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")


def copy_live_aliases(graph: FileGraph) -> None:
    """Gives an op a copy of its input, where it would write over bytes that are read later."""
    uses = collections.Counter([*graph.outputs, *(x for op in graph.operators for x in op.inputs)])
    last_read = {x: i for i, op in enumerate(graph.operators) for x in op.inputs}
    owners: dict[FileTensor, FileTensor] = {}  # Of the bytes that a tensor may share.
    sharers: dict[FileTensor, list[FileTensor]] = collections.defaultdict(list)
    kept = []
    for i, op in enumerate(graph.operators):
        y = op.outputs[0]
        for x in op.inputs[: 1 if op.code in _VIEWS else 2]:
            owner = owners.get(x, x)
            if x.data is not None or owner in graph.inputs:
                continue
            if op.code in _IN_PLACE:
                if uses[x] > 1 or uses[owner] > 1 or math.prod(x.shape) != math.prod(y.shape):
                    continue
                if any(last_read.get(alias, 0) > i for alias in sharers[owner]):
                    owner = x.like(f"{y.name}/copy", table=None)
                    op.inputs = [owner if operand is x else operand for operand in op.inputs]
                    kept.append(Operator("MAXIMUM", [x, x], [owner]))
            elif op.code not in _VIEWS:
                break
            owners[y] = owner
            sharers[owner].append(y)
            break
        kept.append(op)
    graph.operators = kept
