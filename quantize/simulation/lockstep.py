"""Takes many batches through a plan one op at a time, so that each op can be tuned on all."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.data import Samples
from quantize.ir.expressions import Evaluator
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.program import Program
from quantize.kernels import KERNELS
from quantize.simulation.executor import Batch, Executor, batches

Feed = tuple[Batch, Sequence[Any]]  # A batch, and the state that the model has before it.


def split_feeds(
    executor: Executor, samples: Samples, count: int, held_share: float
) -> tuple[list[Feed], list[Feed]]:
    """Returns batches of up to `count` samples: those to fit, and those that are held out.

    A stateful model keeps the samples' order, and the float `executor` supplies its states.
    """
    program = executor.program
    order = samples.tuning_order(bool(program.states))[: max(count, 1)]
    held_count = min(math.ceil(len(order) * held_share), len(order) - 1)
    parts = np.split(order, [len(order) - held_count])
    if program.batch_size is None and held_count:
        # Each size of batch would need its own copy of the weights.
        pieces = math.ceil(held_count / len(next(batches(program, samples))[0]))
        size = min(held_count // pieces, len(parts[0]))
        chunks = [part[: len(part) // size * size].reshape(-1, size) for part in parts]
    else:
        chunks = [part[None] for part in parts if len(part)]
    executor.state = [state.initial for state in program.states]
    feeds: tuple[list[Feed], list[Feed]] = [], []
    for found, part in zip(feeds, chunks):
        for rows in part:
            for batch in batches(program, Samples(tuple(x[rows] for x in samples.inputs))):
                # As tensors, they are shared by all the simulators that read them.
                found.append((list(map(tf.convert_to_tensor, batch)), executor.state))
                if program.states:
                    executor.run(batch)
    return feeds


def effort_per_sample(
    program: Program, plan: LoweredGraph, sizes: Mapping[str, float], evaluate: Evaluator
) -> float:
    """Estimates the seconds that a sample takes. It reads no clock, so results are repeatable."""
    batch = 256 if program.batch_size is None else program.batch_size or 1
    seconds = len(plan.ops) * 1e-4 / batch
    for op in plan.ops:
        values = sum(sizes.get(y.name, 0) for y in op.outputs)
        seconds += values * 2e-9
        if KERNELS[op.kernel].weights:
            shape = evaluate(op.inputs[1]).shape  # type: ignore[arg-type]
            seconds += values * np.prod(shape[:-1]) * 2e-11
    return seconds


def last_readers(ops: Sequence[Op], kept: Collection[str]) -> Mapping[Op, list[str]]:
    """Returns, for each op, the names of the tensors that no later one reads."""
    last_reader = {}
    for op in ops:
        names = [name for expr in op.expressions for name in expr.tensors()]
        names += [tensor.name for tensor in (*op.tensors, *op.outputs)]
        last_reader.update(dict.fromkeys(names, op))
    expiring = collections.defaultdict(list)
    for name in last_reader.keys() - set(kept):
        expiring[last_reader[name]].append(name)
    return expiring


class Lockstep:
    """Holds, for each batch, the tensors that later ops will read."""

    def __init__(
        self, executor: Executor, feeds: Sequence[Feed], kept: Sequence[Tensor] = ()
    ) -> None:
        self._batches = []
        for batch, state in feeds:
            executor.state = list(state)
            simulator = executor.simulator(batch)
            self._batches.append((simulator, dict(simulator.values)))
            simulator.values.clear()
        self._expiring = last_readers(executor.lowered.ops, [tensor.name for tensor in kept])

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

    def run(self, op: Op) -> None:
        for simulator in self.simulators():
            simulator.run(op)
        self.release(op)

    def release(self, op: Op) -> None:
        """Drops what no op after this one reads."""
        for _, values in self._batches:
            for name in self._expiring.get(op, ()):
                values.pop(name, None)
