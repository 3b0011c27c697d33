"""Reads SavedModels from their protos. Loading one with TensorFlow would run its init ops."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.attributes import AttrValue
from graph_transforms.checkpoints import read_tensors
from graph_transforms.errors import suggestion
from graph_transforms.graph import Graph, Value
from graph_transforms.models import read_serving_graph
from quantize import tf_internals
from quantize.errors import ModelError
from quantize.sources import checkpoints
from quantize.sources.source import End, Request, Source

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def choose_signature(names: Sequence[str], wanted: str | None) -> str:
    names = sorted(name for name in names if not name.startswith("__"))
    if wanted is not None and wanted not in names:
        raise ModelError(
            f"The model has no signature {wanted!r}; it has {names}.{suggestion(wanted, names)}"
        )
    if wanted is None and "serving_default" in names:
        return "serving_default"
    if wanted is None and len(names) != 1:
        raise ModelError(
            f"The model has no default signature. Give one of {names} as `signature`."
            if names
            else "The model has no signature. Save it with one, or give `inputs` and `outputs`."
        )
    return wanted or names[0]


def read(file: pathlib.Path, request: Request) -> Source:
    meta = read_serving_graph(file)
    keys = checkpoints.saver_keys(meta)
    prefix = file.parent / "variables" / "variables"
    tensors = read_tensors(prefix, [*keys.values(), _OBJECT_GRAPH]) if keys else {}
    nodes = _variable_nodes(tensors, keys)
    trainable = checkpoints.trainable_nodes(meta)
    trainable.update(nodes[i] for i in _trainable_objects(meta.object_graph_def) if i in nodes)
    source = Source(meta.graph_def, checkpoints.variables_from(tensors, keys, trainable))
    is_cut = request.inputs and request.outputs and request.signature is None
    if is_cut and "serving_default" not in meta.signature_def:
        return source
    signature = meta.signature_def[choose_signature(list(meta.signature_def), request.signature)]
    inputs, outputs = _ends(signature.inputs), _ends(signature.outputs)
    source = dataclasses.replace(
        source,
        inputs=inputs,
        outputs=outputs,
        input_structure=_structure(inputs),
        output_structure=_structure(outputs),
    )
    if request.signature in (None, "serving_default"):
        training = _keras_training(source, meta.object_graph_def, nodes)
        source = dataclasses.replace(source, training=training, is_traced=training is not None)
    return source


def _ends(infos: Mapping[str, Any]) -> list[End]:
    if sparse := [key for key, info in infos.items() if not info.name]:
        raise ModelError(f"The signature's {sparse[0]!r} is not a dense tensor. Give another one.")
    return [
        End(key, info.name, attributes.shape_tuple(tf.TensorShape(info.tensor_shape)))
        for key, info in sorted(infos.items(), key=lambda item: _natural_order(item[0]))
    ]


def _natural_order(name: str) -> tuple[str, int, str]:
    """Puts "output_2" before "output_10", since a signature keeps no order of its own."""
    stem = name.rstrip("0123456789")
    return stem, len(name), name


def _structure(ends: Sequence[End]) -> Any:
    return 0 if len(ends) == 1 else {end.name: index for index, end in enumerate(ends)}


def _variable_nodes(tensors: Mapping[str, Any], keys: Mapping[str, str]) -> dict[int, str]:
    """Returns the graph node for each variable of a TF2 object graph, by its number there."""
    if _OBJECT_GRAPH not in tensors:
        return {}
    objects = tf_internals.TrackableObjectGraph.FromString(tensors[_OBJECT_GRAPH])
    names = {key: name for name, key in keys.items()}
    return {
        index: names[attribute.checkpoint_key]
        for index, item in enumerate(objects.nodes)
        for attribute in item.attributes
        if attribute.checkpoint_key in names
    }


def _trainable_objects(saved: Any) -> list[int]:
    """Keras lists what it trains, since freezing a layer does not show on its variables."""
    for child in saved.nodes[0].children if saved.nodes else ():
        if child.local_name == "trainable_variables":
            return [item.node_id for item in saved.nodes[child.node_id].children]
    return [index for index, item in enumerate(saved.nodes) if item.variable.trainable]


def _keras_training(
    source: Source, saved: Any, variables: Mapping[int, str]
) -> Callable[[], Source] | None:
    """Returns a builder of the training mode, if Keras 2 saved one along with its losses."""

    def children(item: Any) -> dict[str, Any]:
        return {child.local_name: saved.nodes[child.node_id] for child in item.children}

    root = children(saved.nodes[0]) if saved.nodes else {}
    if (call := root.get("call_and_return_all_conditional_losses")) is None:
        return None
    specs = {}
    for name in call.function.concrete_functions:
        signature = saved.concrete_functions[name].canonicalized_input_signature
        arguments = tf.nest.flatten(tf_internals.decode_proto(signature))
        if any(argument is True for argument in arguments):
            specs[name] = [item for item in arguments if isinstance(item, tf.TensorSpec)]
    if not specs:
        return None

    def build() -> Source:
        # One trace takes the inputs under the names that the signature has.
        inputs = {end.name: end.tensor for end in source.inputs}
        name = max(specs, key=lambda key: sum(spec.name in inputs for spec in specs[key]))
        graph = Graph(source.graph_def)
        order = [spec.name for spec in specs[name]] if len(inputs) > 1 else list(inputs)
        if sorted(order) != sorted(inputs):
            raise ModelError("its saved training function takes other inputs than its signature")
        arguments = [graph.value(inputs[key]) for key in order]
        results = _call(graph, saved, name, arguments, variables)
        count = len(source.outputs)
        losses = results[count:]
        for regularizer in children(root["regularization_losses"]).values():
            losses += _call(graph, saved, regularizer.function.concrete_functions[0], [], variables)
        outputs = [End(end.name, value.name) for end, value in zip(source.outputs, results)]
        return dataclasses.replace(
            source,
            graph_def=graph.to_graph_def(),
            outputs=outputs,
            losses=[loss.name for loss in losses],
            is_traced=True,
        )

    return build


def _call(
    graph: Graph, saved: Any, name: str, arguments: list[Value], variables: Mapping[int, str]
) -> list[Value]:
    """Adds a call of a saved function, with the variables and constants that it captured."""
    for index in saved.concrete_functions[name].bound_inputs:
        node = variables.get(index) or saved.nodes[index].constant.operation
        if not node:
            raise ModelError("its saved training function captures more than variables")
        arguments = [*arguments, graph.value(node)]
    signature = next(f.signature for f in graph.library.function if f.signature.name == name)
    call = graph.add(
        "StatefulPartitionedCall",
        "StatefulPartitionedCall",
        arguments,
        Tin=[tf.as_dtype(argument.type) for argument in signature.input_arg],
        Tout=[tf.as_dtype(result.type) for result in signature.output_arg],
        f=AttrValue(func={"name": name}),
    )
    return [call.output(index) for index in range(len(signature.output_arg))]
