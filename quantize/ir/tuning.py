"""The variables through which calibration changes a plan. The source's own stay as they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantize.ir.expressions import Expr, call, named
from quantize.ir.ops import Op
from quantize.ir.program import Variable

_PREFIX = "tuning/"
CORRECTION = "correction"  # The role of what is added to weights and biases to offset rounding.
# A scale moves all of a channel's weights across levels at once, so it must learn slowly.
_REACH_PACE = 0.1


class Tuning:
    """Collects new variables, next to the values of the program's."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self.variables: list[Variable] = []

    def add(self, role: str, value: Any, trainable: bool = False) -> Expr:
        name = f"{_PREFIX}{len(self.variables)}/{role}"
        self.values[name] = np.asarray(value, np.float32)
        self.variables.append(Variable(name, name, self.values[name], trainable))
        return named(name)

    def reach(self, op: Op, share: np.ndarray) -> Expr:
        """Returns a `Op.clip_ratio`. Under 8 bits it is worth learning, as a logarithm."""
        if op.weights.bits == 8:
            return self.add("reach", share)
        logarithm = self.add("log_reach", np.log(share) / _REACH_PACE, trainable=True)
        return call("Exp", logarithm * _REACH_PACE)


def untuned(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with which a plan, run in float, computes what its source does."""
    return {
        name: np.zeros_like(value)
        if name.startswith(_PREFIX) and name.endswith(CORRECTION)
        else value
        for name, value in values.items()
    }
