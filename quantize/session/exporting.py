"""From a session to a `.tflite` file, or to a frozen graph with FakeQuant nodes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import TransformGraph, signatures
from graph_transforms.control_flow.functions import drop_unused_functions
from graph_transforms.graph import Graph, GraphDef, Value
from quantize.eager import eager_mode
from quantize.errors import ModelError
from quantize.ir.program import Variable
from quantize.litert.exporting import ExportReport, export
from quantize.preparation import prepare
from quantize.session import fake_quants
from quantize.session.branches import Surfaced, is_in_loop
from quantize.session.inference import Inference, without_edits
from quantize.session.records import Record, by_name, read_records, variables_of
from quantize.session.rewriting import storage_bits
from quantize.sources import stateless
from quantize.sources.source import Draft


def export_session(
    session: tf.compat.v1.Session,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    data: Any = None,
    feeds: Mapping[Any, Any] | None = None,
    allow_float: bool = False,
    target: str = "litert",
    **options: Any,
) -> ExportReport:
    """Writes a session's network as a checked, full-integer `.tflite` file.

    Args:
      session: One whose graph `create_eval_graph` or `create_training_graph` has rewritten.
      inputs: The tensors, or their names, at which the file starts.
      outputs: Those at which it ends.
      path: The file to write.
      data: Samples, for ranges that were not trained and cannot be derived.
      feeds: Fixed values for placeholders other than those of dropout and batch norm.
      allow_float: As for `prepare`.
      target: As for `prepare`.
      **options: Those of `export`, such as `input_type` or `input_shapes`.
    """
    records = read_records(session.graph)
    inputs, outputs = _names(inputs), _names(outputs)
    feeds = dict(zip(_names(list(feeds or ())), (feeds or {}).values()))
    graph_def = _with_trained_ranges(session, records, [*inputs, *feeds], outputs)
    outputs = list(map(_node_name, outputs))
    widths: dict[str, Any] = {}
    if records:
        widths["weight_bits"] = records[0].weight_bits
        widths["activation_bits"] = storage_bits(records[0].activation_bits)
    with eager_mode():
        qmodel = prepare(
            graph_def,
            data,
            inputs=inputs,
            outputs=outputs,
            input_shapes=options.get("input_shapes"),
            feeds=feeds,
            allow_float=allow_float,
            target=target,
            **widths,
        )
        return export(qmodel, path, **options)


def freeze_session(
    session: tf.compat.v1.Session, inputs: Sequence[Any], outputs: Sequence[Any]
) -> GraphDef:
    """Returns the inference graph, with batch norm folded and standard FakeQuant nodes."""
    records = read_records(session.graph)
    inputs, outputs = _names(inputs), _names(outputs)
    graph_def = _with_trained_ranges(session, records, inputs, outputs, with_fixed=True)
    outputs = list(map(_node_name, outputs))
    with eager_mode():
        graph_def = TransformGraph(graph_def, inputs, outputs, ["optimize_for_inference"])
        graph = Graph(graph_def, outputs)
        if records:
            fake_quants.mark_weights(graph, records[0].weight_bits)
    return graph.to_graph_def(graph.sorted_nodes())


def _names(given: Any) -> list[str]:
    items = [given] if isinstance(given, str) or hasattr(given, "name") else given
    return [getattr(item, "name", item).removesuffix(":0") for item in items]


def _with_trained_ranges(
    session: tf.compat.v1.Session,
    records: list[Record],
    inputs: list[str],
    outputs: list[str],
    with_fixed: bool = False,
) -> GraphDef:
    """Returns the frozen float graph at inference, with a FakeQuant at each trained range."""
    graph = session.graph
    view = without_edits(graph, records)
    for name in inputs:
        view.value(name)
    view.set_outputs(map(view.value, outputs))
    dtypes = [value.dtype for value in view.outputs]
    Inference(graph, view)
    sites = by_name(site for record in records for site in record.sites)
    values = _values(session, [name for site in sites.values() for name in site.variables])
    trained = {name for name, site in sites.items() if site.is_trained(values)}
    own_sites = {site.tensor: [site.name] for record in records for site in record.sites}
    live = {node.tensor.name: node.output() for node in view if isinstance(node, Surfaced)}
    for entry in (entry for record in records for entry in record.quantizers):
        value = live.get(entry.tensor) or view.value(entry.tensor)
        if entry.fixed:
            if with_fixed:
                fake_quants.mark_activation(view, value, *entry.fixed, entry.bits)
        elif trained.issuperset(own_sites.get(entry.tensor, entry.sites)):
            spanned = (sites[name] for name in entry.sites if name in trained)
            ends = np.array([[values[name] for name in site.variables] for site in spanned])
            if not np.isfinite(ends).all():
                raise ModelError(
                    f"Training diverged: the range {entry.sites[0]!r} holds NaN or infinity. "
                    "Use an earlier checkpoint."
                )
            fake_quants.mark_activation(view, value, ends[:, 0].min(), ends[:, 1].max(), entry.bits)
    for slot, (name, dtype) in enumerate(zip(outputs, dtypes)):
        # The output's name moves to the quantizer that now follows it.
        if view.outputs[slot].name != f"{name}:0":
            own = _node_name(name)
            if own in view.nodes:
                view.rename(view.nodes[own], view.unique_name(f"{own}/unrounded"))
            named = view.add("Identity", own, [view.outputs[slot]], T=dtype)
            view.sink.set_input(slot, named.output())
    for node in view:  # Only updates and asserts wait, outside TF1 loops and branches.
        if node.control_inputs and not is_in_loop(node):
            node.set_control_inputs(filter(signatures.marks_branch, node.control_inputs))
    _cut_off_pipeline(view, list(map(view.value, inputs)))
    _freeze_variables(view, session)
    drop_unused_functions(view)
    return view.to_graph_def(view.sorted_nodes())


def _cut_off_pipeline(view: Graph, inputs: list[Value]) -> None:
    """Makes placeholders of the inputs, with the shapes that only the live graph knows."""
    view.prune(value.node for value in inputs)
    for value in inputs:
        if value.index == 0 and all(used is value for used in value.node.used_outputs):
            value.node.become("Placeholder", dtype=value.dtype, shape=tf.TensorShape(value.shape))
    view.prune(value.node for value in inputs)


def _node_name(output: str) -> str:
    """Returns the name of the node that gives an output. A second port gets a node of its own."""
    return output.replace(":", "_")


def _values(session: tf.compat.v1.Session, names: list[str]) -> dict[str, Any]:
    variables = variables_of(session.graph)
    for variable in session.graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES):
        variables[variable.op.name] = variable
    try:
        return session.run({name: variables[name] for name in names})
    except (KeyError, tf.errors.FailedPreconditionError, tf.errors.NotFoundError) as error:
        raise ModelError(
            "Some of the network's variables have no value. Restore a checkpoint first, with a "
            f"Saver that was made after the graph was quantized. ({str(error)[:200]})"
        ) from None


def _freeze_variables(view: Graph, session: tf.compat.v1.Session) -> None:
    nodes = [node for node in view if node.op in stateless.VARIABLE_OPS]
    values = _values(session, [node.name for node in nodes])
    variables = {name: Variable(name, name, np.asarray(v), False) for name, v in values.items()}
    draft = Draft(view, variables, [], [], None, None)
    stateless.expose_constant_variables(draft)
    stateless.expose_assigned_variables(draft)
    for node in nodes:
        stateless.freeze(draft, node)
