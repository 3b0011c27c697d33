"""Checks what every pass may assume of a graph, and must leave true."""

from __future__ import annotations

from collections.abc import Iterator

from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS


def faults(graph: LoweredGraph) -> Iterator[str]:
    made: dict[Tensor, Tensor] = {x: x for x in graph.inputs}
    for op in graph.ops:
        where = f"{op.kernel} at {op.nodes[:1]}"
        if op.kernel not in KERNELS or not op.nodes:
            yield f"{where} lacks a kernel row or a source node"
            continue
        for x in op.tensors:
            if x not in made:
                yield f"{where} reads {x.name!r} before any op makes it"
            elif x.is_internal != made[x].is_internal:
                yield f"{where} reads {x.name!r} as another kind of tensor than was made"
        for y in op.outputs:
            if y in made:
                yield f"{where} makes {y.name!r} a second time"
            made[y] = y
        if op.activation and not KERNELS[op.kernel].fuses:
            yield f"{where} has a fused activation, which its kernel does not take"
    yield from (f"no op makes the output {y.name!r}" for y in graph.outputs if y not in made)
    if isinstance(graph, Plan):
        yield from _range_faults(graph)


def _range_faults(plan: Plan) -> Iterator[str]:
    for op in plan.ops:
        reals = [t for t in (*op.tensors, *op.outputs) if t.is_real]
        if op.activations.mode != "static":
            continue
        if lacking := [t.name for t in reals if t.name not in plan.range_numbers]:
            yield f"{lacking[0]!r} has no range"
        elif op.kernel != "QUANTIZE" and any(plan.range_of(t).bits != op.bits for t in reals):
            yield f"{op.kernel} at {op.layer!r} mixes bit widths"
        elif (
            KERNELS[op.kernel].keeps_range and len({plan.range_numbers[t.name] for t in reals}) > 1
        ):
            yield f"{op.kernel} at {op.layer!r} needs one range for all its operands"
