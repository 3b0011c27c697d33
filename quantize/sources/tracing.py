"""Traces a Python callable to a graph whose variables are named nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, GraphDef, Node
from quantize import tf_internals
from quantize.errors import ModelError
from quantize.ir.program import Variable
from quantize.sources import custom_gradients
from quantize.sources.source import End, Source, index_structure, leaves, packed
from quantize.sources.vocabularies import inline_lookups

# Takes the nest of inputs and `training`; returns the nest of outputs and the losses.
Call = Callable[[Any, bool], tuple[Any, Sequence[Any]]]


class Description(NamedTuple):
    variable: Any  # A tf.Variable.
    name: str
    trainable: bool
    constraint: Callable[[tf.Tensor], tf.Tensor] | None = None


@dataclasses.dataclass
class Tracer:
    """Traces one model, once for each mode."""

    call: Call
    specs: Any  # A nest of TensorSpecs.
    input_names: Sequence[str]
    output_names: Sequence[str] = ()
    # Lists the variables about which the model knows more than they do.
    describe: Callable[[], Sequence[Description]] = tuple
    variables: dict[int, Variable] = dataclasses.field(default_factory=dict)
    _has_custom_gradients: bool = False

    def source(self, has_training_mode: bool) -> Source:
        source = self._trace(False, False)
        if has_training_mode or self._has_custom_gradients:
            return dataclasses.replace(
                source, training=lambda: self._trace(True, has_training_mode)
            )
        return source

    def _trace(self, training: bool, has_training_mode: bool) -> Source:
        def run(*flat: tf.Tensor) -> Any:
            outputs, losses = self.call(packed(self.specs, flat), training and has_training_mode)
            masks = (tf_internals.mask_of(y) for y in leaves(outputs))
            return (
                outputs,
                [_scalar(tf.cast(loss, tf.float32)) for loss in losses],
                {i: mask for i, mask in enumerate(masks) if training and tf.is_tensor(mask)},
                custom_gradients.stand_ins(flat, training),
            )

        specs = [
            tf.TensorSpec(spec.shape, spec.dtype, node_name(name))
            for spec, name in zip(leaves(self.specs), self.input_names)
        ]
        traced = _concrete_function(run, specs)
        outputs, losses, masks, stand_ins = traced.structured_outputs
        self._has_custom_gradients = bool(custom_gradients.find(traced.graph))
        flat = leaves(outputs)
        if not flat or not all(isinstance(output, tf.Tensor) for output in flat):
            raise ModelError(f"The model must return dense tensors, but it returns {outputs!r}.")
        graph = Graph(traced.graph.as_graph_def(), [t.name for t in traced.outputs])
        for name, value in zip(sorted(stand_ins, reverse=True), reversed(graph.outputs)):
            graph.value(name).replace_uses(value)
        inputs = [graph.node(tensor.op.name) for tensor in traced.inputs[: len(specs)]]
        variables = self._name_variables(graph, traced)
        names, extras = self.output_names, graph.outputs[len(flat) :]
        results = leaves(tf.nest.pack_sequence_as(outputs, graph.outputs[: len(flat)]))
        if len(names) != len(flat) or _has_keys(outputs):
            names = leaf_names(outputs, "output")
        return Source(
            graph.to_graph_def(),
            variables,
            [End(name, node.name) for name, node in zip(self.input_names, inputs)],
            [End(name, value.name) for name, value in zip(names, results)],
            index_structure(self.specs),
            index_structure(outputs),
            [value.name for value in extras[: len(losses)]],
            {i: value.name for i, value in zip(sorted(masks), extras[len(losses) :])},
            is_traced=True,
        )

    def _name_variables(self, graph: Graph, traced: Any) -> dict[str, Variable]:
        """Turns captures into variable nodes and constants."""
        seen = [Description(v, v.name.removesuffix(":0"), v.trainable) for v in traced.variables]
        known = {id(_handle(entry[0])): entry for entry in (*seen, *self.describe())}
        taken = {variable.tensor for variable in self.variables.values()}
        variables, tables = {}, []
        for captured, placeholder in zip(
            traced.captured_inputs, traced.inputs[len(self.input_names) :]
        ):
            old = graph.node(placeholder.op.name)
            if captured.dtype != tf.resource:
                new = graph.add_constant(f"{old.name}/value", captured.numpy()).node
            elif (variable := self._variable(captured, known, old, taken)) is None:
                tables.append((old, captured))
                continue
            else:
                if variable.tensor in graph.nodes:
                    graph.rename(graph.node(variable.tensor), graph.unique_name(variable.tensor))
                new = graph.add(
                    "VarHandleOp",
                    variable.tensor,
                    dtype=tf.as_dtype(variable.value.dtype),
                    shape=tf.TensorShape(variable.value.shape),
                    shared_name=variable.tensor,
                )
                variables[new.name] = variable
            old.output().replace_uses(new.output())
            graph.remove([old])
        for table, handle in tables:  # One that stays is refused if the outputs need it.
            inline_lookups(graph, table, handle)
        return variables

    def _variable(
        self, handle: Any, known: Mapping[int, Any], node: Node, taken: set[str]
    ) -> Variable | None:
        if id(handle) not in self.variables:
            data = tf_internals.get_eager_safe_handle_data(handle)
            if data is None or len(contents := data.shape_and_type) != 1:
                return None
            unknown = Description(None, node.name, False)
            variable, name, trainable, constraint = known.get(id(handle), unknown)
            if isinstance(variable, tf.distribute.DistributedValues):
                value = variable.read_value()  # Replicas may each hold their own statistics.
            else:
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=contents[0].dtype)
            tensor, count = node_name(name), 0
            while tensor in taken or tensor in self.input_names:
                count += 1
                tensor = f"{node_name(name)}_{count}"
            taken.add(tensor)
            graph_def = _traced_constraint(constraint, value) if constraint and trainable else None
            self.variables[id(handle)] = Variable(
                tensor, name, np.asarray(value.numpy()), trainable, graph_def
            )
        return self.variables[id(handle)]


def _traced_constraint(constraint: Callable[[tf.Tensor], tf.Tensor], value: tf.Tensor) -> GraphDef:
    """Returns a constraint as a graph, which can be saved without the code that made it."""

    def constrain(before: tf.Tensor) -> tf.Tensor:
        after = constraint(tf.cast(before, value.dtype))
        return tf.identity(tf.cast(after, tf.float32), name="after")

    with tf.init_scope():
        traced = _concrete_function(constrain, [tf.TensorSpec(value.shape, name="before")])
        if traced.captured_inputs:  # A pruning mask, say.
            traced = tf_internals.convert_variables_to_constants_v2(traced)
    graph_def = traced.graph.as_graph_def()
    graph_def.ClearField("debug_info")
    return graph_def


def _scalar(loss: tf.Tensor) -> tf.Tensor:
    return loss if loss.shape.rank == 0 else tf.reduce_sum(loss)


def _concrete_function(run: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    try:
        try:
            return tf.function(run, autograph=False).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError:
            # Autograph is slow, and only Python control flow on tensors needs it.
            return tf.function(run).get_concrete_function(*specs)
    except ModelError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        shapes = ", ".join(f"{spec.name}: {spec.dtype.name} {spec.shape}" for spec in specs)
        raise ModelError(
            f"The model could not be traced on ({shapes}). Check the data or `input_shapes`, and "
            f"that the model runs inside tf.function. It raised {type(error).__name__}: {error}"
        ) from error


def _handle(variable: Any) -> Any:
    """Returns the handle that a trace captures for a tf.Variable, mirrored or not."""
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return (variable.values[0] if is_mirrored else variable).handle


def node_name(name: str) -> str:
    """Returns the nearest name that TensorFlow accepts for a node."""
    legal = "".join(c if c.isascii() and (c.isalnum() or c in "_./-") else "_" for c in name)
    return legal if legal[:1].isalnum() else f"x{legal}"


def _has_keys(nest: Any) -> bool:
    return any(isinstance(step, str) for path in _paths(nest) for step in path)


def _paths(nest: Any) -> list[tuple[Any, ...]]:
    paths = list(tf_internals.yield_flat_paths(nest))
    keys = list(nest) if isinstance(nest, Mapping) else None
    return sorted(paths, key=lambda path: keys.index(path[0])) if keys else paths


def leaf_names(nest: Any, stem: str) -> list[str]:
    """Names the leaves of a nest by their keys, or else by `stem` and their position."""
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else (stem, *(path or [0]))))
        for path in _paths(nest)
    ]
