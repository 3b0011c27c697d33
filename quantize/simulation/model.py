"""The Keras model that `prepare` returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph
from quantize.data import Samples
from quantize.errors import DataError, ModelError
from quantize.input_to_ops import InputToOps
from quantize.planning.plan import Plan
from quantize.program import Port, Program, Variable
from quantize.simulation.quantizers import Grids
from quantize.simulation.rewiring import apply_plan
from quantize.simulation.runner import Runner, input_tensors, output_tensors
from quantize.simulation.simulator import Simulator


class QuantizedModel(keras.Model):
    """Computes what the exported file will, and trains like any Keras model.

    It holds its own copy of the source's weights, and learns the ranges along with them.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        bounds: np.ndarray,
        sample_shapes: Sequence[Sequence[int]],
        tuning: Sequence[Variable] = (),
        examples: Samples | None = None,
        name: str = "quantized",
    ) -> None:
        """`tuning` has the variables that the plan reads besides the program's. `examples` are a
        few samples on which `export` checks the file; they are never saved."""
        super().__init__(name=name, dtype="float32", autocast=False)
        self.program = program
        self.plan = plan
        self.sample_shapes = tuple(map(tuple, sample_shapes))
        self.examples = examples
        self.output_names = [port.name for port in program.outputs]
        sources = [*program.variables, *tuning]
        self._tensor_names = tuple(variable.tensor for variable in sources)
        self.parameters = [self._add(v.name, v.value, v.trainable) for v in sources]
        self.states = [self._add(s.name, s.initial, False) for s in program.states]
        self.calibrated_bounds = self._add("calibrated_bounds", bounds.astype(np.float32), False)
        # In logarithms, so that one learning rate suits ranges of any size.
        self.range_stretch = self._add("range_stretch", np.zeros(bounds.shape, np.float32), True)
        self._functions = functools.cache(self._function)
        self.built = True

    def _add(self, name: str, value: np.ndarray, trainable: bool) -> keras.Variable:
        return self.add_weight(
            name=name.replace("/", "."),
            shape=value.shape,
            dtype=value.dtype.name,
            initializer=lambda shape, dtype: value,
            trainable=trainable,
            autocast=False,
            # Every replica computes the same update for these.
            aggregation="none" if trainable else "only_first_replica",
        )

    def bounds(self) -> tf.Tensor:
        """Returns the low and high end of each of the plan's ranges."""
        return self.calibrated_bounds * tf.exp(self.range_stretch)

    def parameter_values(self) -> dict[str, tf.Tensor]:
        """Returns the current weights, by the names under which the plan reads them."""
        return dict(zip(self._tensor_names, map(tf.convert_to_tensor, self.parameters)))

    def runner(self) -> Runner:
        """Returns an eager simulation of the model as it is now."""
        return Runner(self.program, self.plan, self.parameter_values(), self.bounds().numpy())

    def reset_states(self) -> None:
        """Puts a stateful model's state back to its start."""
        for variable, state in zip(self.states, self.program.states):
            variable.assign(state.initial)

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        training = bool(training)
        if training and self.program.training.refusal:
            raise ModelError(self.program.training.refusal)
        arrays = list(map(self._as_batch, self.program.inputs, self._flatten(inputs)))
        states = list(map(tf.convert_to_tensor, self.states))
        parameters = list(self.parameter_values().values())
        run = functools.partial(self._functions(training), states, parameters, self.bounds())
        if self.program.batch_size is None:
            outputs, losses, updates = run(arrays)
        else:
            outputs, losses, updates = self._in_pieces(run, arrays)
        for loss in losses:
            self.add_loss(loss)
        for variable, value in zip(self._updated(training), updates):
            variable.assign(value)
        return tf.nest.map_structure(outputs.__getitem__, self.program.output_structure)

    def _flatten(self, inputs: Any) -> list[Any]:
        ports, structure = self.program.inputs, self.program.input_structure
        if isinstance(inputs, Mapping) and all(port.name in inputs for port in ports):
            return [inputs[port.name] for port in ports]
        flat = tf.nest.flatten(inputs)
        if len(flat) != len(ports):
            names = ", ".join(port.name for port in ports)
            raise DataError(f"The model has {len(ports)} inputs ({names}), but got {len(flat)}.")
        if isinstance(inputs, Mapping) != isinstance(structure, Mapping):
            return flat
        return [x for _, x in sorted(zip(tf.nest.flatten(structure), flat), key=lambda p: p[0])]

    def _sample_shape(self, port: Port) -> tuple[int | None, ...]:
        return port.shape if self.program.batch_size == 0 else port.shape[1:]

    def _as_batch(self, port: Port, x: Any) -> tf.Tensor:
        x, shape = tf.cast(x, port.dtype), self._sample_shape(port)
        if x.shape.rank not in (None, len(shape) + 1) and None not in shape:
            # Samples may lack a channel axis, or carry a batch axis of their own.
            given, wanted = ([n for n in sizes if n != 1] for sizes in (x.shape[1:], shape))
            x = tf.reshape(x, [-1, *shape]) if given == wanted else x
        if not x.shape.is_compatible_with([None, *shape]):
            raise DataError(
                f"The input {port.name!r} takes batches of shape {(None, *shape)}, "
                f"but got {tuple(x.shape)}."
            )
        return x

    def _in_pieces(self, run: Any, arrays: list[tf.Tensor]) -> Any:
        """Runs a graph that takes a fixed number of samples on any number of them."""
        size, count = self.program.batch_size, tf.shape(arrays[0])[0]
        if self.states:
            return run(arrays)
        step = size or 1
        order = tf.range((count + step - 1) // step * step) % count
        pieces = [tf.gather(x, tf.reshape(order, [-1, size]) if size else order) for x in arrays]
        structure = run.func.get_concrete_function().structured_outputs
        dtypes = tf.nest.map_structure(lambda tensor: tensor.dtype, structure)
        outputs, losses, updates = tf.map_fn(run, pieces, fn_output_signature=dtypes)
        for i, y in enumerate(outputs):
            if size and y.shape.rank > 1:
                outputs[i] = tf.reshape(y, tf.concat([[-1], tf.shape(y)[2:]], 0))
                outputs[i] = outputs[i][:count] if y.shape[1] in (size, None) else outputs[i]
        return outputs, list(map(tf.reduce_mean, losses)), [value[-1] for value in updates]

    def _updated(self, training: bool) -> list[keras.Variable]:
        variables = dict(zip(self._tensor_names, self.parameters))
        names = self.program.training.updates if training else ()
        return [*self.states, *(variables[name] for name in names)]

    def _function(self, training: bool) -> Any:
        """Returns the simulation as a stateless function.

        It has a graph of its own because a tape that is open during rewiring would record the
        edges as they were before.
        """

        def specs(variables: Sequence[keras.Variable]) -> list[tf.TensorSpec]:
            return [tf.TensorSpec(v.shape, v.dtype) for v in variables]

        signature = [
            specs(self.states),
            specs(self.parameters),
            tf.TensorSpec(self.calibrated_bounds.shape),
            [tf.TensorSpec(port.shape, port.dtype) for port in self.program.inputs],
        ]

        def simulate(states: Any, parameters: Any, bounds: Any, inputs: Any) -> Any:
            return self._build(
                dict(zip(self._tensor_names, parameters)), bounds, [*inputs, *states], training
            )

        return tf.function(simulate, input_signature=signature, autograph=False)

    def _build(
        self,
        parameters: dict[str, tf.Tensor],
        bounds: tf.Tensor,
        inputs: list[tf.Tensor],
        training: bool,
    ) -> Any:
        program, extras = self.program, self.program.training
        detours, updates = (extras.detours, extras.updates) if training else ({}, {})
        feeds = dict(zip(input_tensors(program), inputs))
        feeds.update((v.tensor, parameters[v.tensor]) for v in program.variables)
        wanted = [*output_tensors(program), *extras.losses, *detours.values(), *updates.values()]
        graph = _import(program, feeds, wanted)

        def read(name: str) -> tf.Tensor:
            return parameters[name] if name in parameters else graph.get_tensor_by_name(name)

        # Read through ops of their own, these follow the rewiring as any consumer does.
        losses = [tf.identity(read(name)) for name in extras.losses]
        new_values = [tf.identity(read(name)) for name in updates.values()]
        simulator = Simulator(self.plan, Grids(self.plan.ranges, bounds), read)
        results = apply_plan(InputToOps(graph), simulator, detours)
        count = len(program.outputs)
        outputs = [tf.cast(y, port.dtype) for y, port in zip(results, program.outputs)]
        return outputs, losses, [*results[count:], *new_values]


def _import(program: Program, feeds: Mapping[str, tf.Tensor], wanted: Sequence[str]) -> tf.Graph:
    """Adds the program's nodes to the default graph under their own names."""
    view = Graph(program.graph_def, wanted)
    fed = {view.value(name).node: tensor for name, tensor in feeds.items()}
    view.prune(keep=fed)
    input_map = {}
    for node, tensor in fed.items():
        # An Identity keeps the name by which the plan knows the tensor.
        source = view.add("Placeholder", "fed", dtype=tensor.dtype)
        input_map[source.output().name] = tensor
        node.op = "Identity"
        for attr in node.attr_names:
            node.remove_attr(attr)
        node.set_attr("T", tensor.dtype)
        node.set_inputs([source.output()])
    tf.graph_util.import_graph_def(view.to_graph_def(), input_map, name="")
    return tf.compat.v1.get_default_graph()
