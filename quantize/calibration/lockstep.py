"""Takes many batches through a plan one step at a time, so that each step can be tuned on all."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.calibration.summaries import Summaries
from quantize.data import Samples
from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator
from quantize.kernels.steps import Step, Tensor
from quantize.planning.plan import Plan
from quantize.program import Program
from quantize.simulation.runner import Batch, Runner, batches

Feed = tuple[Batch, Sequence[Any]]  # A batch, and the state that the model has before it.


def feeds_of(runner: Runner, *parts: Samples) -> list[list[Feed]]:
    """Returns each part's batches, with the states that a float `runner` reaches on them."""
    runner.state = [state.initial for state in runner.program.states]
    feeds: list[list[Feed]] = [[] for _ in parts]
    for found, part in zip(feeds, parts):
        for batch in batches(runner.program, part):
            found.append((batch, runner.state))
            if runner.program.states:
                runner.run(batch)
    return feeds


def subset(program: Program, samples: Samples, start: int, stop: int) -> Samples:
    """Returns a slice of the samples in a seeded order, or for a stateful model in their own."""
    count = len(samples)
    order = np.arange(count) if program.states else np.random.default_rng(0).permutation(count)
    return Samples(tuple(x[order[start:stop]] for x in samples.inputs))


def effort_per_sample(
    program: Program, plan: Plan, summaries: Summaries, evaluate: Evaluator
) -> float:
    """Estimates the seconds that a sample takes. It reads no clock, so results are repeatable."""
    batch = 256 if program.batch_size is None else program.batch_size or 1
    seconds = len(plan.steps) * 1e-4 / batch
    for step in plan.steps:
        values = sum(
            summaries[y.name].values_per_sample for y in step.outputs if y.name in summaries
        )
        seconds += values * 2e-9
        if KERNELS[step.kernel].weights:
            shape = evaluate(step.inputs[1]).shape  # type: ignore[arg-type]
            seconds += values * np.prod(shape[:-1]) * 2e-11
    return seconds


class Lockstep:
    """Holds, for each batch, the tensors that later steps will read."""

    def __init__(self, runner: Runner, feeds: Sequence[Feed], kept: Sequence[Tensor] = ()) -> None:
        self._batches = []
        for batch, state in feeds:
            runner.state = list(state)
            simulator = runner.simulator(batch)
            self._batches.append((simulator, dict(simulator.values)))
            simulator.values.clear()
        last_reader = {}
        for step in runner.cover.steps:
            names = [name for expr in step.expressions for name in expr.tensors()]
            names += [tensor.name for tensor in (*step.tensors, *step.outputs)]
            last_reader.update(dict.fromkeys(names, step))
        self._expiring = collections.defaultdict(list)
        for name in last_reader.keys() - {tensor.name for tensor in kept}:
            self._expiring[last_reader[name]].append(name)

    @property
    def simulator(self) -> Any:
        """One of the batches' simulators, for what is the same in all: weights and grids."""
        return self._batches[0][0]

    def fork(self) -> Lockstep:
        other = copy.copy(self)
        other._batches = [(simulator, dict(values)) for simulator, values in self._batches]
        return other

    def simulators(self) -> Iterator[Any]:
        """Yields a simulator with each batch's values in turn."""
        for simulator, values in self._batches:
            simulator.values = values
            yield simulator
            simulator.values = {}

    def __getitem__(self, tensor: Tensor) -> list[np.ndarray]:
        return [np.asarray(values[tensor.name]) for _, values in self._batches]

    def change(self, tensor: Tensor, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        for _, values in self._batches:
            values[tensor.name] = function(values[tensor.name])

    def run(self, step: Step) -> None:
        for simulator in self.simulators():
            simulator.run(step)
        self.release(step)

    def release(self, step: Step) -> None:
        """Drops what no step after this one reads."""
        for _, values in self._batches:
            for name in self._expiring.get(step, ()):
                values.pop(name, None)
