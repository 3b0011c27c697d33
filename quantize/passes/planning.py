"""Completes a graph to a plan: gives each op its bit widths, and each tensor its range."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.passes import recurrence
from quantize.passes.compilation import Compilation
from quantize.passes.legalize.zero_points import with_symmetric_operands
from quantize.passes.precision import priors
from quantize.passes.precision.bit_widths import assign_widths
from quantize.passes.scale_sharing import share_ranges
from quantize.settings import Settings


def make_plan(
    graph: LoweredGraph,
    settings: Settings,
    wide: Collection[Op | Tensor] | None = None,
    spans: Mapping[str, float] | None = None,
) -> Plan:
    """`wide` has the ops, inputs and outputs that get 16 bits; without it, the priors choose.

    `spans` gives the extent of each tensor on the samples, where there are any.
    """
    spans = recurrence.tie_spans(graph, spans or {})
    if wide is None:
        # Those that only move values follow their inputs.
        wide = {op for op in priors.sensitive(graph) if not KERNELS[op.kernel].keeps_range}
    narrow = priors.overflowing(graph, spans)
    graph, widths = assign_widths(graph, settings, wide, narrow)
    graph, ranges, numbers = share_ranges(graph, widths, spans)
    fields = {field.name: getattr(graph, field.name) for field in dataclasses.fields(LoweredGraph)}
    plan = Plan(**fields, settings=settings, ranges=ranges, range_numbers=numbers)
    return with_symmetric_operands(recurrence.share_step_ranges(plan, spans))


def plan_by_priors(c: Compilation) -> Plan:
    return make_plan(c.graph, c.settings)
