"""Turns variables into values: reads become Placeholders, and assignments become outputs."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, Node, Use, Value
from quantize.errors import ModelError
from quantize.sources.closures import CALLERS, LOOPS, Closures
from quantize.sources.source import Draft

REFERENCE_OPS = frozenset({"VariableV2", "Variable"})
VARIABLE_OPS = REFERENCE_OPS | {"VarHandleOp"}
# The op that combines the old value with the operand, if any.
ASSIGNMENTS = {
    "AssignVariableOp": None,
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "Assign": None,
    "AssignAdd": "AddV2",
    "AssignSub": "Sub",
}
# Ops that pass a handle on, and the op that passes a value in the same way.
_CARRIERS = {
    "Identity": "Identity",
    "RefIdentity": "Identity",
    "Enter": "Enter",
    "RefEnter": "Enter",
    "Switch": "Switch",
    "RefSwitch": "Switch",
}
_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})


def expose_constant_variables(draft: Draft) -> None:
    """Makes a Placeholder of each variable that is only read."""
    for node in _variable_nodes(draft):
        carriers, uses = _follow(node)
        if all(_is_read(use, node) for use in uses):
            dtype = node.attr("dtype")
            for carrier in carriers:
                carrier.op = _CARRIERS[carrier.op]
                carrier.set_attr("T", dtype)
            if node.op == "VarHandleOp":
                for use in uses:
                    _read_by_value(draft.graph, use.node, dtype)
            _make_placeholder(draft, node)
            if not dtype.is_floating:  # A flag or a step count, which may decide a branch.
                freeze(draft, node)


def freeze(draft: Draft, variable: Node) -> None:
    """Makes a constant of a variable's Placeholder."""
    value = draft.variables[variable.name].value
    variable.become("Const", (), dtype=variable.attr("dtype"), value=value)
    variable.specs = ()  # It was a handle.


def expose_assigned_variables(draft: Draft) -> None:
    """Threads each remaining variable through its reads and assignments, in execution order."""
    graph = draft.graph
    for node in graph:
        if node.op in LOOPS:  # A loop returns the handles that it was given.
            for slot, dtype in enumerate(node.attr("T")):
                if dtype == tf.resource:
                    node.output(slot).replace_uses(node.inputs[slot])
    closures = Closures(graph)
    owners: dict[Node, list[tuple[int, Node]]] = {}
    current: dict[Node, Value] = {}
    is_resource = {node: node.op == "VarHandleOp" for node in _variable_nodes(draft)}
    for variable in is_resource:
        carriers, uses = _follow(variable)
        for node in carriers:
            if node.op not in ("Identity", "RefIdentity"):
                raise _unsupported(draft, variable, node)
        for use in uses:
            if use.node.op in CALLERS and is_resource[variable]:
                shape = tf.TensorShape(draft.variables[variable.name].value.shape)
                is_known = closures.pass_by_value(*use, variable.attr("dtype"), shape)
            else:
                is_known = _is_read(use, variable) or use.node.op in (
                    *ASSIGNMENTS,
                    "RngReadAndSkip",
                )
            if not is_known:
                raise _unsupported(draft, variable, use.node)
            owners.setdefault(use.node, []).append((use.slot, variable))
        current[variable] = variable.output()
        _make_placeholder(draft, variable)
    if not owners:
        return
    for node in [*graph.sorted_nodes(), graph.sink]:
        for slot, variable in owners.get(node, ()):
            dtype = variable.attr("dtype")
            node.set_input(slot, current[variable])
            if node.op in ASSIGNMENTS and slot == 0:
                combine = ASSIGNMENTS[node.op]
                node.become(combine or "Identity", node.inputs[0 if combine else 1 :], T=dtype)
                current[variable] = node.output()
            elif node.op == "RngReadAndSkip":
                current[variable] = _skip_random_state(
                    graph, node, draft.variables[variable.name].value
                )
            elif node.op in _READS:
                _read_by_value(graph, node, dtype)
    writes = {node.name: value for node, value in current.items() if value.node is not node}
    draft.written += writes
    graph.set_outputs([*graph.outputs, *writes.values()])


