"""The plan: every op, width and range, fixed before anything is simulated or written."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from quantize.analysis import observation
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Tensor
from quantize.ir.plan import Plan
from quantize.ir.tuning import Calibration
from quantize.passes import recurrence, scale_limits
from quantize.passes.compilation import Compilation
from quantize.passes.precision import (
    attention,
    faint,
    features,
    norms,
    priors,
    roots,
    wide_forms,
    widening,
)
from quantize.passes.precision.bit_widths import assign_widths
from quantize.passes.precision.damage import find_damage
from quantize.passes.precision.widening import Widened
from quantize.passes.scale_sharing import share_ranges
from quantize.settings import Settings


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
    spans = recurrence.tie_spans(graph, spans or {})
    cells = priors.recurrent(graph) | recurrence.loop_ops(graph)
    wide = cells | priors.normalising(graph)
    wide |= faint.probabilities(graph, spans or {}) | faint.logarithms(graph, spans or {})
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
    lowered, ranges, numbers = share_ranges(lowered, widths, spans or {})
    plan = Plan(
        **{f.name: getattr(lowered, f.name) for f in dataclasses.fields(LoweredGraph)},
        settings=settings,
        ranges=ranges,
        range_numbers=numbers,
        widened=(*layers, *ports),
        warning=widened.warning,
    )
    return recurrence.share_step_ranges(plan, spans)


def plan_by_priors(c: Compilation) -> Plan:
    return make_plan(c.graph, c.settings)


def compose_at_8_bits(c: Compilation) -> LoweredGraph:
    extremes = c.statistics.extremes
    spans = observation.spans(extremes)
    graph = wide_forms.deepen_log_softmaxes(norms.narrow_norms(c.graph, spans), extremes)
    graph = attention.compose_even_softmaxes(graph, c.settings, spans)
    if graph.ops is c.graph.ops:
        c.graph = graph
    return graph


def split_tables(c: Compilation) -> LoweredGraph:
    return roots.split_wide_roots(c.graph, observation.spans(c.statistics.extremes))


def _wide_inputs(c: Compilation) -> list[Tensor]:
    return features.wide_inputs(c.executor(), c.samples, c.statistics.extremes, c.settings)


def plan_by_statistics(c: Compilation) -> Plan:
    spans = observation.spans(c.statistics.extremes)
    return make_plan(c.graph, c.settings, spans, _wide_inputs(c))


def choose_precision(c: Compilation) -> Plan:
    wide_inputs, seen = _wide_inputs(c), dataclasses.replace(c.statistics, lowered=c.graph)

    def planned(graph: LoweredGraph, extremes: observation.Extremes, widened: Widened) -> Plan:
        return make_plan(graph, c.settings, observation.spans(extremes), wide_inputs, widened)

    plan = planned(c.graph, seen.extremes, Widened())
    if all(c.settings.rule_for(*op.nodes).activation_bits == 8 for op in c.graph.ops):
        return plan
    bounds = observation.bounds_of(plan, seen.extremes)
    bounds = scale_limits.within_limits(plan, bounds, c.evaluate, scale_limits.MARGIN)
    if not (damage := find_damage(seen, c.samples, Calibration(plan, bounds, c.tuning))):
        return plan
    graph, widened = widening.widen(damage, planned, c.settings)
    if graph.ops is not c.graph.ops:
        c.graph = graph
        del c.statistics
    return planned(graph, c.statistics.extremes, widened)
