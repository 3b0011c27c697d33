"""The passes, in order. Each list takes a lowered graph to a plan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantize.calibration import imported_ranges, ptq, smoothing, weight_fitting
from quantize.ir.graph import LoweredGraph
from quantize.ir.plan import Plan
from quantize.ir.program import Program, Variable
from quantize.passes import affine_folding, float_activations, planning, shared_norms, tied_tables
from quantize.passes.compilation import CONSTANTS, STATISTICS, Compilation, Pass
from quantize.passes.legalize import zero_points
from quantize.passes.precision import weight_bits
from quantize.settings import Settings

_TIE = (Pass(tied_tables.tie_tables),)
_FOLD = (*_TIE, Pass(affine_folding.fold_affine_inputs, (STATISTICS,)))
_SIMPLIFY = (Pass(planning.compose_at_8_bits, (STATISTICS,)),)
_SPLIT_TABLES = (Pass(planning.split_tables, (STATISTICS,)),)
_SYMMETRIC = Pass(lambda c: zero_points.with_symmetric_operands(c.plan))
_PLAN = (
    Pass(planning.plan_by_statistics),
    _SYMMETRIC,
    Pass(lambda c: imported_ranges.keep_weight_grids(c.program, c.plan)),
)
_MEASURE = (
    Pass(planning.choose_precision, (CONSTANTS,)),
    _SYMMETRIC,
    Pass(lambda c: imported_ranges.keep_weight_grids(c.program, c.plan)),
    Pass(lambda c: weight_bits.share_even_scales(c.plan, c.evaluate)),
)
_TUNE = (
    Pass(lambda c: shared_norms.with_shared_norms(c.program, c.plan)),
    Pass(lambda c: weight_bits.spare_cheap_layers(c.plan, c.evaluate)),
    Pass(ptq.min_max_ranges),
    Pass(ptq.tune, (CONSTANTS,)),
)
_SHARE_TABLES = (Pass(tied_tables.look_up_in_weights),)
_LSQ = (Pass(lambda c: weight_bits.learn_scales(c.plan, c.tuning)),)

FAST = (
    Pass(ptq.keep_extremes),
    *_FOLD,
    *_SIMPLIFY,
    *_SPLIT_TABLES,
    *_MEASURE,
    Pass(ptq.min_max_ranges),
    *_SHARE_TABLES,
    *_LSQ,
)
BEST = (*_FOLD, *_SIMPLIFY, *_SPLIT_TABLES, *_MEASURE, *_TUNE, *_SHARE_TABLES, *_LSQ)
# Initial weights say little of the final ones, and trained ranges suit the ops as they are.
FROM_SCRATCH = (Pass(ptq.keep_extremes), *_SPLIT_TABLES, *_PLAN, Pass(ptq.min_max_ranges), *_LSQ)
# With no samples, only the graph's structure can choose the bit widths.
SESSION = INSPECT = (Pass(planning.plan_by_priors),)
# Dynamic range, weight-only and float16: there are no ranges, so samples only improve the weights.
WEIGHTS_NEAREST = (*_TIE, Pass(float_activations.plan_weights), *_LSQ)
WEIGHTS_BEST = (
    *_TIE,
    Pass(float_activations.plan_weights),
    Pass(lambda c: weight_bits.spare_cheap_layers(c.plan, c.evaluate)),
    Pass(smoothing.smooth_inputs, (CONSTANTS,)),
    Pass(weight_fitting.fit_weights),
    *_LSQ,
)


def weight_passes_for(effort: str, from_scratch: bool) -> tuple[Pass, ...]:
    """Returns the list for `prepare` with samples, where activations stay float."""
    return WEIGHTS_BEST if effort == "best" and not from_scratch else WEIGHTS_NEAREST


def passes_for(graph: LoweredGraph, effort: str, from_scratch: bool) -> tuple[Pass, ...]:
    """Returns the list for `prepare` with samples."""
    if from_scratch or imported_ranges.is_trained(graph):
        return FROM_SCRATCH
    return BEST if effort == "best" else FAST


def without_data(
    program: Program, graph: LoweredGraph, settings: Settings
) -> tuple[Plan, np.ndarray, Sequence[Variable]]:
    """Returns a plan, its bounds and its own variables, for `prepare` with no samples."""
    if not settings.has_float_activations:
        return *imported_ranges.without_data(program, graph, settings), ()
    c = Compilation(graph, settings, program, float_activations.blank_samples(program)).run(
        WEIGHTS_NEAREST
    )
    return c.plan, c.bounds, c.tuning.variables
