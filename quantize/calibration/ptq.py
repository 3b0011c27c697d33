"""The passes of post-training quantization after the plan: clipping, GPTQ, bias correction."""

from __future__ import annotations

from quantize.analysis.results import Results, result_tensors
from quantize.calibration import clipping, ranges
from quantize.calibration.reconstruction import Refitter, unsigned_variables
from quantize.data.examples import HELD_OUT
from quantize.ir.plan import Plan
from quantize.passes import scale_limits
from quantize.passes.compilation import Compilation
from quantize.simulation.lockstep import Lockstep, split_feeds

# Estimated seconds of float passes that fitting may take, which sets how many samples it uses.
FIT_SECONDS = 0.4
NARROW_FIT_SECONDS = 2.0  # With weights of under 8 bits there is more to gain.
MIN_FIT_SAMPLES = 10
HELD_VALUES = 2**26  # Of one tensor, over all the samples that are fitted.


def clip_ranges(c: Compilation) -> Plan:
    """Narrows or widens the 8-bit ranges, for the least squared error on unseen samples."""
    plan, summaries = c.plan, dict(c.statistics.summaries)
    for op in plan.ops:
        if op.kernel == "QUANTIZE" and op.tensors[0].name in summaries:
            summaries[op.outputs[0].name] = summaries[op.tensors[0].name]
    settled = {plan.range_numbers[name] for name in c.input_ranges}
    # An output that was computed at 16 bits keeps its headroom.
    converted = (y for op in plan.ops if op.kernel == "QUANTIZE" for y in op.outputs)
    settled |= {plan.range_numbers[y.name] for y in converted if plan.widened and y in plan.outputs}
    tails: dict[int, float] = {}
    for x in plan.tensors:
        if (number := plan.range_numbers.get(x.name)) is not None:
            tails[number] = max(tails.get(number, 0), c.sensitivity.of_tail(x))
    bounds = clipping.choose_bounds(
        plan, summaries, c.bounds, settled, c.samples.rare is None, tails
    )
    c.bounds = scale_limits.within_limits(plan, bounds, c.evaluate, scale_limits.MARGIN)
    return plan


def fit_layers(c: Compilation) -> Plan:
    """Rounds each layer's weights by GPTQ and corrects its bias, unless that proves no better."""
    plan, exact, tensors = c.plan, c.executor(), result_tensors(c.plan)
    fitted, held = split_feeds(exact, c.samples, _fit_count(c), HELD_OUT)
    if not held:
        return plan
    results = Results(exact, held, c.statistics.extremes)
    plain_bounds = ranges.min_max_bounds(c, plan, c.statistics.extremes)
    plain = results.errors(results.values(c.executor(plan, plain_bounds))).sum()
    simulated = c.executor(plan, c.bounds)
    teacher, student = (Lockstep(each, fitted + held, tensors) for each in (exact, simulated))
    count = len(c.tuning.variables)
    tuned = Refitter(plan, teacher, student, len(fitted), unsigned_variables(c.program)).run(
        c.tuning
    )
    error = results.errors([student[tensor][len(fitted) :] for tensor in tensors]).sum()
    exact.forget_weights()
    simulated.forget_weights()
    # Min-max ranges fit the held-out samples snugly, which flatters them, most where few are.
    if error > (2 + 128 / len(c.samples)) * plain:
        del c.tuning.variables[count:]
        c.bounds = plain_bounds
        return plan
    return tuned


def _fit_count(c: Compilation) -> int:
    is_narrow = any(op.weights.bits < 8 for op in c.plan.ops)
    seconds = NARROW_FIT_SECONDS if is_narrow else FIT_SECONDS
    by_time = max(seconds / c.seconds_per_sample, MIN_FIT_SAMPLES)
    largest = max(c.statistics.sizes.values(), default=1)
    return int(min(len(c.samples), by_time, HELD_VALUES / max(largest, 1)))
