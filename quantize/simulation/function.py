"""A program and its plan as stateless functions: weights go in, and their updates come out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from graph_transforms.graph import Graph, reachable
from quantize.input_to_ops import InputToOps
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.simulation import ema_ranges, gradients, microbatches, observing
from quantize.simulation.executor import input_tensors, output_tensors
from quantize.simulation.importing import bypass_shape_chains, import_view, trace
from quantize.simulation.quantizers import Grids
from quantize.simulation.rewiring import apply_plan, take_detour
from quantize.simulation.schedule import Schedule
from quantize.simulation.simulator import Simulator

# Among the values, beside the weights and the states.
BOUNDS, STEPS = "#bounds", "#steps"

Values = Mapping[str, tf.Tensor]


class Results(NamedTuple):
    outputs: list[tf.Tensor]  # The program's, then their masks.
    losses: list[tf.Tensor]
    updates: dict[str, tf.Tensor]  # What some of the values are to be in the next call.


class Simulation:
    """Traces each mode when it is first needed, and takes batches of any size in all of them.

    Each has a graph of its own because a tape that is open during rewiring would record the edges
    as they were before.
    """

    def __init__(self, program: Program, plan: Plan, specs: Mapping[str, tf.TensorSpec]) -> None:
        """`specs` describes the values: weights and states by their tensors, BOUNDS and STEPS."""
        self._program, self._plan, self._specs = program, plan, dict(specs)
        self._functions: dict[tuple[bool, Schedule | None], Any] = {}

    def __call__(
        self, values: Values, inputs: list[tf.Tensor], training: bool, schedule: Schedule | None
    ) -> Results:
        if schedule is None or not training or schedule.end == 0:
            return self._function(training)(values, inputs)
        first = functools.partial(self._function(True, schedule), values, inputs)
        if schedule.end is None:
            return first()
        names = self._function(True, schedule).structured_outputs.updates
        fine_tuning = self._function(True)

        def second() -> Results:
            results = fine_tuning(values, inputs)
            return results._replace(updates={n: values[n] for n in names} | results.updates)

        return tf.cond(values[STEPS] < schedule.end, first, second)

    def _function(self, training: bool, schedule: Schedule | None = None) -> Any:
        if (training, schedule) not in self._functions:
            ports, size = self._program.inputs, self._program.batch_size
            specs = [tf.TensorSpec(port.shape, port.dtype) for port in ports]
            build = functools.partial(self._build, training, schedule)
            if size is not None:
                build = functools.partial(_in_pieces, trace(build, self._specs, specs), size)
                specs = [tf.TensorSpec([None, *s.shape[bool(size) :]], s.dtype) for s in specs]
            self._functions[training, schedule] = trace(build, self._specs, specs)
        return self._functions[training, schedule]

    def _build(
        self, training: bool, schedule: Schedule | None, values: Values, inputs: list[tf.Tensor]
    ) -> Results:
        program, extras = self._program, self._program.training
        detours, updates = (extras.detours, extras.updates) if training else ({}, {})
        if schedule:
            detours, updates = (
                {**detours, **extras.norm_detours},
                {**updates, **extras.norm_updates},
            )
        feeds = {v.tensor: values[v.tensor] for v in program.variables}
        states = [values[state.read] for state in program.states]
        feeds.update(zip(input_tensors(program), [*inputs, *states]))
        view = self._view(detours, updates)
        count = len(extras.losses)
        extra_names = [value.name for value in view.outputs[: count + len(extras.masks)]]
        graph = import_view(view, feeds)

        def read(name: str) -> tf.Tensor:
            return values[name] if name in values else graph.get_tensor_by_name(name)

        # Read through ops of their own, these follow the rewiring as any consumer does.
        added = [tf.identity(read(name)) for name in extra_names]
        new = {name: tf.identity(read(tensor)) for name, tensor in updates.items()}
        if schedule:
            results = [tf.identity(read(name)) for name in output_tensors(program)]
            new.update(self._apply_early(graph, read, schedule, new))
        else:
            grids = Grids(self._plan.ranges, values[BOUNDS])
            simulator = Simulator(self._plan, grids, read, learns=True)
            results = apply_plan(InputToOps(graph), simulator, detours)
        outputs = [tf.cast(y, port.dtype) for y, port in zip(results, program.outputs)]
        new.update(zip((state.read for state in program.states), results[len(outputs) :]))
        outputs = _with_gradients_for(outputs, list(values.values()))
        return Results([*outputs, *added[count:]], added[:count], new)

    def _apply_early(
        self, graph: tf.Graph, read: Callable[[str], tf.Tensor], schedule: Schedule, new: Values
    ) -> Values:
        """Rewires for the steps before the schedule's end. Returns new statistics and bounds."""
        extras, steps, bounds = self._program.training, read(STEPS), read(BOUNDS)
        is_live = None if schedule.freeze_bn_delay is None else steps < schedule.freeze_bn_delay
        consumers = InputToOps(graph)
        for name, tensor in {**extras.detours, **extras.norm_detours}.items():
            detour = read(tensor)
            if name in extras.norm_detours:
                detour = observing.switched(is_live, detour, read(f"{name}:0").op.inputs[0])
            take_detour(consumers, name, detour)
        # The first step only looks: calibration saw the activations under other statistics.
        is_on = observing.has_started(steps, max(schedule.quant_delay, 1))
        batch = ema_ranges.round_in_place(graph, self._plan, read, bounds, is_on)
        moved = {n: observing.switched(is_live, new[n], read(n)) for n in extras.norm_updates}
        moved[BOUNDS] = ema_ranges.moved(bounds, batch, steps, schedule.ema_decay)
        return {name: tf.stop_gradient(value) for name, value in moved.items()}

    def _view(self, detours: Mapping[str, str], updates: Mapping[str, str]) -> Graph:
        """Returns the program's graph. Its outputs are the losses, the masks, then all else."""
        program, extras, ops = self._program, self._program.training, self._plan.ops
        read = dict.fromkeys(name for s in ops for e in s.expressions for name in e.tensors())
        view = Graph(program.graph_def, output_tensors(program))
        inference = reachable((value.node for value in view.outputs), lambda node: node.producers)
        wanted = [*extras.losses, *extras.masks.values(), *output_tensors(program)]
        wanted += [*detours, *detours.values(), *updates.values()]
        wanted += [name for name in read if _is_in(view, name)]
        view.set_outputs(map(view.value, wanted))
        # A loss that training computes after dropout is computed without it in other modes.
        for name, tensor in extras.detours.items():
            if name not in detours and (value := view.value(tensor)).node not in inference:
                value.replace_uses(view.value(name))
        made = [*self._plan.inputs, *(y for op in ops for y in op.outputs)]
        bypass_shape_chains(view, {tensor.name for tensor in made})
        return view


