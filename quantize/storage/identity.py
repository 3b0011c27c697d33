"""Tells whether variables that were saved under one plan give the same function under another."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from quantize.ir.expressions import Expr
from quantize.ir.ops import Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Variable


def outline(plan: Plan, variables: Sequence[Variable]) -> list[Any]:
    """Returns all that a plan computes with, less the names: Keras numbers its layers anew each
    time that a model is built."""
    numbers: dict[Hashable, int] = {variable.tensor: i for i, variable in enumerate(variables)}
    found: list[Any] = [variable.value.shape for variable in variables]

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            return number(item.name), item.dtype, plan.range_numbers.get(item.name)
        if isinstance(item, Expr):
            if item not in numbers:
                payload = number(item.payload) if item.op == "tensor" else repr(item.payload)
                found.append((item.op, plain(item.args), payload))
            return number(item)
        return list(map(plain, item)) if isinstance(item, tuple | list) else item

    for op in plan.ops:
        fields = [getattr(op, f.name) for f in dataclasses.fields(op) if f.name != "nodes"]
        # An island's attrs hold its nodes, under their names.
        attrs = [] if op.kernel == "FLOAT" else sorted(op.attrs.items())
        found.append(plain([attrs if field is op.attrs else field for field in fields]))
    found += [dataclasses.replace(each, name="") for each in plan.ranges]
    return [*found, plain(plan.inputs), plain(plan.outputs), plan.settings.target]
