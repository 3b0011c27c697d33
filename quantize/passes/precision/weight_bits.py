"""Adjusts the grids of weights to what each layer can spare, and makes narrow ones learn."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.analysis import structure
from quantize.analysis.channels import weight_users
from quantize.ir.expressions import Evaluator, named
from quantize.ir.ops import Op, QuantSpec
from quantize.ir.plan import Plan
from quantize.ir.tuning import Tuning
from quantize.passes.precision.priors import is_scaling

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
    sizes = {weights: math.prod(evaluate.once(weights).shape) for weights in users}
    total = sum(sizes.values())
    allowances = {
        True: total * DEPTHWISE_SHARE,
        False: min(total * SMALL_SHARE, SMALL_WEIGHTS_PER_LAYER * len(users)),
    }
    spared = set()
    for weights in sorted(users, key=sizes.__getitem__):
        ops = users[weights]
        if any(s.weights.bits >= 8 or plan.settings.rule_for(*s.nodes).weight_bits for s in ops):
            continue
        is_depthwise = ops[0].kernel == "DEPTHWISE_CONV_2D"
        if sizes[weights] <= allowances[is_depthwise]:
            allowances[is_depthwise] -= sizes[weights]
            spared.update(ops)
    widened = (op.with_weights(bits=8, block_size=None) if op in spared else op for op in plan.ops)
    return dataclasses.replace(plan, ops=tuple(widened))


def share_even_scales(plan: Plan, evaluate: Evaluator) -> Plan:
    """Puts a standalone norm's scales on one grid where they are alike, since a grid for each
    takes more bytes than all else in the layer."""

    def is_even(op: Op) -> bool:
        if not is_scaling(op) or plan.settings.rule_for(*op.nodes).per_channel:
            return False
        scales = np.abs(evaluate(op.expressions[0]))
        is_alike = scales.max() <= EVEN_SCALES * np.median(scales)
        return op.bits == 8 and scales.size >= MANY_CHANNELS and is_alike

    ops = (op.with_weights(per_channel=False) if is_even(op) else op for op in plan.ops)
    return dataclasses.replace(plan, ops=tuple(ops))


def share_cluster_codes(plan: Plan, evaluate: Evaluator, tuning: Tuning) -> Plan:
    """Gives each of a layer's clusters the same code in all channels, so that the file compresses.

    A channel that lacks the largest cluster gives up one bit for that, at most.
    """
    changed: dict[Op, list[Op]] = {}
    for weights, ops in weight_users(plan).items():
        if any(op.weights != QuantSpec(per_channel=True) or op.clip_ratio for op in ops):
            continue
        shape = evaluate(weights).shape
        for source in (np.asarray(evaluate(named(name))) for name in weights.tensors()):
            numbers = structure.clusters(source) if source.shape == shape else None
            if numbers is not None and numbers.max() < structure.MAX_CLUSTERS:
                peaks = np.abs(source).reshape(-1, shape[-1]).max(0)
                ratios = peaks.max() / np.where(2 * peaks < peaks.max(), peaks.max(), peaks)
                ratio = tuning.reach(ops[0], ratios)
                changed |= {op: [op.replace(clip_ratio=ratio)] for op in ops}
    return plan.replaced(changed)


def _scale_shape(op: Op) -> list[int]:
    # A table's rows are not its result's channels, so they share one ratio.
    has_channels = op.weights.per_channel and op.kernel != "EMBEDDING_LOOKUP"
    return [op.outputs[0].shape[-1] or 1] if has_channels else []


def learn_scales(plan: Plan, tuning: Tuning) -> Plan:
    """Gives each layer with weights of under 8 bits a clip ratio that training can move."""
    changed = {}
    for ops in weight_users(plan).values():
        ratios = {}
        for op in ops:
            if op.weights.bits < 8 and op.clip_ratio is None:
                if op.weights not in ratios:
                    ratios[op.weights] = tuning.reach(op, np.ones(_scale_shape(op)))
                changed[op] = op.replace(clip_ratio=ratios[op.weights])
    return dataclasses.replace(plan, ops=tuple(changed.get(op, op) for op in plan.ops))
