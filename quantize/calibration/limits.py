"""Widens ranges until every kernel accepts the ratios of their scales."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator, Expr
from quantize.kernels.steps import Step
from quantize.planning.plan import Plan
from quantize.simulation.quantizers import Grids

MAX_ROUNDS = 32
# How far inside the kernels' limits scales start, so that training has room to move them.
MARGIN = 2.0


def within_limits(plan: Plan, bounds: np.ndarray, evaluate: Evaluator, margin: float) -> np.ndarray:
    """Returns bounds whose scales stay `margin` times inside each kernel's limits.

    A range only ever widens, so nothing more is clipped, and bounds that fit come back unchanged.
    """
    grids = Grids(plan.ranges, tf.constant(bounds, tf.float32)).all
    scales = grids.scale.numpy().astype(np.float64)
    before = scales.copy()
    constants = {step: _constant_scale(step, evaluate) for step in plan.steps}

    def widen(number: int, scale: float) -> bool:
        if plan.ranges[number].fixed or scale <= scales[number] * (1 + 1e-6):
            return False
        scales[number] = scale
        return True

    def mend(step: Step) -> bool:
        kernel = KERNELS[step.kernel]
        inputs = [plan.range_numbers[x.name] for x in step.tensors if x.is_real]
        least_span = kernel.input_spans[0] * margin
        changes = [widen(number, least_span / 2**step.bits) for number in inputs]
        if kernel.combines and step.outputs[0].is_real:
            output = plan.range_numbers[step.outputs[0].name]
            least, most = (
                kernel.least_ratio(step.bits) * margin,
                kernel.greatest_ratio(step.bits) / margin,
            )
            for terms in [inputs] if kernel.combines == "product" else [[n] for n in inputs]:
                scale = math.prod(scales[terms]) * constants[step]
                changes.append(widen(output, scale / most))
                # The simulator widens a constant's scale itself.
                is_short = scale < least * scales[output] and len(terms) == len(step.inputs)
                if is_short or (kernel.combines == "sum" and scale < least * scales[output]):
                    free = [n for n in terms if not plan.ranges[n].fixed] or terms
                    number = min(free, key=scales.__getitem__)
                    factor = (least * scales[output] / scale) ** (1 / terms.count(number))
                    changes.append(widen(number, scales[number] * factor))
        return any(changes)

    for _ in range(MAX_ROUNDS):
        if not sum(map(mend, plan.steps)):
            break
    widened = np.stack([grids.low, grids.high], 1) * (scales / before)[:, None]
    return np.where((scales > before)[:, None], widened, bounds).astype(np.float32)


def _constant_scale(step: Step, evaluate: Evaluator) -> float:
    """Returns the largest scale that a product's stored operand can get."""
    kernel = KERNELS[step.kernel]
    stored = next((x for x in step.inputs if isinstance(x, Expr)), None)
    if kernel.combines != "product" or stored is None or not step.outputs[0].is_real:
        return 1.0
    if step.kernel == "MUL":
        return 0.0  # The simulator clips it to what the output can show.
    value = evaluate(stored)
    peak = max(float(tf.reduce_max(value)), -float(tf.reduce_min(value)))
    return peak / (2 ** ((step.weight_bits if kernel.weights else step.bits) - 1) - 1)
