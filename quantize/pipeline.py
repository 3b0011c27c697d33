"""The passes, in order. Each list takes a lowered graph to a plan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantize.calibration import (
    imported_ranges,
    input_ranges,
    ptq,
    ranges,
    smoothing,
    weight_fitting,
)
from quantize.ir.graph import LoweredGraph
from quantize.ir.plan import Plan
from quantize.ir.program import Program, Variable
from quantize.passes import (
    affine_folding,
    attention_keys,
    channel_groups,
    equalization,
    fast_forms,
    float_activations,
    logarithms,
    logit_centring,
    mask_offsets,
    norm_centring,
    planning,
    shared_norms,
    tied_tables,
)
from quantize.passes.compilation import CONSTANTS, EVERYTHING, SENSITIVITY, Compilation, Pass
from quantize.passes.precision import decomposition, floats, solver, weight_bits
from quantize.settings import Settings

_TIE = Pass(tied_tables.tie_tables)
_SIMPLIFY = (
    Pass(mask_offsets.factor_masks, EVERYTHING),
    Pass(floats.keep_float_beyond_16_bits, EVERYTHING),
    Pass(logarithms.compose_logarithms, EVERYTHING),
    _TIE,
    Pass(fast_forms.drop_redundant_activations, EVERYTHING),
    Pass(fast_forms.fuse_activations, EVERYTHING),
    Pass(affine_folding.fold_affine_inputs, EVERYTHING),
    Pass(fast_forms.compose_slow_layers, EVERYTHING),
)
_DECOMPOSE = Pass(decomposition.decompose, EVERYTHING)
_COMPOSE = (
    Pass(fast_forms.compose_prelus, EVERYTHING),
    Pass(fast_forms.compose_hard_swishes, SENSITIVITY),
)
_WEIGHT_SCALES = (
    Pass(lambda c: imported_ranges.keep_weight_grids(c.program, c.plan)),
    Pass(lambda c: weight_bits.share_even_scales(c.plan, c.evaluate)),
)
_SPARE = Pass(lambda c: weight_bits.spare_cheap_layers(c.plan, c.evaluate))
_LSQ = Pass(lambda c: weight_bits.learn_scales(c.plan, c.tuning))

FAST = (
    *_SIMPLIFY,
    _DECOMPOSE,
    Pass(equalization.equalize_if_needed, SENSITIVITY),
    *_COMPOSE,
    Pass(solver.choose_precision),
    *_WEIGHT_SCALES,
    Pass(ranges.min_max_ranges),
    Pass(tied_tables.look_up_in_weights),
    _LSQ,
)
_TUNE = (
    *_WEIGHT_SCALES,
    _SPARE,
    Pass(lambda c: weight_bits.share_cluster_codes(c.plan, c.evaluate, c.tuning)),
    Pass(logit_centring.centre_logits),
    Pass(ranges.min_max_ranges),
    Pass(ptq.clip_ranges),
    Pass(ptq.fit_layers),
)
BEST = (
    *_SIMPLIFY,
    Pass(attention_keys.centre_keys, EVERYTHING),
    Pass(norm_centring.centre_norm_inputs, EVERYTHING),
    _DECOMPOSE,
    Pass(input_ranges.choose_input_ranges),
    Pass(shared_norms.share_folded_norms),
    Pass(channel_groups.split_channel_groups, SENSITIVITY),
    Pass(equalization.equalize, SENSITIVITY),
    *_COMPOSE,
    Pass(lambda c: solver.choose_and_tune(c, _TUNE)),
    Pass(tied_tables.look_up_in_weights),
    _LSQ,
)
# Initial weights say little of the final ones, and trained ranges suit the ops as they are.
FROM_SCRATCH = (
    Pass(decomposition.split_tables, EVERYTHING),
    Pass(solver.choose_input_precision),
    Pass(lambda c: imported_ranges.keep_weight_grids(c.program, c.plan)),
    Pass(ranges.min_max_ranges),
    _LSQ,
)
# With no samples, only the graph's structure can choose the bit widths.
SESSION = INSPECT = (Pass(planning.plan_by_priors),)
# Dynamic range, weight-only and float16: there are no ranges, so samples only improve the weights.
WEIGHTS_NEAREST = (_TIE, Pass(float_activations.plan_weights), _LSQ)
WEIGHTS_BEST = (
    _TIE,
    Pass(float_activations.plan_weights),
    _SPARE,
    Pass(smoothing.smooth_inputs, CONSTANTS),
    Pass(weight_fitting.fit_weights),
    _LSQ,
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
