"""Takes the zero point from operands that a target multiplies wrongly, or slowly, with one."""

from __future__ import annotations

import dataclasses

from quantize.ir.builder import Rewrite
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan, Range
from quantize.targets import TARGETS


def with_symmetric_operands(plan: Plan) -> Plan:
    """Ranges that a model was trained with are kept, and raise the file's least runtime version."""
    if plan.settings.in_place or any(op.kernel == "FAKE_QUANT" for op in plan.ops):
        return plan
    slots = TARGETS[plan.settings.target].symmetric_operands
    ranges, numbers = list(plan.ranges), dict(plan.range_numbers)
    replacements: dict[Op, list[Op]] = {}
    for op in plan.ops:
        if op.kernel not in slots or op.bits != 8:
            continue
        x = op.inputs[slots[op.kernel]]
        if not isinstance(x, Tensor) or x.name not in numbers:
            continue
        old = ranges[numbers[x.name]]
        if not old.fixed:
            ranges[numbers[x.name]] = Range(old.name, old.bits, symmetric=True)
        elif old.fixed[1]:
            b = Rewrite(op, "symmetric")
            copy = b.emit("QUANTIZE", x)
            numbers[copy.name] = len(ranges)
            ranges.append(Range(copy.name, old.bits, symmetric=True))
            replacements[op] = [*b.ops, op.renamed({x: copy})]
    return dataclasses.replace(
        plan.replaced(replacements), ranges=tuple(ranges), range_numbers=numbers
    )
