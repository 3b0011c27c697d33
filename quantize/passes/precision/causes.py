"""Says why a result is far from float, where no bit width can change that."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from quantize.analysis import latency
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.passes.compilation import Compilation

# A 16-bit range is symmetric, so its step is up to 1/128 of an 8-bit one.
WIDE_ERROR = 2.0**-14


def errors_at_16_bits(c: Compilation, graph: LoweredGraph) -> dict[Op, float]:
    """Returns for each op the largest error that one of its tensors would still have."""
    return {
        op: WIDE_ERROR
        * max(c.rounding_error(t, saturates=False) for t in (*op.tensors, *op.outputs))
        for op in graph.ops
    }


def describe(c: Compilation, wide: Collection[Any], error: float) -> str:
    """Returns nothing if the error is spread over the layers, as in an untrained network."""
    errors, causes = errors_at_16_bits(c, c.graph), {}
    for op in c.graph.ops:
        rule, target = c.settings.rule_for(*op.nodes), c.settings.target
        if errors[op] > latency.UNNOTICED:
            ends = (c.statistics.extremes.get(t.name, (0, 0)) for t in (*op.tensors, *op.outputs))
            causes[op] = (
                f"whose values reach about {max(max(-low, high) for low, high in ends):.2g} and "
                "need more than 16 bits. Pass `allow_float=True`, or shift and scale those values "
                "outside the model and cut it there with `inputs` or `outputs`"
            )
        elif op in wide or errors[op] / WIDE_ERROR < min(error, 1) / 4:
            continue
        elif rule.activation_bits == 8 and rule.pattern:
            causes[op] = f"which the rule {rule.pattern!r} keeps at 8 bits. Change that rule"
        elif 16 not in KERNELS[op.kernel].widths(target) and not rule.activation_bits:
            causes[op] = f"as {target} has no 16-bit {op.kernel}. Keep that layer float with a rule"
    if not causes:
        return ""
    op = max(causes, key=errors.__getitem__)
    return (
        f"The model is far from float: on the samples, its error is {error**0.5:.0%} of its "
        f"results' spread. The error arises at {op.layer!r}, {causes[op]}."
    )
