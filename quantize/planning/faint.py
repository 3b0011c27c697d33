"""Finds the softmaxes whose results are too small for the fixed 8-bit step of 1/256."""

from __future__ import annotations

from collections.abc import Mapping

from graph_transforms.graph import reachable
from quantize.kernels import KERNELS
from quantize.kernels.steps import Step
from quantize.planning.sensitive import Flow

FAINT = 1 / 4  # Results that stay below this gain 2 bits from a range of their own.
LONG = 64  # An even row of this length has 4 steps for each entry.
TOO_LONG = 256  # Past this it has under one, and past twice this the whole row rounds to zero.
_MIXERS = ("BATCH_MATMUL", "FULLY_CONNECTED", "MUL")


def probabilities(flow: Flow, spans: Mapping[str, float]) -> set[Step]:
    """Returns the long softmaxes that weigh other values, as in attention.

    What they feed stays at 8 bits, on a range of its own, unless that would be no finer.
    """

    def onward(step: Step) -> list[Step]:
        is_passing = step.kernel == "SOFTMAX" or KERNELS[step.kernel].keeps_range
        return flow.after(step) if is_passing else []

    found: set[Step] = set()
    for step in flow.cover.steps:
        if step.kernel != "SOFTMAX" or (length := step.outputs[0].shape[-1] or LONG) < LONG:
            continue
        mixers = [other for other in reachable([step], onward) if other.kernel in _MIXERS]
        if mixers and spans.get(step.outputs[0].name, 1.0) < FAINT:
            found.add(step)
        elif mixers and length > TOO_LONG:
            found.update([step, *mixers])
    return found
