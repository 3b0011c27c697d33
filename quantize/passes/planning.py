"""The plan: every op, width and range, fixed before anything is simulated or written."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.passes.precision import faint, priors
from quantize.passes.precision.bit_widths import assign_widths
from quantize.passes.scale_sharing import share_ranges
from quantize.settings import Settings


class Widened(NamedTuple):
    """What gets 16 bits because 8 were measured to wreck the results."""

    ops: frozenset[Op] = frozenset()
    ports: frozenset[Tensor] = frozenset()  # Inputs and outputs.
    warning: str = ""  # Why they are wrecked all the same.


def make_plan(
    lowered: LoweredGraph,
    settings: Settings,
    spans: Mapping[str, float] | None = None,
    wide_inputs: Collection[Tensor] = (),
    widened: Widened = Widened(),  # noqa: B008 (immutable)
) -> Plan:
    """Completes a graph. `spans` gives the extent of each tensor on real data, where known.

    `wide_inputs` get 16 bits.
    """
    graph = lowered
    cells = priors.recurrent(graph)
    wide = cells | priors.normalising(graph)
    wide |= faint.probabilities(graph, spans or {}) | faint.logarithms(graph, spans or {})
    alike = priors.shared_inputs(cells, lowered)
    forced = dict.fromkeys(priors.lopsided(graph, spans or {}) - cells, 16)
    forced.update(dict.fromkeys(faint.first_readers(graph, wide_inputs), 16))
    overflowing = priors.overflowing(lowered, spans or {})
    if settings.activation_bits == 16:
        forced.update(dict.fromkeys(overflowing, 8))
    measured = widened.ops.difference(overflowing)
    outputs = {op.outputs[0] for op in measured - wide}
    ports = [t.name for t in (*lowered.inputs, *lowered.outputs) if t in widened.ports]
    lowered, widths = assign_widths(lowered, settings, wide | measured, forced, widened.ports)
    layers = {s.layer: None for s in lowered.ops if s.bits == 16 and s.outputs[0] in outputs}
    lowered, ranges, numbers = share_ranges(lowered, widths, spans or {}, alike)
    return Plan(
        **{f.name: getattr(lowered, f.name) for f in dataclasses.fields(LoweredGraph)},
        settings=settings,
        ranges=ranges,
        range_numbers=numbers,
        widened=(*layers, *ports),
        warning=widened.warning,
    )
