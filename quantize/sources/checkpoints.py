"""Reads the variables of TF1 checkpoints, SavedModels and sessions. No saved op is run."""

from __future__ import annotations

import contextlib
import pathlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.python.training import checkpoint_state_pb2

from graph_transforms.control_flow import inline_calls
from graph_transforms.files import read_message
from graph_transforms.graph import Graph, Node, Value, parse_input
from quantize.errors import ModelError
from quantize.program import Variable
from quantize.sources.source import Source
from quantize.sources.stateless import REFERENCE_OPS, VARIABLE_OPS

_SLICE_MARK = "\0"
_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")


def find(path: pathlib.Path) -> pathlib.Path | None:
    """Returns the prefix of the checkpoint that a prefix, file or folder stands for."""
    if path.name == "checkpoint" and path.is_file():
        path = path.parent
    if not path.is_dir():
        prefix = pathlib.Path(_PART.sub("", str(path)))
        is_part = path.exists() and prefix != path
        has_parts = any(pathlib.Path(f"{prefix}.{part}").is_file() for part in ("meta", "index"))
        is_graph = path.is_file() and path.suffix in (".pb", ".pbtxt")
        return prefix if is_part or (has_parts and not is_graph) else None
    prefixes = [file.with_suffix("") for file in sorted(path.glob("*.index"))]
    if len(prefixes) > 1 and (path / "checkpoint").is_file():
        state = checkpoint_state_pb2.CheckpointState()
        read_message(path / "checkpoint", state, "model_checkpoint_path")
        # The recorded path is often that of the machine that trained it.
        latest = pathlib.PureWindowsPath(state.model_checkpoint_path).name
        prefixes = [prefix for prefix in prefixes if prefix.name == latest] or prefixes
    if len(prefixes) > 1:
        names = [prefix.name for prefix in prefixes]
        raise ModelError(f"{path} holds several checkpoints. Add one of {names} to the path.")
    return prefixes[0] if prefixes else None


def read(prefix: pathlib.Path) -> Source:
    file = pathlib.Path(f"{prefix}.meta")
    if not file.is_file():
        raise ModelError(
            f"The checkpoint {prefix} has weights but no graph, which would be {file.name}. Build "
            "the model, restore it, and pass the model or its session."
        )
    meta = read_message(file, tf.compat.v1.MetaGraphDef(), "graph_def")
    keys = checkpoint_keys(meta)
    return Source(
        meta.graph_def,
        variables_from(read_tensors(prefix, keys.values()), keys, trainable_nodes(meta)),
    )


def checkpoint_keys(meta: Any) -> dict[str, str]:
    """Returns each variable node's key in the checkpoint, as the saver's restore op has it."""
    graph = Graph(meta.graph_def)
    keys = {node.name: node.name for node in graph if node.op in VARIABLE_OPS}
    if (restore := graph.nodes.get(parse_input(meta.saver_def.restore_op_name)[0])) is None:
        return keys
    graph.set_outputs([restore.output()])
    graph.prune()
    inline_calls(graph)
    for node in graph:
        if node.op in ("Assign", "AssignVariableOp"):
            variable, value = map(_before_identities, node.inputs)
            if value.node.op == "RestoreV2":
                names, parts = (operand.constant for operand in value.node.inputs[1:])
                if names is not None and parts is not None:
                    name, part = names[value.index].decode(), parts[value.index].decode()
                    keys[variable.node.name] = name + _SLICE_MARK + part if part else name
    return keys


def _before_identities(value: Value) -> Value:
    seen: set[Node] = set()
    while value.node.op in ("Identity", "IdentityN") and value.node not in seen:
        seen.add(value.node)
        value = value.node.inputs[value.index]
    return value


def trainable_nodes(meta: Any) -> set[str]:
    entries = meta.collection_def[tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES].bytes_list.value
    names = (variable_pb2.VariableDef.FromString(entry).variable_name for entry in entries)
    return {parse_input(name)[0] for name in names}


def read_tensors(prefix: pathlib.Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Returns those of the tensors that the checkpoint has. A key may end in a slice."""
    tensors = {}
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        for key in keys:
            name, _, part = key.partition(_SLICE_MARK)
            if reader.has_tensor(name):
                tensor = reader.get_tensor(name)
                tensors[key] = np.array(tensor[_slices(part)]) if part else tensor
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise ModelError(
            f"The weights in {prefix}.index and {prefix.name}.data-* are missing or truncated. "
            f"Copy all of the model's files again. TensorFlow said: {str(error)[:200]}"
        ) from error
    return tensors


def _slices(part: str) -> tuple[slice, ...]:
    """Parses a partition as the saver writes it: the whole shape, then "start,length:-"."""
    axes = [axis.partition(",") for axis in part.split()[-1].split(":")]
    return tuple(slice(int(at), int(at) + int(n)) if n else slice(None) for at, _, n in axes)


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
