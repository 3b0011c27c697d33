"""Replaces a gather from a mostly zero column by a lookup in a hash table."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms import checkpoints, editing
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.registry import Context, register

_ZERO_BELOW = 1e-5
_VARIABLES = ("Variable", "VariableV2")


def _column_behind(gather: Node) -> Node | None:
    if gather.op not in ("Gather", "GatherV2") or gather.attr("batch_dims", 0):
        return None
    if gather.op == "GatherV2" and gather.inputs[2].constant != 0:
        return None
    source = gather.inputs[0].node
    while source.op == "Identity":
        source = source.inputs[0].node
    if source.op not in ("Const", *_VARIABLES) or source.attr("dtype") != tf.float32:
        return None
    shape = source.output_shape(0) if source.op == "Const" else source.attr("shape")
    return source if shape is not None and shape[1:] == (1,) else None


def _add_table(graph: Graph, name: str, column: np.ndarray) -> Node:
    """Adds a table of the entries that are not zero. Returns the node that fills it."""
    keys = np.flatnonzero(~(np.abs(column) < _ZERO_BELOW)).astype(np.int64)
    values = column.ravel()[keys]
    if not keys.size:  # A table cannot be filled with nothing.
        keys, values = np.zeros(1, np.int64), np.zeros(1, np.float32)
    table = graph.add("HashTable", f"{name}/HashTable", key_dtype=tf.int64, value_dtype=tf.float32)
    entries = (
        graph.add_constant(f"{name}/indices", keys),
        graph.add_constant(f"{name}/values", values),
    )
    inputs = [table.output(), *entries]
    return graph.add(
        "InitializeTable", f"{name}/InitializeTable", inputs, Tkey=tf.int64, Tval=tf.float32
    )


def _become_lookup(graph: Graph, gather: Node, table: Value) -> None:
    name, ids = gather.name, gather.inputs[1]
    if (dtype := gather.attr("Tindices")) != tf.int64:
        ids = graph.add("Cast", f"{name}/Cast", [ids], SrcT=dtype, DstT=tf.int64).output()
    inputs = [table, ids, graph.add_constant(f"{name}/Const", np.float32(0))]
    found = graph.add(
        "LookupTableFind", f"{name}/LookupTableFind", inputs, Tin=tf.int64, Tout=tf.float32
    )
    last_axis = graph.add_constant(f"{name}/ExpandDims/Const", np.int32(-1))
    producers = gather.producers
    gather.become("ExpandDims", [found.output(), last_axis], T=tf.float32)
    graph.discard(producers)


def _retire(graph: Graph, variable: Node) -> None:
    """Removes a variable that is now only set, saved and asked whether it is set."""
    readers = variable.consumers
    chores = ("Assign", "SaveV2", "IsVariableInitialized")
    if any(n.op not in chores or (n.op == "Assign" and n.is_read) for n in readers):
        return
    for node in readers:
        producers = node.producers
        if node.op == "Assign":
            graph.remove([node])
        elif node.op == "IsVariableInitialized":
            node.become_constant(np.array(True))
        else:
            kept = [i for i, value in enumerate(node.inputs[3:]) if value.node is not variable]
            for slot in (1, 2):  # The names and the slices of the saved tensors.
                editing.replace_constant(
                    graph, node, slot, np.asarray(node.inputs[slot].constant)[kept]
                )
            node.set_attr("dtypes", [node.attr("dtypes")[i] for i in kept])
            node.set_inputs([*node.inputs[:3], *(node.inputs[3 + i] for i in kept)])
        graph.discard(producers)
    graph.remove([variable])


@register(hides_inputs=True)
def sparsify_gather(
    graph: Graph,
    context: Context,
    input_checkpoint: str | None = None,
    group_init_node: str = "group_deps",
) -> None:
    """Replaces each Gather from a float [N, 1] table. Run `group_init_node` before using it."""
    gathers = {node: column for node in graph.sorted_nodes() if (column := _column_behind(node))}
    columns = list(dict.fromkeys(gathers.values()))
    variables = [column for column in columns if column.op != "Const"]
    if variables and input_checkpoint is None:
        raise GraphError(f"{variables[0].name!r} is a variable, so give input_checkpoint.")
    stored = (
        checkpoints.read_variables(
            graph.copy(), input_checkpoint or "", [v.name for v in variables]
        )
        if variables
        else {}
    )
    fillers = {
        column: _add_table(
            graph,
            column.name,
            stored[column.name] if column.name in stored else column.attr("value"),
        )
        for column in columns
    }
    for gather, column in gathers.items():
        _become_lookup(graph, gather, fillers[column].inputs[0])
    for variable in variables:
        _retire(graph, variable)
    if fillers:
        group = graph.nodes.get(group_init_node) or graph.add("NoOp", group_init_node)
        if group.op != "NoOp":
            raise GraphError(f"{group_init_node!r} is a {group.op}; give another group_init_node.")
        group.add_control_inputs(fillers.values())