def _is_in(view: Graph, name: str) -> bool:
    return name.partition(":")[0] in view.nodes


def _in_pieces(function: Any, size: int, values: Values, inputs: list[Any]) -> Results:
    """Runs piece after piece, each with the states and seeds that the one before left."""

    def run(piece: list[tf.Tensor], carried: dict[str, tf.Tensor]) -> Any:
        outputs, losses, updates = function({**values, **carried}, piece)
        return (outputs, losses), updates

    *specs, updated = function.structured_outputs
    carried = {name: values[name] for name in updated}
    (outputs, losses), updates = microbatches.in_pieces(run, inputs, size, carried, tuple(specs))
    outputs = [microbatches.joined(y, size, tf.shape(inputs[0])[0]) for y in outputs]
    outputs = _with_gradients_for(outputs, list(values.values()))
    return Results(outputs, list(map(tf.reduce_mean, losses)), updates)


def _with_gradients_for(outputs: list[tf.Tensor], sources: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Gives a gradient of zero to the sources that would get none, of which Keras would warn."""
    reals = [i for i, y in enumerate(outputs) if y.dtype.is_floating]
    pending = [outputs[i].op for i in reals]
    seen = set(pending)
    for op in pending:
        new = dict.fromkeys(x.op for x in gradients.reached_inputs(op) if x.op not in seen)
        seen.update(new)
        pending += new
    missed = [x for x in sources if x.dtype.is_floating and x.op not in seen]
    if not missed or not reals:
        return outputs
    tied = dict(zip(reals, tf.identity_n([*(outputs[i] for i in reals), *missed])))
    return [tied.get(i, y) for i, y in enumerate(outputs)]
