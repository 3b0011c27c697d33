"""Finds, by trial, the ops whose 8-bit grids wreck a model's results, and gives those 16 bits."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from quantize import progress
from quantize.analysis import observation
from quantize.analysis.masks import Extremes
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS, RangeRule
from quantize.passes import scale_limits
from quantize.passes.precision import causes, wide_forms
from quantize.passes.precision.damage import WRECKED, Damage
from quantize.passes.precision.probing import Probe
from quantize.settings import Settings

# Errors, as shares of a result's variance.
MENDED = 0.002  # 27 dB, as in an ordinary model at 8 bits. No width is spent to get below it.
LOST = 0.03  # 15 dB. What stays above it gets a warning.
# Estimated seconds, which set the number of trials: for them all, and to plan and start an op.
SEARCH_SECONDS, STEP_SECONDS = 40.0, 4e-4
TRIALS = 16, 160
# The outcome is checked on this many times the samples, and then at most so many of its parts.
RECHECK, RECHECKED_PARTS = 4, 6


class Widened(NamedTuple):
    """What gets 16 bits because 8 were measured to wreck the results."""

    ops: frozenset[Op] = frozenset()
    ports: frozenset[Tensor] = frozenset()  # Inputs and outputs.
    warning: str = ""  # Why they are wrecked all the same.


Planner = Callable[[LoweredGraph, Extremes, Widened], Plan]
# What can be widened: an op, one of the model's inputs and outputs, or weights.
Unit = Op | Tensor | Expr


def widen(damage: Damage, planner: Planner, settings: Settings) -> tuple[LoweredGraph, Widened]:
    """Widens everything, then narrows again all that the results can spare."""
    search = _Search(damage, planner, settings)
    everything = frozenset(search.units)
    widest = search.errors(damage.probe, everything)
    is_helped = damage.is_wrecked & (2 * widest < damage.errors)
    lowered, widened, errors = damage.seen.lowered, Widened(), damage.errors
    if is_helped.any():
        wide = search.narrowest(is_helped, widest)
        (lowered, widened), errors = search.applied(wide), search.errors(damage.probe, wide)
    left = errors * damage.is_wrecked
    if left.max() > LOST:
        lost = damage.probe.tensors[left.argmax()]
        warning = causes.describe(damage.probe, *search.planned(everything), lost, left.max())
        widened = widened._replace(warning=warning)
    return lowered, widened


def _goals(errors: np.ndarray) -> np.ndarray:
    """Lets errors double, but gives little away once they are wrecking."""
    return np.clip(2 * errors, MENDED, np.maximum(WRECKED, 1.25 * errors))


class _Search:
    def __init__(self, damage: Damage, planner: Planner, settings: Settings) -> None:
        self._damage, self._planner = damage, planner
        seen, samples = damage.seen, damage.samples
        lowered = self._lowered = seen.lowered
        self._evaluate = observation.evaluator(seen.executor, samples)
        self._forms = wide_forms.wide_forms(lowered, seen.extremes, settings)
        self._splits = {
            op: wide_forms.split_weights(op, self._evaluate(op.expressions[0]).numpy())
            for op in lowered.ops
            if op in damage.delicate and _has_usual_weights(op, settings)
        }
        self._extremes = seen.extremes
        if forms := self._forms | self._splits:
            parts = observation.observe_again(seen, lowered.replaced(forms), samples)
            parts.executor.forget_weights()
            self._extremes = parts.extremes | seen.extremes

        ops = [s for s in lowered.ops if KERNELS[s.kernel].rule is not RangeRule.FOLLOWS]
        # No trial sees what a comparison makes of the values that it reads, so it stays wide.
        deciders = set(itertools.compress(damage.probe.tensors, damage.is_wrecked))
        kept = {s for s in ops if not s.outputs[0].is_real and deciders & set(s.tensors)}
        coarseness = causes.coarseness(damage.probe, seen.extremes)

        def suspicion(op: Op) -> int:
            worst = max(coarseness.get(t.name, 0.0) for t in (*op.tensors, *op.outputs))
            return int(np.log10(np.clip(10 * worst / MENDED, 1, 1e3)))

        # Ops that would fail together come together, so that one trial can clear many others.
        ops = [s for s in ops if s not in kept and any(t.is_real for t in (*s.tensors, *s.outputs))]
        self._groups: list[list[Unit]] = [
            [t for t in dict.fromkeys((*lowered.inputs, *lowered.outputs)) if t.is_real],
            list(dict.fromkeys(op.expressions[0] for op in self._splits)),
        ]
        self._groups += [[*g] for _, g in itertools.groupby(sorted(ops, key=suspicion), suspicion)]
        self.units = [*itertools.chain(*self._groups), *kept]

    def _cost(self, unit: Unit) -> float:
        """Estimates the work, or the stored bytes, that narrowing saves."""
        if not isinstance(unit, Op):
            return math.inf  # The user's program sees the types, and weights are stored twice.
        values = sum(self._damage.seen.sizes.get(y.name, 0) for y in unit.outputs)
        if KERNELS[unit.kernel].weights:
            return values * (1 + math.prod(self._evaluate(unit.expressions[0]).shape[:-1]) / 32)
        if unit.kernel in ("GATHER", "GATHER_ND", "BATCH_MATMUL"):
            return values + sum(math.prod(self._evaluate(e).shape) for e in unit.expressions)
        return values

    def applied(self, wide: Collection[Unit]) -> tuple[LoweredGraph, Widened]:
        lowered = self._lowered
        forms = {op: form for op, form in self._forms.items() if op in wide}
        forms |= {op: form for op, form in self._splits.items() if op.inputs[1] in wide}
        ops = frozenset(part for s in lowered.ops if s in wide for part in forms.get(s, [s]))
        ports = frozenset(t for t in (*lowered.inputs, *lowered.outputs) if t in wide)
        return lowered.replaced(forms), Widened(ops, ports)

    def planned(self, wide: Collection[Unit]) -> tuple[Plan, np.ndarray]:
        lowered, widened = self.applied(wide)
        plan = self._planner(lowered, self._extremes, widened)
        bounds = observation.bounds_of(plan, self._extremes)
        return plan, scale_limits.within_limits(plan, bounds, self._evaluate, scale_limits.MARGIN)

    def errors(self, probe: Probe, wide: Collection[Unit]) -> np.ndarray:
        return probe.errors(*self.planned(wide)).harm

    def narrowest(self, is_helped: np.ndarray, widest: np.ndarray) -> frozenset[Unit]:
        damage = self._damage
        others = np.maximum(widest, damage.errors)
        choices = self._narrowing(_goals(np.where(is_helped, widest, others)))
        if damage.count == len(damage.samples):
            return choices[-1]
        # Many trials on few samples favour a choice that was lucky on them.
        probe = damage.probe.with_count(RECHECK * damage.count)
        goals = np.where(is_helped, 1.5 * _goals(self.errors(probe, choices[0])), np.inf)

        def fails(wide: frozenset[Unit]) -> bool:
            return bool((self.errors(probe, wide) > goals).any())

        if not fails(choices[-1]):
            return choices[-1]
        wide = choices[0]
        for before, after in itertools.pairwise(choices[: RECHECKED_PARTS + 1]):
            wide = wide if fails(rest := wide - (before - after)) else rest
        return wide

    def _narrowing(self, goals: np.ndarray) -> list[frozenset[Unit]]:
        """Returns ever smaller choices that meet the goals. It tries the costliest group first,
        and halves one that fails. What no trial reaches stays wide."""
        damage, choices = self._damage, [frozenset(self.units)]
        seconds = 2 * damage.count * damage.seconds + STEP_SECONDS * len(self._lowered.ops)
        trials = int(np.clip(SEARCH_SECONDS / seconds, *TRIALS))
        costs = {unit: self._cost(unit) for unit in self.units}
        queue: list[tuple[float, int, list[Unit]]] = []
        turns = itertools.count()

        def offer(*groups: list[Unit]) -> None:
            for group in filter(None, groups):
                heapq.heappush(queue, (-sum(costs[unit] for unit in group), next(turns), group))

        offer(*self._groups)
        with progress.bar("Choosing widths", trials) as advance:
            while queue and trials:
                group = heapq.heappop(queue)[-1]
                rest = choices[-1].difference(group)
                if (self.errors(damage.probe, rest) <= goals).all():
                    choices.append(rest)
                elif len(group) > 1:
                    totals = np.cumsum([min(costs[unit], 1e18) + 1 for unit in group])
                    half = np.abs(totals[:-1] - totals[-1] / 2).argmin() + 1
                    offer(group[:half], group[half:])
                trials -= 1
                advance(1)
        return choices


def _has_usual_weights(op: Op, settings: Settings) -> bool:
    rule = settings.rule_for(*op.nodes)
    is_ruled = rule.weight_bits or rule.per_channel is not None or rule.activation_bits == 8
    return settings.weight_bits == 8 and settings.per_channel and not is_ruled
