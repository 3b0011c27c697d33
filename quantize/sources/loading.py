"""The one path from any model to a Program."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import collector
from graph_transforms.attributes import Shape
from graph_transforms.duplicates import merge_duplicates
from graph_transforms.errors import GraphError, suggestion
from graph_transforms.graph import Graph
from graph_transforms.shapes import infer
from quantize import tf_internals
from quantize.errors import ModelError
from quantize.ir.program import Port, Program, State, Training
from quantize.litert.decoding import DecodedFile, is_tflite
from quantize.sources import (
    batches,
    compressed_layers,
    dead_code,
    safety,
    signatures,
    simplifying,
    tflite,
)
from quantize.sources.ends import cut_out, with_sizes
from quantize.sources.float32 import make_plain
from quantize.sources.readers import read
from quantize.sources.source import Draft, Request, Source
from quantize.sources.training import merge, training_tensors

_KEYWORDS = ("inputs", "input_shapes", "outputs", "feeds", "signature", "custom_objects")


@collector.paused()
def load(
    model: Any,
    *,
    data_specs: Any = None,
    inputs: Sequence[str] | None = None,
    input_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    feeds: Mapping[str, Any] | None = None,
    signature: str | Sequence[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    training: bool = True,
) -> Program:
    """Returns a model, or the model in a file, as a Program. The model is left unchanged.

    Args:
      model: A Keras model, tf.Module, function, GraphDef, session, or the path of a saved one.
        A Program is returned as it is: the other keywords went into it.
      data_specs: The data's nest of TensorSpecs, for what the model does not declare.
      inputs: Names of tensors, nodes or layers to start at.
      input_shapes: Each input's full shape, as a list or by name. None marks a size that varies.
      outputs: Names of tensors, nodes or layers to end at.
      feeds: Fixed values for placeholders.
      signature: The SavedModel signature, or the module's method, or a list of them.
      custom_objects: The classes that a Keras file needs.
      training: Whether to fill `Program.training`.

    Raises:
      ModelError: if the model cannot be read as asked.
      FileNotFoundError: if there is no such file.
    """
    if isinstance(model, Program):
        return model
    if not isinstance(feeds, Mapping | None):
        raise ModelError(f"feeds is {feeds!r}, but must be a dict of placeholders and values.")
    request = Request(
        data_specs,
        _names(inputs),
        input_shapes,
        _names(outputs),
        dict(zip(_names(list(feeds or ())), (feeds or {}).values())),
        signature if isinstance(signature, str) else None,
        custom_objects,
    )
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    with _as_model_errors(path), compressed_layers.unwrap(model):
        file = DecodedFile(model) if is_tflite(model) else None
        if file and signature is None:
            signature = tflite.default_signatures(file, request)
        if isinstance(signature, str | None):
            source = read(model, request)
        else:
            source, request = signatures.read(model, request, signature)
        source = make_plain(source)
        draft, batch_size = _inference(source, request)
        added = Training()
        if training:
            draft, added = _with_training(draft, source, request)
            added = dataclasses.replace(added, own_methods=source.own_methods)
        program = _program(draft, added, batch_size)
        if file:
            program = dataclasses.replace(program, origin=tflite.origin(file, request))
        return program if isinstance(signature, str | None) else signatures.labelled(program)


def check_keywords(function: str, keywords: Iterable[str]) -> None:
    """Refuses what a function would pass on to `load`, if users cannot give it."""
    for keyword in keywords:
        if keyword not in _KEYWORDS:
            hint = suggestion(keyword, _KEYWORDS)
            raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}.{hint}")


def _names(given: Any) -> list[str]:
    items = [given] if isinstance(given, str) or hasattr(given, "name") else given or ()
    # A Keras tensor has no name in the traced graph, but its layer has.
    named = (tf_internals.layer_of(item) for item in items)
    return [item if isinstance(item, str) else item.name for item in named]


@contextlib.contextmanager
def _as_model_errors(path: str | None) -> Iterator[None]:
    try:
        yield
    except (GraphError, ModelError) as error:
        is_named = path is None or path.rstrip("/") in str(error)
        message = str(error) if is_named else f"{path}: {error}"
        if "but is rank" in message:
            message += " An input that has no batch axis needs its shape in `input_shapes`."
        raise ModelError(message) from error.__cause__


def _draft(source: Source, request: Request, shapes: Sequence[Shape], may_be_frozen: bool) -> Draft:
    """Returns the source cut and simplified, with `shapes` for its inputs if they are given."""
    draft = cut_out(source, request)
    for index, shape in enumerate(shapes):
        end = draft.inputs[index] = dataclasses.replace(draft.inputs[index], shape=shape)
        draft.graph.node(end.tensor).set_attr("shape", tf.TensorShape(shape))
    simplifying.simplify(draft, source, may_be_frozen=may_be_frozen)
    return draft


def _inference_draft(source: Source, request: Request, shapes: Sequence[Shape] = ()) -> Draft:
    draft = _draft(source, request, shapes, may_be_frozen=source.training is None)
    simplifying.drop_unread_states(draft)
    infer(draft.graph)
    return draft


def _inference(source: Source, request: Request) -> tuple[Draft, int | None]:
    """Returns the inference graph with its sizes as open as they can be, and its batch size."""
    draft = _inference_draft(source, request)
    safety.check_weights(v for name, v in draft.variables.items() if name in draft.graph.nodes)
    data = request.data_for([end.name for end in draft.inputs])
    sized = [
        with_sizes(shape, tuple(spec.shape)) if shape and spec is not None else shape
        for shape, spec in zip(draft.input_shapes, data)
    ]
    if sized != draft.input_shapes and (loops := simplifying.count_loops(draft.graph)):
        bound = _inference_draft(source, request, sized)
        draft = bound if simplifying.count_loops(bound.graph) < loops else draft

    size = batches.batch_size(draft, data, source.has_batch_axis)
    hidden = batches.hidden_batch_size(draft) if size is None else None
    if hidden and not batches.agree(draft, draft, 1, sized):
        with contextlib.suppress(GraphError):
            shapes = [(hidden, *shape[1:]) for shape in draft.input_shapes]
            draft, size = _inference_draft(source, request, shapes), hidden
    # A branch or loop decides once for a whole batch, which a few probes may not show.
    if size and not draft.written and not simplifying.has_control_flow(draft.graph):
        for freed in _with_any_batch(draft, size, source, request):
            is_flat = not simplifying.has_control_flow(freed.graph)
            if is_flat and batches.agree(draft, freed, size, sized):
                return freed, None
    return draft, size


def _with_any_batch(draft: Draft, size: int, source: Source, request: Request) -> Iterator[Draft]:
    """Yields forms of the graph that may take any batch size."""
    shapes = [(None, *shape[1:]) for shape in draft.input_shapes]
    if source.takes_any_batch:
        with contextlib.suppress(GraphError):
            yield _inference_draft(source, request, shapes)
    if source.training is None:  # A training trace would still have the size in it.
        graph = Graph(draft.graph.to_graph_def(), [value.name for value in draft.graph.outputs])
        ends = [dataclasses.replace(end, shape=s) for end, s in zip(draft.inputs, shapes)]
        freed = dataclasses.replace(draft, graph=graph, inputs=ends)
        with contextlib.suppress(GraphError):
            infer(graph)
            batches.free_batch(freed, size)
            simplifying.fold(graph)
            merge_duplicates(graph)
            yield freed


def _with_training(draft: Draft, source: Source, request: Request) -> tuple[Draft, Training]:
    try:
        if source.refusal is not None:
            raise ModelError(source.refusal)
        if source.training is None:
            return draft, Training()
        trace = _draft(
            make_plain(source.training()), request, draft.input_shapes, may_be_frozen=False
        )
        merged, added = merge(draft, trace)
    except (GraphError, ModelError) as error:
        return draft, Training(
            refusal=f"The model cannot be trained as it is: {str(error).rstrip('.')}. It can "
            "still be calibrated and exported without `fit`."
        )
    for new, old in zip(merged.graph.outputs, draft.graph.outputs):
        new.node.specs = old.node.specs if new.node.op == old.node.op else [(old.dtype, old.shape)]
    return merged, added


def _program(draft: Draft, training: Training, batch_size: int | None) -> Program:
    graph = draft.graph
    for end in draft.inputs:  # An input stays though nothing reads it, since the data has it.
        if end.tensor not in graph.nodes:
            graph.add("Placeholder", end.tensor, dtype=end.dtype, shape=tf.TensorShape(end.shape))
    results = graph.outputs
    outputs: list[Port] = []
    for name, value in zip(draft.output_names, results):
        shape, dtype = value.shape, value.dtype or tf.float32
        if shape is None:
            raise ModelError(
                f"The rank of the output {name!r} is not known. Give every size in `input_shapes`."
            )
        if value.node.op == "Placeholder" or any(port.tensor == value.name for port in outputs):
            value = graph.add("Identity", f"{value.node.name}/output", [value], T=dtype).output()
        outputs.append(Port(name, value.name, shape, dtype.name))
    states = [
        State(draft.variables[name].name, f"{name}:0", write.name, draft.variables[name].value)
        for name, write in zip(draft.written, results[len(outputs) :])
    ]
    variables = [
        dataclasses.replace(variable, tensor=f"{name}:0")
        for name, variable in draft.variables.items()
        if name not in draft.written and getattr(graph.nodes.get(name), "op", "") == "Placeholder"
    ]
    inputs = [
        Port(end.name, f"{end.tensor}:0", end.shape or (), tf.as_dtype(end.dtype).name)
        for end in draft.inputs
    ]
    return Program(
        graph.to_graph_def(graph.sorted_nodes()),
        tuple(inputs),
        tuple(outputs),
        draft.input_structure,
        draft.output_structure,
        tuple(variables),
        tuple(states),
        training,
        batch_size,
    )


def specialize(program: Program, shapes: Sequence[Shape] | Mapping[str, Shape]) -> Program:
    """Returns the program with the open sizes of its inputs bound, but for the batch's.

    `shapes` has each input's shape, with or without the batch axis, in order or by name.
    """
    given = Request(input_shapes=shapes).shapes_for([port.name for port in program.inputs])
    inputs = [_bound(port, shape, program) for port, shape in zip(program.inputs, given)]
    if tuple(inputs) == program.inputs:
        return program
    named = [
        *(port.tensor for port in (*program.outputs, *program.inputs)),
        *(name for state in program.states for name in (state.read, state.write)),
        *training_tensors(program.training),
    ]
    graph = Graph(program.graph_def, named)
    # Until the end, the detours wear an op that no pass removes or merges.
    added = program.training
    detours = [graph.value(name).node for name in (*added.detours, *added.norm_detours)]
    for node in detours:
        node.op = "PreventGradient"
        node.set_attr("message", node.name)
    with _as_model_errors(None):
        for port in inputs:
            graph.value(port.tensor).node.set_attr("shape", tf.TensorShape(port.shape))
        simplifying.flatten(graph)
        simplifying.fold(graph, keep=lambda node: node.op == "PreventGradient")
        dead_code.drop_identities(graph)
        merge_duplicates(graph)
        infer(graph)
    for node in detours:
        node.op = "Identity"
        node.remove_attr("message")
    moved = dict(zip(named, graph.outputs))

    def tensor(name: str) -> str:
        return moved[name].name

    def pairs(old: Mapping[Any, str]) -> dict[Any, str]:
        return {key: tensor(value) for key, value in old.items()}

    outputs = [
        dataclasses.replace(p, tensor=tensor(p.tensor), shape=moved[p.tensor].shape or p.shape)
        for p in program.outputs
    ]
    return dataclasses.replace(
        program,
        graph_def=graph.to_graph_def(graph.sorted_nodes()),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        variables=tuple(v for v in program.variables if v.tensor[:-2] in graph.nodes),
        states=tuple(dataclasses.replace(s, write=tensor(s.write)) for s in program.states),
        training=dataclasses.replace(
            added,
            detours=pairs(added.detours),
            losses=tuple(map(tensor, added.losses)),
            updates=pairs(added.updates),
            norm_detours=pairs(added.norm_detours),
            norm_updates=pairs(added.norm_updates),
            masks=pairs(added.masks),
        ),
    )


def _bound(port: Port, shape: Shape | None, program: Program) -> Port:
    if shape is None or not port.shape:
        return port
    kept = 0 if program.batch_size == 0 else 1
    sizes = shape[kept:] if len(shape) == len(port.shape) else shape
    own = tf.TensorShape(port.shape[kept:])
    if not own.is_compatible_with(sizes):
        raise ModelError(f"The input {port.name!r} takes {list(port.shape)}, not {list(shape)}.")
    return dataclasses.replace(port, shape=(*port.shape[:kept], *own.merge_with(sizes)))
