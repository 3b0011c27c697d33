"""Takes a cover through the stages of calibration: observing, planning, tuning and widening."""

from __future__ import annotations

import dataclasses

from quantize.calibration import (
    best,
    features,
    limits,
    observation,
    sharing,
    trained,
    widening,
    widths,
)
from quantize.calibration.damage import find_damage
from quantize.calibration.tuning import Calibration, Tuning
from quantize.data import Samples
from quantize.planning.attention import compose_even_softmaxes
from quantize.planning.cover import Cover
from quantize.planning.masks import Extremes
from quantize.planning.norms import narrow_norms
from quantize.planning.plan import Plan, Widened, make_plan
from quantize.planning.prologues import fold_prologues, is_scaling
from quantize.planning.roots import split_wide_roots
from quantize.planning.wide_forms import deepen_log_softmaxes
from quantize.program import Program
from quantize.settings import Settings
from quantize.simulation.runner import Runner, batches


def calibration_of(
    program: Program,
    cover: Cover,
    settings: Settings,
    samples: Samples,
    effort: str,
    from_scratch: bool,
) -> Calibration:
    # Initial weights say little of the final ones, and trained ranges suit the steps as they are.
    is_adaptable = not (from_scratch or trained.is_trained(cover))
    is_streamlined = is_adaptable and settings.revision > 1
    stages = _Stages(program, cover, settings, samples, is_adaptable and effort == "best")
    stages.observe(is_streamlined)
    plain = stages.plain(Widened())
    # A rule that asks for 8 bits everywhere leaves nothing to decide.
    is_open = is_streamlined and any(
        settings.rule_for(*s.nodes).activation_bits != 8 for s in cover.steps
    )
    damage = find_damage(stages.seen, samples, plain) if is_open else None
    result = stages.tuned(plain)
    if damage is None or (result is not plain and not damage.is_left_in(result)):
        return stages.marked(result)
    del result  # It holds a correction for every weight.
    cover, widened = widening.widen(damage, stages.planned, settings)
    del damage
    stages.change(cover)
    return stages.marked(stages.tuned(stages.plain(widened)))


class _Stages:
    seen: observation.Observation

    def __init__(
        self, program: Program, cover: Cover, settings: Settings, samples: Samples, tunes: bool
    ) -> None:
        self._program, self._cover, self._settings = program, cover, settings
        self._samples, self._tunes = samples, tunes
        self._values = {v.tensor: v.value for v in program.variables}

    def observe(self, is_streamlined: bool) -> None:
        """Runs the samples, and rewrites the steps for which their values call for it."""
        self._is_streamlined = is_streamlined
        program, cover, samples = self._program, self._cover, self._samples
        if is_streamlined:
            unfolded = Runner(program, cover, self._values)
            evaluate = observation.evaluator(unfolded, samples)
            self._values |= unfolded.derived_weights  # Later runners need not derive them again.
            detours, batch = program.training.detours, next(batches(program, samples))
            cover = fold_prologues(cover, self._settings, evaluate, detours, batch)
            unfolded.forget_weights()
        self.seen = observation.observe(program, cover, self._values, samples, self._tunes)
        spans = observation.spans(self.seen.extremes)
        if is_streamlined:
            cover = deepen_log_softmaxes(narrow_norms(cover, spans), self.seen.extremes)
            cover = compose_even_softmaxes(cover, self._settings, spans)
        self._is_rewritten = cover.steps is not self._cover.steps
        self.change(split_wide_roots(cover, spans))
        seen = self.seen
        self._wide_inputs = features.wide_inputs(
            seen.runner, samples, seen.extremes, self._settings
        )

    def change(self, cover: Cover) -> None:
        if cover.steps is self.seen.cover.steps:
            self.seen = dataclasses.replace(self.seen, cover=cover)
        else:
            self.seen.runner.forget_weights()
            self.seen = observation.observe_again(self.seen, cover, self._samples, self._tunes)

    def planned(self, cover: Cover, extremes: Extremes, widened: Widened) -> Plan:
        spans = observation.spans(extremes)
        return make_plan(cover, self._settings, spans, self._wide_inputs, widened)

    def plain(self, widened: Widened) -> Calibration:
        """Returns a calibration whose ranges are the extremes."""
        program, seen = self._program, self.seen
        plan = trained.keep_weight_grids(program, self.planned(seen.cover, seen.extremes, widened))
        evaluate = observation.evaluator(seen.runner, self._samples)
        plan = widths.share_even_scales(plan, evaluate) if self._is_streamlined else plan
        if self._tunes:
            plan = widths.spare_cheap_layers(sharing.with_shared_norms(program, plan), evaluate)
        bounds = observation.bounds_of(plan, seen.extremes)
        bounds = limits.within_limits(plan, bounds, evaluate, limits.MARGIN)
        return Calibration(plan, bounds, Tuning(self._values))

    def tuned(self, plain: Calibration) -> Calibration:
        return best.improve(self.seen, plain, self._samples) if self._tunes else plain

    def marked(self, result: Calibration) -> Calibration:
        """Notes in the plan whether a later revision's stages have changed it."""
        plan = result.plan
        is_regridded = any(
            s.input_mean or (is_scaling(s) and not s.per_channel) for s in plan.steps
        )
        is_changed = self._is_rewritten or plan.narrow_roots or plan.widened or is_regridded
        if not (self._is_streamlined and is_changed):
            return result
        return dataclasses.replace(result, plan=dataclasses.replace(plan, is_revised=True))
