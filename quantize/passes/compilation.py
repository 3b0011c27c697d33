"""What passes work on: a graph, the samples, and the analyses that are cached for them."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from quantize.analysis import latency, observation
from quantize.analysis.observation import Observation
from quantize.analysis.results import Results, result_tensors
from quantize.analysis.sensitivity import Sensitivity, rounding_variance, rounds
from quantize.data import Samples
from quantize.ir import verifier
from quantize.ir.builder import Declined
from quantize.ir.expressions import Evaluator, named
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.ir.tuning import Tuning
from quantize.kernels import KERNELS
from quantize.passes.recurrence import tie_extremes
from quantize.settings import Settings
from quantize.simulation.executor import Executor
from quantize.simulation.lockstep import effort_per_sample, split_feeds

# The analyses. Each is a property of `Compilation`, computed when a pass first asks for it.
CONSTANTS = ("evaluate",)
SENSITIVITY = ("results", "sensitivity")
EVERYTHING = ("statistics", *SENSITIVITY)
# Estimated seconds for a run of the samples on which errors are measured, and their least and most
# number. A few samples will do if each has many results.
_PROBE_SECONDS, _PROBE_SAMPLES, _PROBE_VALUES = 0.05, (4, 24, 256), 6000

VERIFIES = False  # Whether the verifier runs after each pass, as it does in the tests.
_LOG = logging.getLogger("quantize.passes")


@dataclasses.dataclass(frozen=True)
class Pass:
    """`run` returns the next graph. If that is a new one, the named analyses are dropped."""

    run: Callable[[Compilation], LoweredGraph]
    invalidates: tuple[str, ...] = ()


class Compilation:
    """A `tf.Session` graph has neither a program nor samples, and its passes ask for none."""

    program: Program
    samples: Samples
    bounds: np.ndarray  # The min and max of each of the plan's ranges, once a pass has set them.

    def __init__(
        self,
        graph: LoweredGraph,
        settings: Settings,
        program: Program | None = None,
        samples: Samples | None = None,
    ) -> None:
        self.graph, self.settings = graph, settings
        self.tuning = Tuning({v.tensor: v.value for v in program.variables} if program else {})
        self.input_ranges: dict[str, tuple[float, float]] = {}  # Chosen for inputs, by name.
        self.extreme_rows: dict[str, tuple[int, ...]] = {}  # They outlast the statistics.
        if program is not None:
            self.program = program
        if samples is not None:
            self.samples = samples

    @property
    def plan(self) -> Plan:
        assert isinstance(self.graph, Plan), "This pass belongs after the one that makes the plan."
        return self.graph

    @functools.cached_property
    def statistics(self) -> Observation:
        """What a float run of the samples shows of each tensor."""
        executor = self.executor()
        seen = observation.observe(executor, self._as_clipped())
        seen.extremes.update(tie_extremes(self.graph, seen.extremes))
        self.tuning.values.update(executor.derived_weights)
        self.extreme_rows.update(seen.extreme_rows)
        return seen

    @property
    def is_clipped(self) -> bool:
        return self._as_clipped() is not self.samples

    def _as_clipped(self) -> Samples:
        """Returns the samples as the model will see them, if the inputs' ranges cut off much."""
        inputs = list(self.samples.inputs)
        for i, (tensor, x) in enumerate(zip(self.graph.inputs, inputs)):
            if (ends := self.input_ranges.get(tensor.name)) and np.ptp(ends) < 0.7 * np.ptp(x):
                inputs[i] = x.clip(*ends).astype(x.dtype)
        is_same = all(x is y for x, y in zip(inputs, self.samples.inputs))
        return self.samples if is_same else dataclasses.replace(self.samples, inputs=tuple(inputs))

    @functools.cached_property
    def seconds_per_sample(self) -> float:
        return effort_per_sample(self.program, self.graph, self.statistics.sizes, self.evaluate)

    @functools.cached_property
    def results(self) -> Results:
        """What the float model gives on a few samples."""
        executor, (fewest, few, most) = self.executor(), _PROBE_SAMPLES
        values = min(
            (self.statistics.sizes.get(y.name, 1) for y in result_tensors(self.graph)), default=1
        )
        least = np.clip(_PROBE_VALUES / (values + 1), fewest, few)
        count = int(np.clip(_PROBE_SECONDS / (self.seconds_per_sample + 1e-9), least, most))
        rare = self.samples.rare  # Their variance would hide the error on all the others.
        usual = self.samples if rare is None else self.samples.take(np.flatnonzero(~rare))
        return Results(
            executor, split_feeds(executor, usual, count, 0)[0], self.statistics.extremes
        )

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.executor(), self.results, self.statistics.extremes)

    def activation_bits(self, op: Op) -> int:
        """Returns the width that the user asked for."""
        return self.settings.rule_for(*op.nodes).activation_bits or self.settings.activation_bits

    def rounding_error(self, x: Tensor, reader: Op | None = None, saturates: bool = True) -> float:
        """Estimates the results' error from rounding a tensor to 8 bits, for one reader or all.

        A linear estimate can pass 1, where the true error saturates.
        """
        span, source = self.statistics.span(x), self.graph.producers.get(x)
        if source and (fixed := KERNELS[source.kernel].fixed) and not reader:
            span = 0 if source.kernel == "FROM_INTEGER" else 255 * fixed(source.with_bits(8))[0]
        slope = self.sensitivity.of_use(reader, x) if reader else self.sensitivity.total.get(x, 0)
        error = float(slope * rounding_variance(span))
        return min(error, 1.0) if saturates else error

    def weight_error(self, op: Op, bits: int = 8) -> float:
        weights = np.asarray(self.evaluate(op.expressions[0]))
        return self.sensitivity.of_weights(op, weights, bits, self.settings.per_channel)

    def latency(self) -> latency.Latency:
        sizes = self.statistics.sizes
        return latency.Latency(self.graph, self.settings.target, sizes, self.evaluate)

    def penalty(self, error: float, nanoseconds: float) -> float:
        return latency.penalty(error, nanoseconds, self.results.holds_logits)

    def simulated_error(self, plan: Plan, bounds: np.ndarray) -> float:
        return float(self.results.errors(self.results.values(self.executor(plan, bounds))).sum())

    def estimated_error(self) -> float:
        """Returns the error with everything at 8 bits."""
        ops = self.graph.ops
        rounded = [y for op in ops if rounds(op) for y in op.outputs]
        weights = sum(self.weight_error(op) for op in ops if KERNELS[op.kernel].weights)
        return weights + sum(
            self.rounding_error(x, saturates=False) for x in (*self.graph.inputs, *rounded)
        )

    @functools.cached_property
    def evaluate(self) -> Evaluator:
        """Computes weights and other constants, each once."""
        executor = self.executor()
        evaluate = observation.evaluator(executor, self.samples)
        self.tuning.values.update(executor.derived_weights)  # No later executor derives them again.
        values = self.tuning.values  # Passes go on adding to them.
        return Evaluator(lambda name: values[name] if name in values else evaluate(named(name)))

    def executor(
        self, graph: LoweredGraph | None = None, bounds: np.ndarray | None = None
    ) -> Executor:
        """Returns an executor of this graph or another: in float, or with a plan's bounds."""
        return Executor(self.program, graph or self.graph, self.tuning.values, bounds)

    def invalidate(self, analyses: Iterable[str]) -> None:
        for analysis in analyses:
            vars(self).pop(analysis, None)

    def rewritten(self, rule: Callable[[Op], Replacements | Sequence[Op] | None]) -> LoweredGraph:
        """Offers each op to a rule, which returns what replaces it, or it and others, or None.

        A rule that matches but cannot apply raises `Declined`, and its reason is logged.
        """
        replacements: dict[Op, Sequence[Op]] = {}
        for op in self.graph.ops:
            try:
                found = None if op in replacements else rule(op)
                found = {op: found} if isinstance(found, Sequence) else found or {}
                if not replacements.keys().isdisjoint(found):
                    raise Declined("it overlaps an earlier rewrite")
                replacements.update(found)
            except Declined as reason:
                _LOG.info("%s declined %s at %r: %s", rule.__module__, op.kernel, op.layer, reason)
        return self.graph.replaced(replacements)

    def run(self, passes: Iterable[Pass]) -> Compilation:
        for each in passes:
            if (graph := each.run(self)) is not self.graph:
                self.graph = graph
                self.invalidate(each.invalidates)
                if VERIFIES and (found := list(verifier.faults(graph))):
                    raise AssertionError(f"After {each.run.__name__}: {'; '.join(found[:5])}.")
        return self
