"""What passes work on: a graph, the samples, and the analyses that are cached for them."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from quantize.analysis import observation
from quantize.analysis.observation import Observation
from quantize.data import Samples
from quantize.ir import verifier
from quantize.ir.builder import Declined
from quantize.ir.expressions import Evaluator
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.ir.tuning import Tuning
from quantize.settings import Settings
from quantize.simulation.executor import Executor

# The analyses. Each is a property of `Compilation`, computed when a pass first asks for it.
STATISTICS, CONSTANTS = "statistics", "evaluate"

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
        self.summarises = True  # Whether statistics keep values, and not only their extremes.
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
        seen = observation.observe(
            self.program, self.graph, self.tuning.values, self.samples, self.summarises
        )
        self.extreme_rows.update(seen.extreme_rows)
        self.tuning.values.update(seen.executor.derived_weights)
        seen.executor.forget_weights()
        return seen

    @functools.cached_property
    def evaluate(self) -> Evaluator:
        """Computes weights and other constants, each once."""
        executor = self.executor()
        evaluate = observation.evaluator(executor, self.samples)
        self.tuning.values.update(executor.derived_weights)  # No later executor derives them again.
        return evaluate

    def executor(self) -> Executor:
        """Returns an executor of the graph as it is now, in float."""
        return Executor(self.program, self.graph, self.tuning.values)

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
                for analysis in each.invalidates:
                    vars(self).pop(analysis, None)
                if VERIFIES and (found := list(verifier.faults(graph))):
                    raise AssertionError(f"After {each.run.__name__}: {'; '.join(found[:5])}.")
        return self
