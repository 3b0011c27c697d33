"""The precision solver: gives 16 bits to the ops where they remove the most error for their time.

Rounding a tensor to 8 bits adds an error, which the sensitivity prices. An op at 16 bits, and each
conversion between widths, adds time. For a given rate of exchange, the best choice is a minimum
cut. A sweep over rates gives nested candidates, and simulation decides between the promising ones.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantize import progress
from quantize.analysis import latency, observation
from quantize.analysis.sensitivity import rounds
from quantize.calibration import ranges
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS, RangeRule
from quantize.passes.compilation import Compilation, Pass
from quantize.passes.planning import make_plan
from quantize.passes.precision import causes, priors, wide_forms
from quantize.passes.precision.min_cut import Labelling

# Prices in the penalty, where 0.7 is a doubling of the time. With the first, a model over 27 dB
# stays in int8, which every accelerator takes. With the second, an input or output becomes int16,
# which the user's program must handle, only to lift a model from under about 20 dB.
_LEAVING_INT8, _WIDE_PORT = 0.3, 0.6
_RATES = np.geomspace(3, 3e4, 25)  # Of time, as a share of the 8-bit model's, for an error of 1.
_MOST_TRIALS = 6
# Trials err more than the estimate where rounding is biased, and bias correction and clipping take
# this share of that away: 0.9 on the pretrained MobileNetV3 and EfficientNet.
_TUNED_AWAY = 0.85
_AIM = latency.ENOUGH / 1.1  # MiniLM's error moves by a tenth with the luck of its roundings.
Unit = Op | Tensor | Expr  # What can be widened: an op, an input or output, or weights.


class Candidate(NamedTuple):
    wide: frozenset[Unit]
    error: float  # As estimated.
    nanoseconds: float


def choose_precision(c: Compilation) -> Plan:
    return _choose(c, 0.0, insists=True)[0]


def choose_and_tune(c: Compilation, tuning: Sequence[Pass]) -> Plan:
    """Counts on the `tuning` passes, and chooses again if they leave far more error than that."""
    graph, count = c.graph, len(c.tuning.variables)
    c.graph, estimate, trial = _choose(c, _TUNED_AWAY, insists=False)
    widened, statistics = c.plan.widened, c.statistics.copy()
    tuned = c.run(tuning).plan
    expected = estimate + (1 - _TUNED_AWAY) * max(trial - estimate, 0)
    bearable = min(max(2 * expected, latency.UNNOTICED), latency.UNUSABLE)
    is_narrow = any(op.weights.bits < 8 for op in tuned.ops)
    if trial < bearable or is_narrow or (error := c.simulated_error(tuned, c.bounds)) < bearable:
        return tuned
    c.graph, c.statistics, input_ranges = graph, statistics, c.input_ranges
    tuned_away = float(np.clip((trial - error) / (abs(trial - estimate) + 1e-9), 0, 1))
    c.graph = _choose(c, tuned_away, insists=error > latency.UNUSABLE)[0]
    if c.plan.widened == widened and c.input_ranges == input_ranges:
        return dataclasses.replace(tuned, warning=c.plan.warning)
    del c.tuning.variables[count:]
    return c.run(tuning).plan


def _choose(c: Compilation, tuned_away: float, insists: bool) -> tuple[Plan, float, float]:
    """Returns the best plan, with its estimated error and that of its trial.

    Tuning will remove `tuned_away` of what a trial shows beyond the estimate. With `insists`, any
    time is worth a file that export will write.
    """
    choice = _search(c, tuned_away, insists)
    # 16 bits could hold a whole input.
    if c.is_clipped and (choice.error > 3 * latency.UNNOTICED or choice.solver.cells):
        clipped = c.input_ranges, c.statistics
        c.input_ranges = {}
        c.invalidate(("statistics",))
        if (whole := _search(c, tuned_away, insists)).penalty < choice.penalty:
            choice = whole
        else:
            c.input_ranges, c.statistics = clipped
    wide, error = choice.candidate.wide, choice.error
    warning = causes.describe(c, wide, error) if error > latency.NOTICED else ""
    plan = dataclasses.replace(choice.solver.adopted(wide), warning=warning)
    return plan, choice.candidate.error, choice.trial_error


class _Choice(NamedTuple):
    solver: _Solver
    candidate: Candidate
    trial_error: float
    error: float  # As expected after tuning.
    penalty: float


def _search(c: Compilation, tuned_away: float, insists: bool) -> _Choice:
    solver = _Solver(c)
    candidates, errors = list(solver.candidates()), dict[Candidate, float]()

    def tried(candidate: Candidate) -> Candidate:
        if candidate not in errors:
            errors[candidate] = solver.simulated_error(candidate)
            advance(1)
        excess = max(errors[candidate] - candidate.error, 0)
        return candidate._replace(error=errors[candidate] - tuned_away * excess)

    def penalty(candidate: Candidate) -> float:
        return solver.penalty(tried(candidate))

    with progress.bar("Choosing bit widths", _MOST_TRIALS) as advance:
        best, widest = candidates[0], candidates[-1]
        # Errors that the estimate cannot see only add to it, so it bounds what a trial can give.
        for candidate in [*sorted(candidates, key=solver.penalty)[: _MOST_TRIALS - 2], widest]:
            if solver.penalty(candidate) < penalty(best):
                best = min(best, candidate, key=penalty)
        is_lost = (
            insists and tried(best).error > latency.UNUSABLE and widest.error < latency.NOTICED
        )
        if is_lost and tried(widest).error < latency.NOTICED:
            best = next(x for x in candidates if tried(x).error < latency.NOTICED)
        if tried(best).error > latency.ENOUGH and not c.results.holds_logits:
            enough = (x for x in solver.within_reach(candidates, best) if x.error < _AIM)
            best = next((x for x in itertools.islice(enough, 2) if tried(x).error < _AIM), best)
        error = tried(best).error
        return _Choice(solver, best, errors[best], error, penalty(best))


def choose_input_precision(c: Compilation) -> Plan:
    """For weights that say little of the final ones, or that were trained to their ranges: the
    priors hold, and only the ops before the first weights are open."""
    solver = _Solver(c, trusts_weights=False)
    return solver.adopted(min(solver.candidates(), key=solver.penalty).wide)


def widening_order(c: Compilation) -> list[tuple[str, ...]]:
    """Returns groups of layers, those first that remove the most error for their time."""
    steps = itertools.pairwise(candidate.wide for candidate in _Solver(c).candidates())
    added = (
        [op.layer for op in c.graph.ops if op in after and op not in before]
        for before, after in steps
    )
    return [tuple(dict.fromkeys(layers)) for layers in added if layers]


class _Solver:
    def __init__(self, c: Compilation, trusts_weights: bool = True) -> None:
        self._c, self._graph, self._statistics = c, c.graph, c.statistics
        graph, spans = c.graph, observation.spans(c.statistics.extremes)
        self._latency = c.latency()
        self._forms = wide_forms.wide_forms(graph, c.statistics.extremes, c.settings)
        self._splits: dict[Op, list[Op]] = {}
        self.cells = priors.recurrent(graph)
        self._given = self.cells if trusts_weights else priors.sensitive(graph)
        self._barred = set(priors.overflowing(graph, spans))
        self._entry_price = 0.0 if priors.sensitive(graph, spans) else _LEAVING_INT8
        firsts = (op for x in graph.inputs for op in graph.readers.get(x, ()))
        self._open = (
            set(graph.ops)
            if trusts_weights
            else closure(
                firsts,
                lambda op: (
                    []
                    if KERNELS[op.kernel].weights and not priors.is_scaling(op)
                    else graph.after(op)
                ),
            )
        )
        self._trusts_weights = trusts_weights
        self._problem = Labelling[Unit]()
        self._owners: dict[Tensor, Unit] = {}
        self._floor = 0.0  # The error that no choice removes.
        self._pose()

    def _required_bits(self, op: Op) -> int | None:
        settings, kernel = self._c.settings, KERNELS[op.kernel]
        asked = settings.rule_for(*op.nodes).activation_bits or kernel.only_width(op)
        has_16 = 16 in kernel.widths(settings.target)
        if op in self._barred or asked == 8 or not (has_16 or op in self._forms):
            return 8
        if has_16 and (asked == 16 or settings.activation_bits == 16 or op in self._given):
            return 16
        return None if op in self._open and op not in self._given else 8

    def _pose(self) -> None:
        c, graph, problem = self._c, self._graph, self._problem
        size = self._latency.bytes(graph.ops)
        for x in filter(lambda x: x.is_real, graph.inputs):
            self._add_port(x, x, graph.inputs, graph.readers.get(x, []))
            self._owners[x] = x
            problem.add(x, error=c.rounding_error(x))
        for op in graph.ops:
            kernel, required = KERNELS[op.kernel], self._required_bits(op)
            inputs = [x for x in dict.fromkeys(op.tensors) if x.is_real]
            outputs = [y for y in op.outputs if y.is_real]
            follows = kernel.rule is RangeRule.FOLLOWS and bool(inputs) and required is None
            unit = self._owners[inputs[0]] if follows else op
            self._owners.update(dict.fromkeys(outputs, unit))
            if not (inputs or outputs):
                continue
            values = max(self._statistics.sizes.get(t.name, 0.0) for t in (*inputs, *outputs))
            wide = (
                self._latency.of_all(self._forms[op], 16, values)
                if op in self._forms
                else self._latency.of(op, 16)
            )
            problem.add(unit, time=max(wide - self._latency.of(op), 1.0))
            if kernel.gathers:  # A table at 16 bits takes twice the bytes.
                problem.add(unit, price=math.log1p(self._latency.bytes([op]) / size))
            counts = self._trusts_weights or (op in self._open and not kernel.weights)
            if counts and rounds(op):
                problem.add(unit, error=sum(map(c.rounding_error, outputs)))
            if required:
                problem.fix(op, required == 16)
            for x in () if follows else inputs:
                error = c.rounding_error(x, op) * (op in self._open)
                problem.link(
                    self._owners[x],
                    op,
                    error,
                    self._latency.conversion(x.name) / len(graph.readers[x]),
                )
            if kernel.weights and self._trusts_weights:
                self._add_weights(op, required)
        for y in filter(
            lambda y: y.is_real and y not in graph.inputs, dict.fromkeys(graph.outputs)
        ):
            self._add_port(y, y, graph.outputs, [graph.producers[y]])
            error = c.rounding_error(y) * self._trusts_weights
            problem.link(self._owners[y], y, error, self._latency.conversion(y.name))

    def _add_port(self, unit: Unit, port: Tensor, ports: tuple[Tensor, ...], ops: list[Op]) -> None:
        is_state = port in ports[len(ports) - self._graph.states :]
        asked = {self._c.settings.rule_for(*op.nodes).activation_bits for op in ops}
        if is_state or asked == {16} or (self._c.settings.activation_bits == 16 and asked != {8}):
            self._problem.fix(unit, True)
        elif asked == {8} or (port.name in self._c.input_ranges and self._c.is_clipped):
            self._problem.fix(unit, False)
        # A file with a recurrent cell has left int8 already.
        self._problem.add(unit, price=_WIDE_PORT - _LEAVING_INT8 * bool(self.cells))

    def _add_weights(self, op: Op, required: int | None) -> None:
        """Weights can be stored twice: at 8 bits, and what those miss."""
        c, weights = self._c, op.expressions[0]
        error, rule = c.weight_error(op), c.settings.rule_for(*op.nodes)
        is_ruled = rule.weight_bits or rule.per_channel is not None or required == 8
        is_usual = c.settings.weight_bits == 8 and c.settings.per_channel and not is_ruled
        # That doubles their bytes, so it is kept for a layer that loses a result by itself.
        if (
            error < 3 * latency.UNNOTICED
            or not is_usual
            or op in self._given
            or priors.is_scaling(op)
        ):
            self._floor += error
            return
        self._splits[op] = wide_forms.split_weights(op, c.evaluate(weights).numpy())
        self._problem.add(weights, error=error, time=self._latency.of(op, 16), price=_LEAVING_INT8)
        self._problem.imply(weights, op)

    def candidates(self) -> Iterator[Candidate]:
        """Yields ever wider choices, from what is required to all that is possible."""
        time = self._latency.of_all(self._graph.ops)
        rates = [0.0, *_RATES]
        choices = (self._problem.solve(rate, time + latency.CALL_NANOSECONDS) for rate in rates)
        for wide in dict.fromkeys(
            [*choices, self._problem.widest()][: None if self._trusts_weights else -1]
        ):
            error, added = self._problem.value(wide)
            yield Candidate(wide, self._floor + error, time + added)

    def within_reach(self, candidates: Sequence[Candidate], base: Candidate) -> list[Candidate]:
        """Returns those that keep the ports of `base`, and take at most twice float's time."""
        most = 2 * self._latency.in_float(self._graph.ops)
        return [
            x
            for x in candidates
            if x.nanoseconds < most and not any(isinstance(u, Tensor) for u in x.wide - base.wide)
        ]

    @functools.cached_property
    def _required(self) -> frozenset[Unit]:
        return self._problem.solve(0.0, 1.0)

    def penalty(self, candidate: Candidate) -> float:
        chosen = candidate.wide - self._required
        price = self._problem.price(chosen) + self._entry_price * bool(chosen)
        return self._c.penalty(candidate.error, candidate.nanoseconds) + price

    def _applied(self, wide: Collection[Unit]) -> tuple[LoweredGraph, set[Op | Tensor]]:
        forms = {op: form for op, form in self._forms.items() if op in wide}
        forms |= {op: form for op, form in self._splits.items() if op.inputs[1] in wide}
        parts = (forms.get(op, [op]) for op in self._graph.ops if op in wide)
        ports = (unit for unit in wide if isinstance(unit, Tensor))
        return self._graph.replaced(forms), {*itertools.chain(*parts), *ports}

    @functools.cached_property
    def _extremes_of_parts(self) -> observation.Extremes:
        c, everything = self._c, self._graph.replaced(self._forms | self._splits)
        return observation.observe(c.executor(everything), c.samples).extremes

    def _planned(self, wide: Collection[Unit]) -> tuple[Plan, observation.Extremes]:
        graph, units = self._applied(wide)
        extremes = self._statistics.extremes
        extremes = extremes if graph is self._graph else self._extremes_of_parts | extremes
        return make_plan(graph, self._c.settings, units, observation.spans(extremes)), extremes

    def simulated_error(self, candidate: Candidate) -> float:
        """Weights get 8 bits here, so that narrow ones have no bearing on the activations."""
        c, (plan, extremes) = self._c, self._planned(candidate.wide)
        plan = plan.replaced(
            {op: [op.with_weights(bits=8)] for op in plan.ops if op.weights.bits < 8}
        )
        return c.simulated_error(plan, ranges.min_max_bounds(c, plan, extremes))

    def adopted(self, wide: frozenset[Unit]) -> Plan:
        plan, extremes = self._planned(wide)
        self._statistics.extremes.update(extremes)
        chosen = wide - self._required
        layers = [op.layer for op in self._graph.ops if op in chosen]
        ports = [t.name for t in (*self._graph.inputs, *self._graph.outputs) if t in chosen]
        return dataclasses.replace(plan, widened=tuple(dict.fromkeys([*layers, *ports])))
