"""Fits each layer in turn to give the float model's result from the integer model's input."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence, Set

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis.channels import weight_users
from quantize.calibration import lsq, regression
from quantize.calibration.patches import as_matrices, from_matrices, patches
from quantize.ir.expressions import sum_inputs
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.ir.tuning import CORRECTION, Tuning
from quantize.kernels import kernels_where
from quantize.kernels.table import ACTIVATIONS, compute
from quantize.simulation.lockstep import Lockstep

MAX_ROWS = 2**14
PATCH_VALUES = 2**21
MAX_INPUTS = 4608  # For error feedback, whose cost grows with the cube of a layer's inputs.
# 8-bit weights add little error, so only the cheapest layers get it, up to this much work.
WORK_AT_8_BITS = 2**34
SLIGHT = 1 / 8  # In steps of the output, whose own rounding is over twice that.
_RECTIFIERS = kernels_where(lambda kernel: kernel.rectifies)

Places = list[np.ndarray]  # Rows of each batch's output.


@dataclasses.dataclass
class _Change:
    weights: np.ndarray | None = None  # On their grid.
    scales: np.ndarray | None = None
    bias: np.ndarray | None = None  # To be added.
    means: np.ndarray | None = None  # Of what each weight multiplies, if the bias is to follow.


class Refitter:
    """Runs the float model and the simulation side by side. The last batches are held out."""

    def __init__(
        self, plan: Plan, exact: Lockstep, simulated: Lockstep, fitted: int, kept: Set[str]
    ) -> None:
        """`fitted` counts the batches to fit. Weights made from a `kept` variable stay."""
        self._plan, self._exact, self._simulated, self._fitted = plan, exact, simulated, fitted
        self._random = np.random.default_rng(0)
        self._changes: dict[Op, _Change] = {}
        self._users = {s: ops for ops in weight_users(plan).values() for s in ops}
        self._readers = plan.readers
        self._worthwhile = self._choose_layers(kept)

    def _weights(self, op: Op) -> np.ndarray:
        return np.asarray(self._exact.simulator.evaluate(op.inputs[1]))

    def _row_count(self, op: Op) -> int:
        inputs = math.prod(self._weights(op).shape[:-1])
        width = inputs * (op.tensors[0].shape[-1] or 1) // self._weights(op).shape[-2]
        return min(MAX_ROWS, max(PATCH_VALUES // width, 8 * inputs), 16 * PATCH_VALUES // width + 8)

    def _choose_layers(self, kept: Set[str]) -> set[Op]:
        costs = {}
        for op in (s for s, users in self._users.items() if s is users[0]):
            *window, outputs = self._weights(op).shape
            inputs = math.prod(window)
            is_kept = not kept.isdisjoint(op.expressions[0].tensors())
            if (inputs > 1 or not op.weights.per_channel) and not is_kept:
                work = self._row_count(op) * inputs * (inputs + 4 * outputs) + inputs**3
                costs[op] = work if op.weights.bits == 8 else 0
        order = sorted(costs, key=costs.__getitem__)
        totals = np.cumsum([costs[op] for op in order])
        return {op for op, total in zip(order, totals) if total <= WORK_AT_8_BITS}

    def run(self, tuning: Tuning) -> Plan:
        """Takes both models to their ends, and returns the plan with what was fitted."""
        self._fit_shared()
        with progress.bar("Fitting layers", len(self._plan.ops)) as advance:
            for op in self._plan.ops:
                if op in self._users:
                    self._run_layer(op)
                else:
                    self._exact.run(op)
                    self._simulated.run(op)
                advance(1)
        return self._rewritten(tuning)

    def _fit_shared(self) -> None:
        """Rounds weights with several uses for the float inputs of them all."""
        found: dict[Op, list[list[np.ndarray]]] = {
            s: [] for s in self._plan.ops if s in self._worthwhile and len(self._users[s]) > 1
        }
        ahead = self._exact.fork()
        for op in self._plan.ops if found else ():
            users = self._users.get(op, [op])
            x = ahead[op.tensors[0]] if users[0] in found else None
            y = [np.asarray(simulator.run(op)[0]) for simulator in ahead.simulators()]
            if x is not None:
                places = self._places(y, self._row_count(op) // len(users) + 8)
                found[users[0]].append(self._patches(op, x, y, places))
            ahead.release(op)
        for first, pairs in found.items():
            users = self._users[first]
            if len({(op.kernel, op.weights.bits, op.weights.per_channel) for op in users}) == 1:
                x = [np.concatenate(parts, 1) for parts in zip(*pairs)]
                self._changes.update(dict.fromkeys(users, self._fit(first, x, None)))

    def _run_layer(self, op: Op) -> None:
        (y,), is_alone = op.outputs, len(self._users[op]) == 1
        activate = ACTIVATIONS.get(op.activation or "", lambda x: x)
        exact = self._sums(self._exact, op, _Change())
        if is_alone and all(part.size for part in exact):
            places = self._places(exact, self._row_count(op))
            wanted = self._rows(exact, places)
        else:
            is_alone = False
        change = self._changes.setdefault(op, _Change())
        if is_alone and op in self._worthwhile:
            x = self._patches(op, self._simulated[op.tensors[0]], exact, places)
            bias = np.asarray(self._exact.simulator.evaluate(op.inputs[2]))
            targets = [as_matrices(rows - bias, len(x[0])) for rows in wanted]
            change = self._changes[op] = self._fit(op, x, targets)
        sums = self._sums(self._simulated, op, change)
        correction = np.float32(0)
        if is_alone:
            errors = [(a - b)[None] for a, b in zip(wanted, self._rows(sums, places))]
            is_active = [rows[None] > 0 for rows in wanted] if self._is_rectified(op) else None
            correction = np.nan_to_num(regression.bias_correction(errors, is_active).ravel())
            if correction.any():
                change.bias = correction + (0 if change.bias is None else change.bias)
        if change.bias is not None and not self._is_worth_a_bias(op, change.bias):
            correction, change.bias = correction - change.bias, np.zeros_like(change.bias)
        for simulator in self._exact.simulators():
            simulator.values[y.name] = activate(tf.convert_to_tensor(exact.pop(0)))
        for simulator in self._simulated.simulators():
            simulator.values[y.name] = simulator.quantize(y, activate(sums.pop(0) + correction))
        self._exact.release(op)
        self._simulated.release(op)

    def _is_rectified(self, op: Op) -> bool:
        """Says whether a layer's negative results count for little."""
        readers = {reader.kernel for reader in self._readers.get(op.outputs[0], ())}
        is_gated = readers == {"LOGISTIC", "MUL"} or (bool(readers) and readers <= _RECTIFIERS)
        return op.activation in _RECTIFIERS or is_gated

    def _is_worth_a_bias(self, op: Op, change: np.ndarray) -> bool:
        """A dense layer without a bias stores none, so a slight correction does not get it one."""
        simulator = self._simulated.simulator
        is_optional = (op.kernel, op.bits, op.weights.bits) == ("FULLY_CONNECTED", 8, 8)
        if not is_optional or np.any(simulator.evaluate(op.inputs[2])):
            return True
        limit = SLIGHT * float(simulator.grid(op.outputs[0]).scale)
        return np.sqrt(np.mean(change**2)) > limit

    @staticmethod
    def _sums(lockstep: Lockstep, op: Op, change: _Change) -> list[np.ndarray]:
        """Returns a layer's results before its activation."""
        results = []
        for simulator in lockstep.simulators():
            x, weights, bias, *rest = simulator.operands(op)
            weights = weights if change.weights is None else tf.constant(change.weights)
            bias = bias if change.bias is None else bias + change.bias
            results.append(np.asarray(compute(op, [x, weights, bias, *rest], activate=False)[0]))
        return results

    def _fit(self, op: Op, x: list[np.ndarray], y: list[np.ndarray] | None) -> _Change:
        weights, groups = self._weights(op), len(x[0])
        plain = np.asarray(self._simulated.simulator.weights(op).values)
        matrices = as_matrices(weights, groups), as_matrices(plain, groups)
        fit = regression.fit_weights(op, *matrices, x, y, x[0].shape[2] <= MAX_INPUTS)
        if fit is None:
            return _Change()
        bias = None if y is None else fit.bias_change.ravel()
        change = _Change(from_matrices(fit.weights, weights.shape), fit.scales.ravel(), bias)
        if y is not None and op.weights.bits < 8:
            # With one group, all channels read the same inputs.
            outputs = 1 if groups == 1 else weights.shape[-1] // groups
            means = np.repeat(x[0].mean(1)[:, :, None], outputs, 2)
            change.means = from_matrices(means, (*weights.shape[:-1], -1))
        return change

    def _places(self, y: Sequence[np.ndarray], count: int) -> Places:
        sizes = [part.size // part.shape[-1] for part in y]
        share = count / sum(sizes[: self._fitted])
        return [
            np.sort(self._random.choice(size, min(size, math.ceil(share * size)), False))
            for size in sizes
        ]

    def _split(self, parts: list[np.ndarray], axis: int) -> list[np.ndarray]:
        return [np.concatenate(p, axis) for p in (parts[: self._fitted], parts[self._fitted :])]

    def _rows(self, y: Sequence[np.ndarray], places: Places) -> list[np.ndarray]:
        return self._split([a.reshape(-1, a.shape[-1])[rows] for a, rows in zip(y, places)], 0)

    def _patches(
        self, op: Op, x: Sequence[np.ndarray], y: Sequence[np.ndarray], places: Places
    ) -> list[np.ndarray]:
        shape = self._weights(op).shape
        parts = [patches(op, a, shape, b.shape, rows) for a, b, rows in zip(x, y, places)]
        return self._split(parts, 1)

    def _rewritten(self, tuning: Tuning) -> Plan:
        ops, shared = [], {}
        for op in self._plan.ops:
            change = self._changes.get(op, _Change())
            correction = change.bias
            if change.weights is not None and change.scales is not None:
                source = self._weights(op)
                floats = lsq.latent_weights(op, change.weights, change.scales, source)
                if change.means is not None:
                    op = lsq.centred(op, source, change.means, tuning)
                    # The simulator adds this part itself.
                    rounding = sum_inputs(change.means * (floats - change.weights)).numpy()
                    correction = (0 if correction is None else correction) - rounding
                if id(change) not in shared:
                    offset = tuning.add(CORRECTION, floats - source)
                    reach = tuning.reach(op, lsq.reach(op, floats, change.scales))
                    shared[id(change)] = offset, reach
                offset, reach = shared[id(change)]
                x, weights, *rest = op.inputs
                op = op.replace(inputs=(x, offset + weights, *rest), clip_ratio=reach)
            if correction is not None:
                x, weights, bias, *rest = op.inputs
                bias = tuning.add(CORRECTION, correction) + bias
                op = op.replace(inputs=(x, weights, bias, *rest))
            ops.append(op)
        return dataclasses.replace(self._plan, ops=tuple(ops))
