"""Runs a program's ops eagerly on arrays, so that every tensor can be looked at."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.cpu_kernels import use_portable_kernels
from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Graph, reachable
from quantize.data import Samples
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.simulation.quantizers import Grids
from quantize.simulation.simulator import FloatSimulator, Simulator

Batch = Sequence[np.ndarray]
MAX_BATCH = 256
BATCH_VALUES = 2**20  # Input values in a batch: larger ones leave the cache, and gain nothing.


def input_tensors(program: Program) -> list[str]:
    return [*(port.tensor for port in program.inputs), *(state.read for state in program.states)]


def output_tensors(program: Program) -> list[str]:
    return [*(port.tensor for port in program.outputs), *(state.write for state in program.states)]


def batches(program: Program, samples: Samples) -> Iterator[Batch]:
    """Yields the samples as the graph takes them. A baked-in batch is filled up by repeating."""
    size = program.batch_size
    if size is None:
        size = int(np.clip(BATCH_VALUES // sum(x[0].size for x in samples.inputs), 1, MAX_BATCH))
        yield from samples.batches(size)
        return
    for batch in samples.batches(size or 1):
        yield [np.resize(x, (size, *x.shape[1:])) if size else x[0] for x in batch]


class Executor:
    """Runs a graph in float, or a plan with `bounds` for its ranges as the file would."""

    def __init__(
        self,
        program: Program,
        lowered: LoweredGraph,
        variables: Mapping[str, Any],
        bounds: np.ndarray | None = None,
    ) -> None:
        self.program = program
        self.lowered = lowered
        self.state = [state.initial for state in program.states]
        self._variables = variables
        self._grids = None
        if bounds is not None:
            assert isinstance(lowered, Plan)
            self._grids = Grids(lowered.ranges, tf.constant(bounds, tf.float32))
        self._simulators: dict[Any, FloatSimulator] = {}
        # What the graph derives from weights alone, once a run has shown that shapes play no part.
        self.derived_weights: dict[str, np.ndarray] = {}

        made = {t.name for t in lowered.inputs} | {y.name for s in lowered.ops for y in s.outputs}
        last_reader = {}
        for op in lowered.ops:
            names = [name for expr in op.expressions for name in expr.tensors()]
            last_reader.update(dict.fromkeys([*names, *(x.name for x in op.tensors)], op))
        self._derived = [name for name in last_reader if name not in made and name not in variables]
        self._expiring = collections.defaultdict(list)
        for name in (made & last_reader.keys()) - {y.name for y in lowered.outputs}:
            self._expiring[last_reader[name]].append(name)

    def simulator(self, batch: Batch) -> Any:
        """Returns the simulator for inputs of this shape, with the batch and the state admitted."""
        key = tuple(np.shape(x) for x in batch)
        inputs = [*batch, *self.state]
        if key not in self._simulators:
            read = collections.ChainMap[str, Any](self._derive(inputs), dict(self._variables))
            if isinstance(self.lowered, Plan) and self._grids:
                self._simulators[key] = Simulator(self.lowered, self._grids, read.__getitem__)
            else:
                self._simulators[key] = FloatSimulator(read.__getitem__)
        simulator = self._simulators[key]
        for tensor, value in zip(self.lowered.inputs, inputs):
            simulator.admit(tensor, value)
        return simulator

    def forget_weights(self) -> None:
        """Drops the simulators' copies of the weights now: a cycle would keep them for long."""
        while self._simulators:
            vars(self._simulators.popitem()[1]).clear()

    def _derive(self, inputs: Batch) -> dict[str, np.ndarray]:
        """Computes the graph's tensors that come from weights and shapes."""
        if self.derived_weights or not self._derived:
            return self.derived_weights
        graph = Graph(self.program.graph_def)
        values = [graph.value(name) for name in self._derived]
        needed = reachable((value.node for value in values), lambda node: node.producers)
        use_portable_kernels(graph, needed)
        given = dict(zip(input_tensors(self.program), inputs))
        given.update((v.tensor, self._variables[v.tensor]) for v in self.program.variables)
        feeds = {
            graph.value(n): np.asarray(x) for n, x in given.items() if graph.value(n).node in needed
        }
        derived = dict(zip(self._derived, evaluate(graph, values, feeds)))
        if not any(graph.value(name) in feeds for name in input_tensors(self.program)):
            self.derived_weights = derived
        return derived

    def run(
        self,
        batch: Batch,
        visit: Callable[[Tensor, tf.Tensor], None] = lambda tensor, value: None,
        read: Callable[[Op, Tensor, tf.Tensor], tf.Tensor] | None = None,
    ) -> list[tf.Tensor]:
        """Returns the outputs, and moves the state on.

        `visit` sees each tensor as it is made. `read` gives an op its own version of a tensor.
        """
        simulator = self.simulator(batch)
        for tensor in self.lowered.inputs:
            visit(tensor, simulator.values[tensor.name])
        for op in self.lowered.ops:
            shared = {x.name: simulator.values[x.name] for x in op.tensors} if read else {}
            for x in op.tensors if read else ():
                simulator.values[x.name] = read(op, x, shared[x.name])  # type: ignore[misc]
            for tensor, value in zip(op.outputs, simulator.run(op)):
                visit(tensor, value)
            simulator.values.update(shared)
            for name in self._expiring.get(op, ()):
                del simulator.values[name]
        outputs = [simulator.values[tensor.name] for tensor in self.lowered.outputs]
        simulator.values.clear()
        count = len(self.program.outputs)
        self.state = outputs[count:]
        return outputs[:count]