def _skip_random_state(graph: Graph, node: Node, initial: np.ndarray) -> Value:
    """Returns a tf.random.Generator's next state: its counter moves past the numbers drawn."""
    state, _, count = node.inputs
    dtype = tf.as_dtype(initial.dtype)
    drawn = graph.add("Cast", f"{node.name}/count", [count], SrcT=tf.uint64, DstT=dtype)
    stride = np.zeros_like(initial)
    stride[0] = 256
    operands = [drawn.output(), graph.add_constant(f"{node.name}/stride", stride)]
    step = graph.add("Mul", f"{node.name}/step", operands, T=dtype)
    node.become("Identity", [state], T=dtype)
    return graph.add("AddV2", f"{node.name}/next", [state, step.output()], T=dtype).output()


def _read_by_value(graph: Graph, node: Node, dtype: tf.DType) -> None:
    """Changes an op that reads a handle into the op that does the same with a value."""
    if node.op == "ResourceGather":
        batch_dims = node.attr("batch_dims")
        axis = graph.add_constant(f"{node.name}/axis", np.int32(batch_dims))
        axis.node.set_control_inputs([node.inputs[1].node])  # Keeps it in a TF1 loop's frame.
        types = {"Tparams": dtype, "Tindices": node.attr("Tindices"), "Taxis": tf.int32}
        node.become("GatherV2", [*node.inputs, axis], batch_dims=batch_dims, **types)
    elif node.op == "ResourceGatherNd":
        node.become("GatherNd", node.inputs, Tparams=dtype, Tindices=node.attr("Tindices"))
    elif node.op == "VariableShape":
        node.become("Shape", node.inputs, T=dtype, out_type=node.attr("out_type"))
    else:
        node.become("Identity", node.inputs, T=dtype)


def _variable_nodes(draft: Draft) -> list[Node]:
    nodes = [node for node in draft.graph if node.op in VARIABLE_OPS]
    if missing := [node.name for node in nodes if node.name not in draft.variables]:
        raise ModelError(
            f"The model has no value for {len(missing)} of its variables, such as {missing[0]!r}. "
            "Give a checkpoint or SavedModel that holds them, or a frozen graph."
        )
    return nodes


def _follow(variable: Node) -> tuple[list[Node], list[Use]]:
    """Returns the nodes that pass a variable on, and the uses at which it arrives."""
    carriers, uses = [], []
    pending = [variable]
    while pending:
        for value in pending.pop().used_outputs:
            for use in value.uses:
                # A plain op on a reference variable reads it.
                passes = variable.op == "VarHandleOp" or use.node.op.startswith("Ref")
                if passes and use.node.op in _CARRIERS and use.slot == 0:
                    carriers.append(use.node)
                    pending.append(use.node)
                else:
                    uses.append(use)
    return carriers, uses


def _is_read(use: Use, variable: Node) -> bool:
    if variable.op == "VarHandleOp":
        return use.node.op in _READS
    writers = ("Assign", "Scatter", "Apply", "SparseApply", "CountUpTo")
    return use.slot > 0 or not use.node.op.startswith(writers)


def _make_placeholder(draft: Draft, node: Node) -> None:
    shape = tf.TensorShape(draft.variables[node.name].value.shape)
    node.become("Placeholder", (), dtype=node.attr("dtype"), shape=shape)
    node.specs = ()  # It was a handle.
    node.set_control_inputs(())


def _unsupported(draft: Draft, variable: Node, node: Node) -> ModelError:
    return ModelError(
        f"The variable {draft.variables[variable.name].name!r} is changed by or inside "
        f"{node.name!r} ({node.op}). Assign it as a whole, outside any loop or branch that depends "
        "on the data."
    )
