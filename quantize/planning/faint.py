"""Finds the steps whose small values matter, and would round to nothing at 8 bits."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from quantize.kernels import KERNELS
from quantize.kernels.steps import Step, Tensor
from quantize.planning.roots import RESOLVED, is_wide
from quantize.planning.sensitive import Flow, closure

FAINT = 1 / 4  # Results that stay below this gain 2 bits from a range of their own.
LONG = 64  # An even row of this length has 4 steps for each entry.
TOO_LONG = 256  # Past this it has under one, and past twice this the whole row rounds to zero.
_SUMS = ("ADD", "MUL", "ABS", "MEAN", "SUM")
_POWERS = ("SOFTMAX", "LOGISTIC", "EXP")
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
        mixers = [other for other in closure([step], onward) if other.kernel in _MIXERS]
        if mixers and spans.get(step.outputs[0].name, 1.0) < FAINT:
            found.add(step)
        elif mixers and length > TOO_LONG:
            found.update([step, *mixers])
    return found


def logarithms(flow: Flow, spans: Mapping[str, float]) -> set[Step]:
    """Returns the logarithms of values that span decades, and the arithmetic that gives those."""

    def sources(step: Step) -> list[Step]:
        before = [] if step.kernel in _POWERS else flow.before(step)
        return [s for s in before if s.kernel in _SUMS + _POWERS or KERNELS[s.kernel].keeps_range]

    # The upper part of a logarithm that was split spans exactly RESOLVED.
    wide = (s for s in flow.cover.steps if s.kernel == "LOG" and is_wide(s, spans, RESOLVED / 2))
    return closure(wide, sources)


def first_readers(flow: Flow, inputs: Collection[Tensor]) -> set[Step]:
    """Returns the steps that read the codes of some inputs, as they come or moved."""
    direct = (step for x in inputs for step in flow.readers.get(x, ()))
    return closure(direct, lambda s: flow.after(s) if KERNELS[s.kernel].keeps_range else [])
