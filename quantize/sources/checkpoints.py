"""Reads the variables of TF1 checkpoints, SavedModels and sessions. No saved op is run."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.checkpoints import checkpoint_keys, read_tensors
from graph_transforms.files import read_message
from graph_transforms.graph import Graph, parse_input
from quantize import tf_internals
from quantize.errors import ModelError
from quantize.ir.program import Variable
from quantize.sources.source import Source
from quantize.sources.stateless import REFERENCE_OPS, VARIABLE_OPS


def read(prefix: pathlib.Path) -> Source:
    file = pathlib.Path(f"{prefix}.meta")
    if not file.is_file():
        raise ModelError(
            f"The checkpoint {prefix} has weights but no graph, which would be {file.name}. Build "
            "the model, restore it, and pass the model or its session."
        )
    meta = read_message(file, tf.compat.v1.MetaGraphDef(), "graph_def")
    keys = saver_keys(meta)
    return Source(
        meta.graph_def,
        variables_from(read_tensors(prefix, keys.values()), keys, trainable_nodes(meta)),
    )


def saver_keys(meta: Any) -> dict[str, str]:
    """Returns each variable node's key in the checkpoint, as the saver's restore op has it."""
    graph = Graph(meta.graph_def)
    variables = [node for node in graph if node.op in VARIABLE_OPS]
    restore = graph.nodes.get(parse_input(meta.saver_def.restore_op_name)[0])
    graph.set_outputs([restore.output()] if restore else [])
    graph.prune(keep=variables)
    return checkpoint_keys(graph)


def trainable_nodes(meta: Any) -> set[str]:
    entries = meta.collection_def[tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES].bytes_list.value
    names = (tf_internals.VariableDef.FromString(entry).variable_name for entry in entries)
    return {parse_input(name)[0] for name in names}


def variables_from(
    tensors: Mapping[str, np.ndarray], keys: Mapping[str, str], trainable: Collection[str]
) -> dict[str, Variable]:
    return {
        name: Variable(name, name, np.asarray(tensors[key]), name in trainable)
        for name, key in keys.items()
        if key in tensors
    }


def read_session(session: tf.compat.v1.Session) -> Source:
    """Reads a session's graph, and the values of those variables that have one."""
    graph = session.graph
    keys = tf.compat.v1.GraphKeys
    trainable = {variable.op.name for variable in graph.get_collection(keys.TRAINABLE_VARIABLES)}
    found = [
        *graph.get_collection(keys.GLOBAL_VARIABLES),
        *graph.get_collection(keys.LOCAL_VARIABLES),
    ]
    fetches = {variable.op.name: variable for variable in found}
    try:
        values = session.run(fetches)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        values = {}
        for name, variable in fetches.items():
            with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                values[name] = session.run(variable)
    copies = {name: np.array(value) for name, value in values.items()}
    return Source(graph.as_graph_def(), variables_from(copies, {n: n for n in copies}, trainable))


def reference_variables(loaded: Any, signature: Any) -> dict[str, Variable]:
    """Returns the old-style variables of a loaded TF1 SavedModel, which a trace cannot capture."""
    names = [op.name for op in signature.graph.get_operations() if op.type in REFERENCE_OPS]
    if not names:
        return {}
    # A function cannot return a reference, but each such variable has an Identity that reads it.
    reads = {
        name: reader.outputs[0]
        for name in names
        for reader in loaded.graph.get_tensor_by_name(f"{name}:0").consumers()
        if reader.type == "Identity" and not reader.control_inputs
    }
    values = loaded.prune([], reads)()
    listed = loaded.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    trainable = {parse_input(variable.name)[0] for variable in listed}
    tensors = {name: value.numpy() for name, value in values.items()}
    return variables_from(tensors, {name: name for name in names}, trainable)
