"""Adjusts the grids of weights to what each layer can spare, and makes narrow ones learn."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.calibration.channels import weight_users
from quantize.calibration.tuning import Tuning
from quantize.kernels.expressions import Evaluator
from quantize.kernels.steps import Step
from quantize.planning.plan import Plan
from quantize.planning.prologues import is_scaling

# The share of all weights that may stay at 8 bits: in depthwise layers, and in other small ones.
DEPTHWISE_SHARE = 1 / 4
SMALL_SHARE = 1 / 6
SMALL_WEIGHTS_PER_LAYER = 768  # Keeps the second kind from growing with the model's width.
# The largest scale over the median. Up to this, rounding them adds less than the input's rounding.
EVEN_SCALES = 4
MANY_CHANNELS = 64


def spare_cheap_layers(plan: Plan, evaluate: Evaluator) -> Plan:
    """Keeps the smallest layers at 8 bits: they add few bytes, and have few weights to average
    errors over. A width that a rule asks for stays."""
    users = weight_users(plan)
    sizes = {weights: math.prod(evaluate(weights).shape) for weights in users}
    total = sum(sizes.values())
    allowances = {
        True: total * DEPTHWISE_SHARE,
        False: min(total * SMALL_SHARE, SMALL_WEIGHTS_PER_LAYER * len(users)),
    }
    spared = set()
    for weights in sorted(users, key=sizes.__getitem__):
        steps = users[weights]
        if any(s.weight_bits == 8 or plan.settings.rule_for(*s.nodes).weight_bits for s in steps):
            continue
        is_depthwise = steps[0].kernel == "DEPTHWISE_CONV_2D"
        if sizes[weights] <= allowances[is_depthwise]:
            allowances[is_depthwise] -= sizes[weights]
            spared.update(steps)
    widened = (step.replace(weight_bits=8) if step in spared else step for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(widened))


def share_even_scales(plan: Plan, evaluate: Evaluator) -> Plan:
    """Puts a standalone norm's scales on one grid where they are alike, since a grid for each
    takes more bytes than all else in the layer."""

    def is_even(step: Step) -> bool:
        if not is_scaling(step) or plan.settings.rule_for(*step.nodes).per_channel:
            return False
        scales = np.abs(evaluate(step.expressions[0]))
        is_alike = scales.max() <= EVEN_SCALES * np.median(scales)
        return step.bits == 8 and scales.size >= MANY_CHANNELS and is_alike

    steps = (step.replace(per_channel=False) if is_even(step) else step for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(steps))


def learn_scales(plan: Plan, tuning: Tuning) -> Plan:
    """Gives each layer with weights of under 8 bits a reach that training can move."""
    changed = {}
    for steps in weight_users(plan).values():
        reaches = {}
        for step in steps:
            if step.weight_bits < 8 and step.weight_reach is None:
                kind = step.weight_bits, step.per_channel
                if kind not in reaches:
                    shape = step.outputs[0].shape[-1:] if step.per_channel else ()
                    reaches[kind] = tuning.reach(step, np.ones([size or 1 for size in shape]))
                changed[step] = step.replace(weight_reach=reaches[kind])
    return dataclasses.replace(plan, steps=tuple(changed.get(step, step) for step in plan.steps))
