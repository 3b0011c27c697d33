"""GPTQ and bias correction for files whose activations stay float."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from quantize.analysis.channels import weight_users
from quantize.calibration.reconstruction import Refitter, is_lookup, leading_to, unsigned_variables
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.passes.compilation import Compilation
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import Feed, Lockstep, split_feeds

# Rows, such as tokens or pixels, that the typical layer should see.
ROWS_AT_8_BITS = 2**11
NARROW_ROWS = 2**13
MIN_SAMPLES = 10
HELD_VALUES = 2**26  # Of one tensor, over all the samples that are fitted.
HELD_OUT = 0.15
# A last layer with more outputs than this scores a vocabulary, and its results are not computed.
MANY_OUTPUTS = 4096


def layers_of(plan: Plan) -> list[Op]:
    """Returns the ops that multiply by integer weights."""
    ops = (op for users in weight_users(plan).values() for op in users)
    return [op for op in ops if op.weights.mode == "static" and not is_lookup(op)]


def layer_inputs(c: Compilation, feeds: list[Feed]) -> Iterator[tuple[Op, list[np.ndarray]]]:
    """Runs the float model with one layer's weights at a time, and yields each layer's input."""
    layers = set(layers_of(c.plan))
    lockstep, needed = Lockstep(c.executor(), feeds), leading_to(c.plan, layers)
    for op in c.plan.ops:
        if op in layers:
            yield op, lockstep[op.tensors[0]]
        if op in needed:
            lockstep.run(op)
        lockstep.release(op)
        lockstep.simulator.forget()


def sample_count(c: Compilation, rows: int) -> int:
    """Returns how many samples give that many rows, as far as memory allows."""
    feeds, _ = split_feeds(c.executor(), c.samples, 1, 0)
    batch = c.program.batch_size or 1
    seen: dict[object, tuple[float, float]] = {}
    largest = 1.0
    for op, (x,) in layer_inputs(c, feeds):
        largest = max(largest, x.size / batch)
        width = x.shape[-1] * min(op.outputs[0].shape[-1] or 1, MANY_OUTPUTS)
        found = max(x.size / x.shape[-1], 1) / batch, 1 if "DEPTHWISE" in op.kernel else width
        seen[op.inputs[1]] = max(seen.get(op.inputs[1], found), found)
    counts, sizes = np.transpose(list(seen.values()) or [(rows, 1)])
    typical = math.exp(np.average(np.log(counts), weights=sizes))
    return int(min(len(c.samples), max(rows / typical, MIN_SAMPLES), HELD_VALUES / largest + 2))


def fit_weights(c: Compilation) -> Plan:
    plan, exact = c.plan, c.executor()
    weighted = [
        op for ops in weight_users(plan).values() for op in ops if op.weights.mode == "static"
    ]
    if not weighted:
        return plan
    is_narrow = any(op.weights.bits < 8 for op in weighted)
    count = sample_count(c, NARROW_ROWS if is_narrow else ROWS_AT_8_BITS)
    fitted, held = split_feeds(exact, c.samples, count, HELD_OUT)
    if not held:
        return plan
    slim = {op for op in layers_of(plan) if (op.outputs[0].shape[-1] or 1) <= MANY_OUTPUTS}
    unrun = set(plan.ops) - leading_to(plan, weighted) - slim
    simulated = Executor(c.program, plan, c.tuning.values, c.bounds)
    teacher, student = (Lockstep(executor, fitted + held) for executor in (exact, simulated))
    kept = unsigned_variables(c.program)
    return Refitter(plan, teacher, student, len(fitted), kept, unrun).run(c.tuning)
