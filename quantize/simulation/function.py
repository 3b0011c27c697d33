"""A program and its plan as stateless functions: weights go in, and their updates come out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import ops

from graph_transforms.graph import Graph, reachable
from quantize.input_to_ops import InputToOps
from quantize.planning.plan import Plan
from quantize.program import Program
from quantize.simulation import importing, pieces
from quantize.simulation.quantizers import Grids
from quantize.simulation.rewiring import apply_plan
from quantize.simulation.runner import input_tensors, output_tensors
from quantize.simulation.simulator import Simulator

_STEP_FUNCTIONS = frozenset({"Round", "Rint", "Floor", "Ceil"})  # Their gradient is None.


class Mode(NamedTuple):
    training: bool = False


class Results(NamedTuple):
    outputs: list[tf.Tensor]
    losses: list[tf.Tensor]
    # The next values of states and seeds, by the name of the tensor that reads each.
    updates: dict[str, tf.Tensor]


class Simulation:
    """Traces each mode when it is first needed, and takes batches of any size in all of them.

    Each has a graph of its own because a tape that is open during rewiring would record the edges
    as they were before.
    """

    def __init__(self, program: Program, plan: Plan, specs: Mapping[str, tf.TensorSpec]) -> None:
        """`specs` describes the weights and the states, by the names of their tensors."""
        self._program, self._plan = program, plan
        self._specs = dict(specs), tf.TensorSpec([len(plan.ranges), 2])
        self._functions: dict[Mode, Any] = {}

    def __call__(
        self, mode: Mode, values: Mapping[str, tf.Tensor], bounds: tf.Tensor, inputs: list[Any]
    ) -> Results:
        if mode not in self._functions:
            self._functions[mode] = self._trace(mode)
        return self._functions[mode](values, bounds, inputs)

    def _trace(self, mode: Mode) -> Any:
        ports, size = self._program.inputs, self._program.batch_size
        specs = [tf.TensorSpec(port.shape, port.dtype) for port in ports]
        function = importing.trace(functools.partial(self._build, mode), *self._specs, specs)
        if size is None:
            return function
        specs = [tf.TensorSpec([None, *spec.shape[bool(size) :]], spec.dtype) for spec in specs]
        return importing.trace(functools.partial(_in_pieces, function, size), *self._specs, specs)

    def _build(
        self, mode: Mode, values: dict[str, tf.Tensor], bounds: tf.Tensor, inputs: list[tf.Tensor]
    ) -> Results:
        program, extras = self._program, self._program.training
        detours, updates = (extras.detours, extras.updates) if mode.training else ({}, {})
        feeds = {v.tensor: values[v.tensor] for v in program.variables}
        states = [values[state.read] for state in program.states]
        feeds.update(zip(input_tensors(program), [*inputs, *states]))
        view = self._view(detours, updates)
        loss_names = [value.name for value in view.outputs[: len(extras.losses)]]
        graph = importing.import_view(view, feeds)

        def read(name: str) -> tf.Tensor:
            return values[name] if name in values else graph.get_tensor_by_name(name)

        # Read through ops of their own, these follow the rewiring as any consumer does.
        losses = [tf.identity(read(name)) for name in loss_names]
        new_values = {name: tf.identity(read(tensor)) for name, tensor in updates.items()}
        simulator = Simulator(self._plan, Grids(self._plan.ranges, bounds), read, learns=True)
        results = apply_plan(InputToOps(graph), simulator, detours)
        outputs = [tf.cast(y, port.dtype) for y, port in zip(results, program.outputs)]
        new_values.update(zip((state.read for state in program.states), results[len(outputs) :]))
        return Results(_with_gradients_for(outputs, [bounds, *values.values()]), losses, new_values)

    def _view(self, detours: Mapping[str, str], updates: Mapping[str, str]) -> Graph:
        """Returns the program's graph. Its outputs are the losses, then all else that is needed."""
        program, extras, steps = self._program, self._program.training, self._plan.steps
        read = dict.fromkeys(name for s in steps for e in s.expressions for name in e.tensors())
        view = Graph(program.graph_def, output_tensors(program))
        inference = reachable((value.node for value in view.outputs), lambda node: node.producers)
        wanted = [*extras.losses, *output_tensors(program), *detours, *detours.values()]
        wanted += [*updates.values(), *(name for name in read if _is_in(view, name))]
        view.set_outputs(map(view.value, wanted))
        # A loss that training computes after dropout is computed without it in other modes.
        for name, tensor in extras.detours.items():
            if name not in detours and (value := view.value(tensor)).node not in inference:
                value.replace_uses(view.value(name))
        made = [*self._plan.inputs, *(y for step in steps for y in step.outputs)]
        importing.bypass_shape_chains(view, {tensor.name for tensor in made})
        return view


def _is_in(view: Graph, name: str) -> bool:
    return "#" not in name and name.partition(":")[0] in view.nodes


def _in_pieces(
    function: Any, size: int, values: dict[str, tf.Tensor], bounds: tf.Tensor, inputs: list[Any]
) -> Results:
    """Runs piece after piece, each with the states and seeds that the one before left."""

    def run(piece: list[tf.Tensor], carried: dict[str, tf.Tensor]) -> Any:
        outputs, losses, updates = function({**values, **carried}, bounds, piece)
        return (outputs, losses), updates

    *specs, updated = function.structured_outputs
    carried = {name: values[name] for name in updated}
    (outputs, losses), updates = pieces.in_pieces(run, inputs, size, carried, tuple(specs))
    outputs = [pieces.joined(y, size, tf.shape(inputs[0])[0]) for y in outputs]
    outputs = _with_gradients_for(outputs, [bounds, *values.values()])
    return Results(outputs, list(map(tf.reduce_mean, losses)), updates)


def _with_gradients_for(outputs: list[tf.Tensor], sources: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Gives a gradient of zero to the sources that would get none, of which Keras would warn."""
    reals = [i for i, y in enumerate(outputs) if y.dtype.is_floating]
    pending = [outputs[i].op for i in reals]
    seen = set(pending)
    for op in pending:
        if op.type not in _STEP_FUNCTIONS and _has_gradient(op):
            new = dict.fromkeys(x.op for x in op.inputs if x.dtype.is_floating and x.op not in seen)
            seen.update(new)
            pending += new
    missed = [x for x in sources if x.dtype.is_floating and x.op not in seen]
    if not missed or not reals:
        return outputs
    tied = dict(zip(reals, tf.identity_n([*(outputs[i] for i in reals), *missed])))
    return [tied.get(i, y) for i, y in enumerate(outputs)]


def _has_gradient(op: tf.Operation) -> bool:
    try:
        return ops.get_gradient_function(op) is not None
    except LookupError:
        return False
