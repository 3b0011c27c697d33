"""Decides a graph's inputs and outputs, and cuts it there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import attributes, control_flow
from graph_transforms.attributes import Shape
from graph_transforms.cutting import cut
from graph_transforms.errors import GraphError, suggestion
from graph_transforms.graph import Graph, Value, parse_input, reachable
from graph_transforms.shapes import infer
from quantize.errors import ModelError
from quantize.sources.dead_code import shorten_names
from quantize.sources.safety import refusal
from quantize.sources.source import (
    PLACEHOLDERS,
    Draft,
    End,
    Request,
    Source,
    flat_structure,
    is_entry,
)
from quantize.sources.stateless import ASSIGNMENTS, VARIABLE_OPS

_OPTIMIZERS = ("Apply", "ResourceApply", "SparseApply", "ResourceSparseApply")
_MAX_LISTED = 10


def cut_out(source: Source, request: Request) -> Draft:
    """Returns the part of the source that was asked for, with its feeds bound and calls inlined."""
    masks = {} if request.inputs or request.outputs else source.masks
    extras = [*source.losses, *masks.values()]
    graph = Graph(source.graph_def, [*(end.tensor for end in source.outputs), *extras])
    named = [*request.inputs, *request.outputs, *request.feeds]
    if source.outputs:
        names = [parse_input(name)[0] for name in [*named, *(end.tensor for end in source.inputs)]]
        graph.prune(graph.nodes[name] for name in names if name in graph.nodes)
    control_flow.inline_calls(graph)
    declared = {end.name: graph.value(end.tensor) for end in source.inputs}
    results = {end.name: value for end, value in zip(source.outputs, graph.outputs)}
    losses = graph.outputs[len(source.outputs) :]
    known = {**results, **declared}
    known |= {name: graph.value(name) for name in named if parse_input(name)[0] in graph.nodes}
    shorten_names(graph)

    def find(names: Iterable[str]) -> dict[str, Value]:
        return {
            name.removesuffix(":0"): known.get(name) or _find(graph, name, known) for name in names
        }

    feeds = {name: value for name, value in request.feeds.items() if name not in source.bound}
    fed = find(feeds)
    inputs = find(request.inputs) or {k: v for k, v in declared.items() if v not in fed.values()}
    outputs = find(request.outputs) or results or _guess_outputs(graph, inputs.values(), source)
    graph.set_outputs([*outputs.values(), *losses])
    if source.outputs and (request.outputs or request.inputs):
        # These no longer hang on the outputs.
        graph.sink.set_control_inputs(node for node in graph if node.op in ASSIGNMENTS)
    if fed:
        control_flow.bind(
            graph, {value.name: feed for value, feed in zip(fed.values(), feeds.values())}
        )
    inputs = inputs or _guess_inputs(graph, request)
    ends = _cut_at(graph, inputs, source, request)
    keeps_inputs = not request.inputs and len(ends) == len(source.inputs)
    keeps_outputs = source.outputs and not request.outputs
    return Draft(
        graph,
        dict(source.variables),
        ends,
        list(outputs),
        source.input_structure if keeps_inputs else flat_structure(len(ends)),
        source.output_structure if keeps_outputs else flat_structure(len(outputs)),
        len(losses),
        masked=list(masks),
    )


def _find(graph: Graph, name: str, declared: Iterable[str]) -> Value:
    """Returns the tensor of that name, or the one that the layer of that name gives."""
    node_name = parse_input(name)[0]
    if node_name in graph.nodes:
        return graph.value(name)
    inside = dict.fromkeys(n for n in graph.sorted_nodes() if f"/{name}/" in f"/{n.name}")
    leaving = [
        value
        for node in inside
        for value in node.used_outputs
        if node.inputs and any(reader not in inside for reader in value.consumers)
    ]
    if len(leaving) == 1:
        return leaving[0]
    if leaving:
        raise ModelError(f"{name!r} gives several tensors. Name one of {_listed(leaving)}.")
    scopes = [scope for node in graph for scope in node.name.split("/")[:-1]]
    known = dict.fromkeys([*declared, *graph.nodes, *scopes])
    raise ModelError(f"The model has no node or layer {name!r}.{suggestion(node_name, known)}")


def _listed(values: Sequence[Value]) -> str:
    names = ", ".join(repr(value.name.removesuffix(":0")) for value in values[:_MAX_LISTED])
    return names + (f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else "")


def _guess_outputs(graph: Graph, inputs: Iterable[Value], source: Source) -> dict[str, Value]:
    """Returns the results that nothing reads: all of a frozen graph's, or the only one."""
    entries = [value.node for value in inputs] or filter(is_entry, graph)
    live = reachable(entries, lambda node: node.consumers)
    found = [
        node.output()
        for node in graph
        if node in live
        and node.inputs
        and not (node.used_outputs or node.control_users or refusal(node.op))
        and not (node.op in ASSIGNMENTS or node.op.startswith(_OPTIMIZERS) or node.op == "Exit")
        and not (node.op == "Identity" and node.inputs[0].node.op == "Switch")
        and getattr(attributes.op_def(node.op), "output_arg", True)
    ]
    is_training_graph = any(node.op.startswith(_OPTIMIZERS) for node in graph)
    if not found or is_training_graph or (source.variables and len(found) > 1):
        likely = [value for value in found if "gradients" not in value.name]
        hint = f" Nothing reads {_listed(likely)}." if likely else ""
        raise ModelError(f"The graph does not say which its outputs are. Give `outputs`.{hint}")
    # A call's results are all wanted, such as a detector's boxes, classes, scores and count.
    counts = {f.signature.name: len(f.signature.output_arg) for f in graph.library.function}
    found = [y.node.output(index) for y in found for index in range(counts.get(y.node.op, 1))]
    return {value.name.removesuffix(":0"): value for value in found}


