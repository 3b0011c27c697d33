"""Says where in a model its error comes from."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from quantize.analysis.masks import Extremes
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.passes.precision.probing import Probe, Visitor

KEPT_VALUES = 2**14


def _keeper(found: dict[str, np.ndarray]) -> Visitor:
    """Keeps some [rows, channels] values of each real tensor, the same ones in every run."""

    def keep(tensor: Tensor, value: tf.Tensor) -> None:
        if tensor.is_real and (array := np.atleast_1d(value)).size:
            rows = array.reshape(-1, array.shape[-1] if array.size > array.shape[-1] else 1)
            chosen = np.random.default_rng(0).permutation(len(rows))
            found.setdefault(tensor.name, rows[chosen[: KEPT_VALUES // rows.shape[1] + 8]])

    return keep


def _typical_variance(rows: np.ndarray) -> float:
    """The median is that of the many channels, whatever a few outliers do."""
    variances = rows.var(0, dtype=np.float64)
    return float(np.median(variances[variances > 0])) if variances.any() else np.inf


def coarseness(probe: Probe, extremes: Extremes) -> dict[str, float]:
    """Returns each tensor's error from rounding to 8 bits, as a share of its variance."""
    exact: dict[str, np.ndarray] = {}
    probe.run_in_float(_keeper(exact))
    return {
        name: ((high - low) / 255) ** 2 / 12 / _typical_variance(exact[name].clip(low, high))
        for name, (low, high) in extremes.items()
        if name in exact
    }


def describe(probe: Probe, plan: Plan, bounds: np.ndarray, result: Tensor, error: float) -> str:
    """Names the op of the widest plan at which the error grows the most, and what would help."""
    exact: dict[str, np.ndarray] = {}
    given: dict[str, np.ndarray] = {}
    probe.run_in_float(_keeper(exact), plan)
    probe.errors(plan, bounds, _keeper(given))

    def share(tensor: Tensor) -> float:
        wanted, actual = exact.get(tensor.name), given.get(tensor.name)
        if wanted is None or actual is None or wanted.shape != actual.shape:
            return 0.0
        wanted = wanted.clip(*bounds[plan.range_numbers[tensor.name]])
        return min(float(np.mean((wanted - actual) ** 2)) / _typical_variance(wanted), error)

    def growth(op: Op) -> float:
        inherited = (share(x) for x in op.tensors if x not in plan.inputs)
        return max(map(share, op.outputs)) - max(inherited, default=0.0)

    op = max(plan.ops, key=growth)
    if op.kernel == "QUANTIZE":  # It converts for a reader.
        op = next((s for s in plan.ops if op.outputs[0] in s.tensors), op)
    numbers = [plan.range_numbers[t.name] for t in (*op.tensors, *op.outputs) if t.is_real]
    settings, rule = plan.settings, plan.settings.rule_for(*op.nodes)
    remedy = "keep that layer float with a rule"
    if op.bits == 8 and rule.activation_bits == 8:
        cause, remedy = f"which the rule {rule.pattern!r} keeps at 8 bits", "change that rule"
    elif 16 not in KERNELS[op.kernel].widths(settings.target):
        cause = f"as {settings.target} has no 16-bit {op.kernel}"
    else:
        peak = np.abs(bounds[numbers]).max(initial=0)
        cause = f"whose values reach about {peak:.2g} and need more than 16 bits"
        remedy = (
            "shift or scale those values outside the model and cut it there with `inputs` or "
            f"`outputs`, or {remedy}"
        )
    return (
        f"{result.name!r} is far from float: on the samples, its error is {error**0.5:.0%} of its "
        f"spread. The error arises at or just before {op.layer!r}, {cause}. To mend it, {remedy}."
    )
