"""Fits each layer in turn to give the float model's result from the quantized model's input.

Only one layer's weights are in use at a time, and what was fitted is kept as integer codes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence, Set

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis import structure
from quantize.analysis.channels import weight_users
from quantize.calibration import gptq, lsq, regression
from quantize.calibration.patches import as_matrices, from_matrices, patches
from quantize.ir.expressions import Expr, sum_inputs
from quantize.ir.graph import closure
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.ir.tuning import CORRECTION, Tuning
from quantize.kernels import KERNELS, kernels_where
from quantize.kernels.table import ACTIVATIONS, compute
from quantize.simulation.lockstep import Lockstep

MAX_ROWS = 2**14
PATCH_VALUES = 2**21
# 8-bit weights add little error, so only the cheapest layers get GPTQ, up to this much work.
WORK_AT_8_BITS = 2**34
WORK_BESIDE_FLOATS = 2**39  # Where activations are float, the weights cause half the error or more.
SLIGHT = 1 / 8  # In levels of the output, whose own rounding is over twice that.
MAIN_SHARE = 0.9  # A use of shared weights with this share of their rows stands for all of them.
TABLE_DAMPING = 0.1  # Lookups read a tied table too, and nothing cancels the errors of their rows.
_RECTIFIERS = kernels_where(lambda kernel: kernel.rectifies)
_OPEN_SIZE = 64

Places = list[np.ndarray]  # Rows of each batch's output.


@dataclasses.dataclass
class _Change:
    """What was fitted for one set of weights, and holds for all their uses."""

    codes: np.ndarray | None = None
    scales: np.ndarray | None = None  # [blocks, 1, channels]
    bias: np.ndarray | None = None  # To be added.
    means: np.ndarray | None = None  # Of what each weight multiplies, if the bias is to follow.

    def weights(self) -> np.ndarray:
        assert self.codes is not None and self.scales is not None
        matrix = self.codes.reshape(1, -1, self.codes.shape[-1])
        return gptq.decoded(matrix, self.scales[None, :, 0]).reshape(self.codes.shape)


def is_lookup(op: Op) -> bool:
    return op.kernel == "EMBEDDING_LOOKUP"


def rows_of(op: Op) -> int:
    """Returns roughly at how many places a layer is applied."""
    return math.prod(size or _OPEN_SIZE for size in op.outputs[0].shape[:-1])


def unsigned_variables(program: Program) -> set[str]:
    """A correction could make a weight negative that a constraint keeps from that."""
    return {v.tensor for v in program.variables if v.constraint and (v.value >= 0).all()}


def leading_to(plan: Plan, ops: Iterable[Op]) -> set[Op]:
    """Returns the ops that must have run before these, for their results or the shapes of those."""
    producers = {y.name: op for y, op in plan.producers.items()}

    def before(op: Op) -> list[Op]:
        names = [name for expr in op.expressions for name in expr.tensors()]
        return [*plan.before(op), *(producers[name] for name in names if name in producers)]

    return closure((earlier for op in ops for earlier in before(op)), before)


class Refitter:
    """Runs the float model and the simulation side by side. The last batches are held out."""

    def __init__(
        self,
        plan: Plan,
        exact: Lockstep,
        simulated: Lockstep,
        fitted: int,
        kept: Set[str],
        unrun: Collection[Op] = (),
    ) -> None:
        """`fitted` counts the batches to fit. Weights made from a `kept` variable stay. The results
        of `unrun` ops are needed by nothing, so layers among them are only rounded."""
        self._plan, self._exact, self._simulated, self._fitted = plan, exact, simulated, fitted
        self._unrun = unrun
        self._random = np.random.default_rng(0)
        users = weight_users(plan).values()
        self._groups = [ops for ops in users if ops[0].weights.mode == "static"]
        self._users = {op: ops for ops in self._groups for op in ops}
        self._changes = {op: change for ops in self._groups for change in [_Change()] for op in ops}
        self._shapes: dict[Op, tuple[int, ...]] = {}
        self._worthwhile = self._choose_layers(kept)
        self._main = {op for ops in self._groups for op in _main_use(ops)}

    def _weights(self, op: Op) -> np.ndarray:
        return np.asarray(memoryview(self._exact.simulator.evaluate.once(op.inputs[1])))

    def _row_count(self, op: Op) -> int:
        inputs = math.prod(self._shapes[op][:-1])
        width = inputs * (op.tensors[0].shape[-1] or 1) // self._shapes[op][-2]
        return min(MAX_ROWS, max(PATCH_VALUES // width, 8 * inputs), 16 * PATCH_VALUES // width + 8)

    def _choose_layers(self, kept: Set[str]) -> set[Op]:
        """Returns the first use of each set of weights that is worth fitting."""
        costs = {}
        for ops in self._groups:
            first, weights = ops[0], self._weights(ops[0])
            self._shapes.update(dict.fromkeys(ops, weights.shape))
            inputs, outputs = math.prod(weights.shape[:-1]), weights.shape[-1]
            layers = [op for op in ops if not is_lookup(op)]
            is_alike = len({op.kernel for op in layers}) <= 1 == len({op.weights for op in ops})
            is_free = kept.isdisjoint(first.expressions[0].tensors()) and is_alike
            has_choice = inputs > 1 or not first.weights.per_channel
            if not (is_free and has_choice) or structure.is_clustered(weights):
                continue
            if first.weights.bits < 8:
                costs[first] = 0
            elif layers:
                rows = self._row_count(layers[0])
                costs[first] = rows * inputs * (inputs + 4 * outputs) + inputs**3
        order = sorted(costs, key=costs.__getitem__)
        totals = np.cumsum([costs[op] for op in order])
        limit = WORK_BESIDE_FLOATS if self._plan.settings.has_float_activations else WORK_AT_8_BITS
        return {op for op, total in zip(order, totals) if total <= limit}

    def run(self, tuning: Tuning) -> Plan:
        """Takes both models to their ends, and returns the plan with what was fitted."""
        self._fit_shared()
        with progress.bar("Fitting layers", len(self._plan.ops)) as advance:
            for op in self._plan.ops:
                if op in self._users:
                    self._run_layer(op)
                elif op not in self._unrun:
                    self._exact.run(op)
                    self._simulated.run(op)
                _release(op, self._exact, self._simulated)
                advance(1)
        return self._plan.replaced(
            {
                op: [new]
                for ops in self._groups
                for op, new in zip(ops, self._rewritten(ops, tuning))
            }
        )

    def _fit_shared(self) -> None:
        """Rounds weights with several uses for the float inputs of them all."""
        pooled = {
            op: layers
            for ops in self._groups
            if ops[0] in self._worthwhile and self._main.isdisjoint(ops)
            for layers in [[op for op in ops if not is_lookup(op)]]
            for op in layers
        }
        needed = leading_to(self._plan, pooled)
        found: dict[Op, list[np.ndarray]] = {}
        ahead = self._exact.fork()
        for op in self._plan.ops if pooled else ():
            if layers := pooled.get(op):
                x = ahead[op.tensors[0]]
                shapes = self._result_shapes(ahead, op)
                places = self._places(shapes, self._row_count(op) // len(layers) + 8)
                found[op] = self._patches(op, x, shapes, places)
                if op is layers[-1]:
                    rows = zip(*map(found.pop, layers))
                    self._fit(op, [np.concatenate(parts, 1) for parts in rows], None)
            if op in needed:
                ahead.run(op)
            _release(op, ahead)

    def _result_shapes(self, lockstep: Lockstep, op: Op) -> list[tuple[int, ...]]:
        if op.kernel == "FULLY_CONNECTED":
            return [(*x.shape[:-1], 1) for x in lockstep[op.tensors[0]]]
        return [y.shape for y in self._sums(lockstep, op, _Change())]

    def _run_layer(self, op: Op) -> None:
        change, users = self._changes[op], self._users[op]
        is_fitted = users[0] in self._worthwhile and op in self._main
        if is_fitted and is_lookup(op):
            self._fit_table(op)
        elif is_fitted and op in self._unrun:
            shapes = self._result_shapes(self._simulated, op)
            self._fit(op, self._inputs(op, shapes, self._places(shapes, self._row_count(op))), None)
        if op in self._unrun:
            return
        exact = self._sums(self._exact, op, _Change())
        _forget(self._exact)
        is_corrected = (
            op in self._main and not is_lookup(op) and all(0 not in y.shape for y in exact)
        )
        if is_corrected:
            shapes = [y.shape for y in exact]
            places = self._places(shapes, self._row_count(op))
            wanted = self._rows(exact, places)
            if is_fitted:
                self._fit(op, self._inputs(op, shapes, places), wanted)
        sums = self._sums(self._simulated, op, change)
        correction = np.float32(0)
        if is_corrected:
            errors = [(a - b)[None] for a, b in zip(wanted, self._rows(sums, places))]
            is_active = [rows[None] > 0 for rows in wanted] if self._is_rectified(op) else None
            correction = np.nan_to_num(regression.bias_correction(errors, is_active).ravel())
            if correction.any():
                change.bias = correction + (0 if change.bias is None else change.bias)
            if change.bias is not None and not self._is_worth_a_bias(op, change.bias):
                correction, change.bias = correction - change.bias, np.zeros_like(change.bias)
        (y,), activate = op.outputs, ACTIVATIONS.get(op.activation or "", lambda x: x)
        for simulator in self._exact.simulators():
            simulator.values[y.name] = activate(exact.pop(0))
        for simulator in self._simulated.simulators():
            simulator.values[y.name] = simulator.quantize(y, activate(sums.pop(0) + correction))

    def _is_rectified(self, op: Op) -> bool:
        """Says whether a layer's negative results count for little."""
        readers = {reader.kernel for reader in self._plan.after(op)}
        is_gated = readers == {"LOGISTIC", "MUL"} or (bool(readers) and readers <= _RECTIFIERS)
        return op.activation in _RECTIFIERS or is_gated

    def _is_worth_a_bias(self, op: Op, change: np.ndarray) -> bool:
        """A dense layer without a bias stores none, so a slight correction does not get it one."""
        simulator = self._simulated.simulator
        is_optional = (op.kernel, op.bits, op.weights.bits) == ("FULLY_CONNECTED", 8, 8)
        if not (is_optional and op.outputs[0].is_real) or np.any(simulator.evaluate(op.inputs[2])):
            return True
        limit = SLIGHT * float(simulator.grid(op.outputs[0]).scale)
        return np.sqrt(np.mean(change**2)) > limit

    @staticmethod
    def _sums(lockstep: Lockstep, op: Op, change: _Change) -> list[tf.Tensor]:
        """Returns a layer's results before its activation."""
        fitted = None if change.codes is None else tf.constant(change.weights())
        results = []
        for simulator in lockstep.simulators():
            operands = simulator.operands(op)
            if fitted is not None:
                operands[1] = fitted
            if change.bias is not None and not is_lookup(op):
                operands[2] += change.bias
            results += compute(op, operands, activate=False)
        return results

    def _fit_table(self, op: Op) -> None:
        table = self._weights(op)[None]
        _, scales = gptq.nearest(table, np.ones(table.shape[:2], np.float32), op.weights)
        self._changes[op].scales = scales[0, :, None]

    def _fit(self, op: Op, x: list[np.ndarray], y: list[np.ndarray] | None) -> None:
        """`y` has the float model's results at the rows of `x`."""
        groups, change, users = len(x[0]), self._changes[op], self._users[op]
        plain = np.asarray(memoryview(self._simulated.simulator.weights(op).values))
        plain = regression.judged(as_matrices(plain, groups))
        if op in self._unrun:
            _forget(self._simulated)
        source = self._weights(op)
        weights = as_matrices(source, groups)
        is_table, errors = any(map(is_lookup, users)), None
        if y is not None and not is_table:
            bias = np.asarray(self._exact.simulator.evaluate(op.inputs[2]))
            errors = [
                as_matrices(b - bias, groups) - gptq.product(a, weights) for a, b in zip(x, y)
            ]
        # In an integer file, a layer that has no bias would have to store one for each use.
        moves_bias = y is not None or op.activations.mode != "static"
        fit = regression.fit_weights(
            op.weights,
            weights,
            plain,
            x,
            errors,
            moves_bias=moves_bias,
            damping=TABLE_DAMPING if is_table else regression.DAMPING,
        )
        if fit is None:
            return
        change.codes = from_matrices(fit.codes, source.shape)
        change.scales = from_matrices(fit.scales, (-1, 1, source.shape[-1]))
        change.bias = fit.bias_change.ravel() if moves_bias else None
        if errors is not None and op.weights.bits < 8 and len(users) == 1:
            # With one group, all channels read the same inputs.
            outputs = 1 if groups == 1 else source.shape[-1] // groups
            means = np.repeat(x[0].mean(1)[:, :, None], outputs, 2)
            change.means = from_matrices(means, (*source.shape[:-1], -1))

    def _places(self, shapes: Sequence[Sequence[int]], count: int) -> Places:
        sizes = [math.prod(shape[:-1]) for shape in shapes]
        share = count / max(sum(sizes[: self._fitted]), 1)
        return [
            np.sort(self._random.choice(size, min(size, math.ceil(share * size)), False))
            for size in sizes
        ]

    def _split(self, parts: list[np.ndarray], axis: int) -> list[np.ndarray]:
        return [np.concatenate(p, axis) for p in (parts[: self._fitted], parts[self._fitted :])]

    def _rows(self, y: Sequence[tf.Tensor], places: Places) -> list[np.ndarray]:
        arrays = (np.asarray(memoryview(part)) for part in y)
        return self._split([a.reshape(-1, a.shape[-1])[rows] for a, rows in zip(arrays, places)], 0)

    def _inputs(self, op: Op, shapes: Sequence[Sequence[int]], places: Places) -> list[np.ndarray]:
        return self._patches(op, self._simulated[op.tensors[0]], shapes, places)

    def _patches(
        self, op: Op, x: Sequence[np.ndarray], shapes: Sequence[Sequence[int]], places: Places
    ) -> list[np.ndarray]:
        parts = [
            patches(op, a, self._shapes[op], tuple(y), p) for a, y, p in zip(x, shapes, places)
        ]
        return self._split(parts, 1)

    def _rewritten(self, ops: Sequence[Op], tuning: Tuning) -> list[Op]:
        """Returns the uses of one set of weights, reading what was fitted from new variables."""
        first, change = ops[0], self._changes[ops[0]]
        weights, clip_ratio, bias = first.inputs[1], first.clip_ratio, change.bias
        if change.scales is not None:
            latent = source = self._weights(first)
            if change.codes is not None:
                latent = lsq.latent_weights(first.weights, change.codes, change.scales, source)
            if change.means is not None:
                ops = [lsq.centred(first, source, change.means, tuning)]
                # The simulator adds this part itself.
                bias = bias - sum_inputs(change.means * (latent - change.weights())).numpy()
            clip_ratio = tuning.reach(first, lsq.clip_ratio(first.weights, latent, change.scales))
            if change.codes is not None:
                latent -= source
                weights, change.codes = tuning.add(CORRECTION, latent) + weights, None
        shift: Expr | None = None if bias is None else tuning.add(CORRECTION, bias)

        def rewritten(op: Op) -> Op:
            x, _, *rest = op.inputs
            if shift is not None and rest:
                rest[0] = shift + rest[0]
            return op.replace(inputs=(x, weights, *rest), clip_ratio=clip_ratio or op.clip_ratio)

        return list(map(rewritten, ops))


def _main_use(ops: Sequence[Op]) -> list[Op]:
    """Returns the use that stands for all, if there is one: a prompt's, beside a single token's."""
    layers = [op for op in ops if not is_lookup(op)] or ops[:1]
    largest = max(layers, key=rows_of)
    return [largest] if rows_of(largest) >= MAIN_SHARE * sum(map(rows_of, layers)) else []


def _release(op: Op, *locksteps: Lockstep) -> None:
    for lockstep in locksteps:
        lockstep.release(op)
        if KERNELS[op.kernel].weights:
            _forget(lockstep)


def _forget(lockstep: Lockstep) -> None:
    for simulator in lockstep.simulators():
        simulator.forget()