def _guess_inputs(graph: Graph, request: Request) -> dict[str, Value]:
    """Returns the placeholders and pipelines behind the outputs, but for flags and rates."""
    needed = reachable(
        [graph.sink], lambda node: () if is_entry(node) else [value.node for value in node.inputs]
    )
    values = [
        value
        for node in graph
        if node in needed and is_entry(node)
        for value in node.used_outputs
        if any(reader in needed for reader in value.consumers)
    ]

    def shape(value: Value) -> Shape | None:
        return value.node.attr("shape", None) if value.node.op in PLACEHOLDERS else (None,)

    shaped = [value for value in values if shape(value)]
    possible = [value for value in values if shape(value) != ()]
    # A placeholder of unknown rank may be data or a setting. The number of arrays may tell.
    is_counted = len(possible) in (_count(request.data_specs), _count(request.input_shapes))
    if shaped and not is_counted:
        possible = shaped
    elif len(possible) > 1 and not is_counted:
        raise ModelError(
            f"The graph does not say which of {_listed(possible)} take data. Name those in "
            "`inputs`, and give the others a value in `feeds`."
        )
    if not (possible or values):
        raise ModelError("The outputs depend on no placeholder. Name the inputs in `inputs`.")
    return {value.name.removesuffix(":0"): value for value in possible or values}


def _count(nest: Any) -> int:
    """Returns how many inputs the data's specs, or a list or dict of shapes, stand for."""
    if isinstance(nest, tf.TensorSpec):
        return 1
    return 1 if any(isinstance(item, int) for item in nest or ()) else len(nest or ())


def _cut_at(graph: Graph, inputs: dict[str, Value], source: Source, request: Request) -> list[End]:
    """Makes a Placeholder of each input, with all that is known about its shape."""
    names = list(inputs)
    if not all(value.node.op in PLACEHOLDERS for value in inputs.values()):
        with contextlib.suppress(GraphError):  # What is cut off need not be valid.
            infer(graph, [value.node for value in inputs.values()])
    declared = {graph.value(e.tensor): e.shape for e in source.inputs if e.tensor in graph.nodes}
    specs, ends = {}, []
    for name, given, data in zip(names, request.shapes_for(names), request.data_for(names)):
        value = inputs[name]
        if value.node.op in VARIABLE_OPS:
            raise ModelError(f"The input {name!r} is a variable. Name a placeholder or a tensor.")
        shape = declared.get(value) or _own_shape(graph, value)
        if given is not None:
            if shape and not tf.TensorShape(shape[1:]).is_compatible_with(given[1:]):
                raise ModelError(
                    f"`input_shapes` gives {name!r} the shape {list(given)}, but the model takes "
                    f"{list(shape)}. Give its full shape, with the batch axis."
                )
            shape = with_sizes(given, shape) if shape else given
        elif data is not None and (shape is None or not is_entry(value.node)):
            shape = tuple(data.shape) if shape is None else with_sizes(shape, tuple(data.shape))
        if shape is None:
            raise ModelError(
                f"The model does not say what shape its input {name!r} has. Give `input_shapes`, "
                "such as [[1, 32, 32, 3]], or some data. If it is a setting, give it in `feeds`."
            )
        dtype = value.dtype or value.node.attr("dtype", tf.float32)
        specs[value.name] = (dtype, shape)
    given_data = zip(specs.values(), request.data_for(names))
    if any(spec == (tf.int32, ()) and data is not None for spec, data in given_data):
        # One position holds for a whole call, so each sample needs a call of its own.
        specs = {k: (t, (s[0] or 1, *s[1:]) if s else s) for k, (t, s) in specs.items()}
    placeholders = cut(graph, specs)
    for node in graph:
        node.specs = ()
    for name, placeholder, (dtype, shape) in zip(names, placeholders, specs.values()):
        ends.append(End(name, placeholder.node.name, shape, dtype))
    return ends


def _own_shape(graph: Graph, value: Value) -> Shape | None:
    if value.node.op not in PLACEHOLDERS:
        return value.shape
    shape = value.node.attr("shape", None)
    # The oldest graphs write an unknown shape as a scalar's.
    return None if shape == () and 0 < graph.versions.producer <= 21 else shape


def with_sizes(shape: Shape, sizes: Shape) -> Shape:
    """Fills the open sizes after the first from `sizes`, which may have an axis more or less."""
    rest = sizes[max(len(sizes) - len(shape) + 1, 0) :]
    if len(rest) != len(shape) - 1:
        return shape
    return (shape[0], *(own if own is not None else size for own, size in zip(shape[1:], rest)))
