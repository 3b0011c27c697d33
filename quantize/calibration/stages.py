"""Takes a graph through the stages of calibration: observing, planning, tuning and widening."""

from __future__ import annotations

import dataclasses

from quantize.analysis import observation
from quantize.analysis.masks import Extremes
from quantize.calibration import imported_ranges, ptq
from quantize.data import Samples
from quantize.ir.graph import LoweredGraph
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.ir.tuning import Calibration, Tuning
from quantize.passes import scale_limits, shared_norms
from quantize.passes.affine_folding import fold_prologues
from quantize.passes.planning import Widened, make_plan
from quantize.passes.precision import features, weight_bits, widening
from quantize.passes.precision.attention import compose_even_softmaxes
from quantize.passes.precision.damage import find_damage
from quantize.passes.precision.norms import narrow_norms
from quantize.passes.precision.roots import split_wide_roots
from quantize.passes.precision.wide_forms import deepen_log_softmaxes
from quantize.settings import Settings
from quantize.simulation.executor import Executor, batches


def calibration_of(
    program: Program,
    lowered: LoweredGraph,
    settings: Settings,
    samples: Samples,
    effort: str,
    from_scratch: bool,
) -> Calibration:
    # Initial weights say little of the final ones, and trained ranges suit the ops as they are.
    is_adaptable = not (from_scratch or imported_ranges.is_trained(lowered))
    is_streamlined = is_adaptable
    stages = _Stages(program, lowered, settings, samples, is_adaptable and effort == "best")
    stages.observe(is_streamlined)
    plain = stages.plain(Widened())
    # A rule that asks for 8 bits everywhere leaves nothing to decide.
    is_open = is_streamlined and any(
        settings.rule_for(*s.nodes).activation_bits != 8 for s in lowered.ops
    )
    damage = find_damage(stages.seen, samples, plain) if is_open else None
    result = stages.tuned(plain)
    if damage is None or (result is not plain and not damage.is_left_in(result)):
        return result
    del result  # It holds a correction for every weight.
    lowered, widened = widening.widen(damage, stages.planned, settings)
    del damage
    stages.change(lowered)
    return stages.tuned(stages.plain(widened))


class _Stages:
    seen: observation.Observation

    def __init__(
        self,
        program: Program,
        lowered: LoweredGraph,
        settings: Settings,
        samples: Samples,
        tunes: bool,
    ) -> None:
        self._program, self._lowered, self._settings = program, lowered, settings
        self._samples, self._tunes = samples, tunes
        self._values = {v.tensor: v.value for v in program.variables}

    def observe(self, is_streamlined: bool) -> None:
        """Runs the samples, and rewrites the ops for which their values call for it."""
        self._is_streamlined = is_streamlined
        program, lowered, samples = self._program, self._lowered, self._samples
        if is_streamlined:
            unfolded = Executor(program, lowered, self._values)
            evaluate = observation.evaluator(unfolded, samples)
            self._values |= unfolded.derived_weights  # Later executors need not derive them again.
            detours, batch = program.training.detours, next(batches(program, samples))
            lowered = fold_prologues(lowered, self._settings, evaluate, detours, batch)
            unfolded.forget_weights()
        self.seen = observation.observe(program, lowered, self._values, samples, self._tunes)
        spans = observation.spans(self.seen.extremes)
        if is_streamlined:
            lowered = deepen_log_softmaxes(narrow_norms(lowered, spans), self.seen.extremes)
            lowered = compose_even_softmaxes(lowered, self._settings, spans)
        self.change(split_wide_roots(lowered, spans))
        seen = self.seen
        self._wide_inputs = features.wide_inputs(
            seen.executor, samples, seen.extremes, self._settings
        )

    def change(self, lowered: LoweredGraph) -> None:
        if lowered.ops is self.seen.lowered.ops:
            self.seen = dataclasses.replace(self.seen, lowered=lowered)
        else:
            self.seen.executor.forget_weights()
            self.seen = observation.observe_again(self.seen, lowered, self._samples, self._tunes)

    def planned(self, lowered: LoweredGraph, extremes: Extremes, widened: Widened) -> Plan:
        spans = observation.spans(extremes)
        return make_plan(lowered, self._settings, spans, self._wide_inputs, widened)

    def plain(self, widened: Widened) -> Calibration:
        """Returns a calibration whose ranges are the extremes."""
        program, seen = self._program, self.seen
        plan = imported_ranges.keep_weight_grids(
            program, self.planned(seen.lowered, seen.extremes, widened)
        )
        evaluate = observation.evaluator(seen.executor, self._samples)
        plan = weight_bits.share_even_scales(plan, evaluate) if self._is_streamlined else plan
        if self._tunes:
            plan = weight_bits.spare_cheap_layers(
                shared_norms.with_shared_norms(program, plan), evaluate
            )
        bounds = observation.bounds_of(plan, seen.extremes)
        bounds = scale_limits.within_limits(plan, bounds, evaluate, scale_limits.MARGIN)
        return Calibration(plan, bounds, Tuning(self._values))

    def tuned(self, plain: Calibration) -> Calibration:
        return ptq.improve(self.seen, plain, self._samples) if self._tunes else plain
