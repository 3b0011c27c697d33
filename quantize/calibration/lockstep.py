"""Takes many batches through a plan one step at a time, so that each step can be tuned on all."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.data import Samples
from quantize.kernels import KERNELS
from quantize.kernels.expressions import Evaluator
from quantize.kernels.steps import Step, Tensor
from quantize.planning.cover import Cover
from quantize.program import Program
from quantize.simulation.runner import Batch, Runner, batches

Feed = tuple[Batch, Sequence[Any]]  # A batch, and the state that the model has before it.


def split_feeds(
    runner: Runner, samples: Samples, count: int, held_share: float
) -> tuple[list[Feed], list[Feed]]:
    """Returns batches of up to `count` samples: those to fit, and those that are held out.

    A stateful model keeps the samples' order, and the float `runner` supplies its states.
    """
    program = runner.program
    order = np.arange(len(samples))
    order = (order if program.states else np.random.default_rng(0).permutation(order))[
        : max(count, 1)
    ]
    held_count = min(math.ceil(len(order) * held_share), len(order) - 1)
    parts = np.split(order, [len(order) - held_count])
    if program.batch_size is None and held_count:
        # Each size of batch would need its own copy of the weights.
        pieces = math.ceil(held_count / len(next(batches(program, samples))[0]))
        size = min(held_count // pieces, len(parts[0]))
        chunks = [part[: len(part) // size * size].reshape(-1, size) for part in parts]
    else:
        chunks = [part[None] for part in parts if len(part)]
    runner.state = [state.initial for state in program.states]
    feeds: tuple[list[Feed], list[Feed]] = [], []
    for found, part in zip(feeds, chunks):
        for rows in part:
            for batch in batches(program, Samples(tuple(x[rows] for x in samples.inputs))):
                found.append((batch, runner.state))
                if program.states:
                    runner.run(batch)
    return feeds


def effort_per_sample(
    program: Program, plan: Cover, sizes: Mapping[str, float], evaluate: Evaluator
) -> float:
    """Estimates the seconds that a sample takes. It reads no clock, so results are repeatable."""
    batch = 256 if program.batch_size is None else program.batch_size or 1
    seconds = len(plan.steps) * 1e-4 / batch
    for step in plan.steps:
        values = sum(sizes.get(y.name, 0) for y in step.outputs)
        seconds += values * 2e-9
        if KERNELS[step.kernel].weights:
            shape = evaluate(step.inputs[1]).shape  # type: ignore[arg-type]
            seconds += values * np.prod(shape[:-1]) * 2e-11
    return seconds


def last_readers(steps: Sequence[Step], kept: Collection[str]) -> Mapping[Step, list[str]]:
    """Returns, for each step, the names of the tensors that no later one reads."""
    last_reader = {}
    for step in steps:
        names = [name for expr in step.expressions for name in expr.tensors()]
        names += [tensor.name for tensor in (*step.tensors, *step.outputs)]
        last_reader.update(dict.fromkeys(names, step))
    expiring = collections.defaultdict(list)
    for name in last_reader.keys() - set(kept):
        expiring[last_reader[name]].append(name)
    return expiring


class Lockstep:
    """Holds, for each batch, the tensors that later steps will read."""

    def __init__(self, runner: Runner, feeds: Sequence[Feed], kept: Sequence[Tensor] = ()) -> None:
        self._batches = []
        for batch, state in feeds:
            runner.state = list(state)
            simulator = runner.simulator(batch)
            self._batches.append((simulator, dict(simulator.values)))
            simulator.values.clear()
        self._expiring = last_readers(runner.cover.steps, [tensor.name for tensor in kept])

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
