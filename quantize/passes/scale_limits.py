"""Widens ranges until every kernel accepts the ratios of their scales."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from quantize.errors import UnsupportedError
from quantize.ir.expressions import Evaluator, Expr
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.simulation.quantizers import Grids
from quantize.targets import TARGETS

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
    constants = {op: _constant_scale(op, evaluate) for op in plan.ops}

    def widen(number: int, scale: float) -> bool:
        if plan.ranges[number].fixed or scale <= scales[number] * (1 + 1e-6):
            return False
        scales[number] = scale
        return True

    def widen_for(op: Op) -> bool:
        kernel = KERNELS[op.kernel]
        inputs = [plan.range_numbers[x.name] for x in op.tensors if x.is_real]
        least_span = kernel.input_spans[0] * margin
        changes = [widen(number, least_span / 2**op.bits) for number in inputs]
        if kernel.combines and op.outputs[0].is_real:
            output = plan.range_numbers[op.outputs[0].name]
            least, most = (
                kernel.least_ratio(op.bits) * margin,
                kernel.greatest_ratio(op.bits) / margin,
            )
            for terms in [inputs] if kernel.combines == "product" else [[n] for n in inputs]:
                scale = math.prod(scales[terms]) * constants[op]
                changes.append(widen(output, scale / most))
                # The simulator widens a constant's scale itself.
                is_short = scale < least * scales[output] and len(terms) == len(op.inputs)
                if is_short or (kernel.combines == "sum" and scale < least * scales[output]):
                    free = [n for n in terms if not plan.ranges[n].fixed] or terms
                    number = min(free, key=scales.__getitem__)
                    factor = (least * scales[output] / scale) ** (1 / terms.count(number))
                    changes.append(widen(number, scales[number] * factor))
        return any(changes)

    for _ in range(MAX_ROUNDS):
        if not sum(map(widen_for, plan.ops)):
            break
    target = TARGETS[plan.settings.target]
    if scales.max(initial=0) >= target.max_scale:
        number = scales.argmax()
        peak = abs(bounds[number]).max()
        raise UnsupportedError(
            f"The values of {plan.ranges[number].name!r} reach {peak:.2g}, and "
            f"{target.name} takes no scale above {target.max_scale:.2g}. Scale them down."
        )
    widened = np.stack([grids.low, grids.high], 1) * (scales / before)[:, None]
    return np.where((scales > before)[:, None], widened, bounds).astype(np.float32)


def _constant_scale(op: Op, evaluate: Evaluator) -> float:
    """Returns the largest scale that a product's stored operand can get."""
    kernel = KERNELS[op.kernel]
    stored = next((x for x in op.inputs if isinstance(x, Expr)), None)
    if kernel.combines != "product" or stored is None or not op.outputs[0].is_real:
        return 1.0
    if op.kernel == "MUL":
        return 0.0  # The simulator clips it to what the output can show.
    value = evaluate(stored)
    peak = max(float(tf.reduce_max(value)), -float(tf.reduce_min(value)))
    return peak / (2 ** ((op.weights.bits if kernel.weights else op.bits) - 1) - 1)
