"""Reads the variables of checkpoints and SavedModels. No saved op is run."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from graph_transforms.control_flow import inline_calls
from graph_transforms.errors import GraphError
from graph_transforms.files import PathLike, read_message, user_path
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.tf_internals import CheckpointState

VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})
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
        state = CheckpointState()
        read_message(path / "checkpoint", state, "model_checkpoint_path")
        # The recorded path is often that of the machine that trained it.
        latest = pathlib.PureWindowsPath(state.model_checkpoint_path).name
        prefixes = [prefix for prefix in prefixes if prefix.name == latest] or prefixes
    if len(prefixes) > 1:
        names = [prefix.name for prefix in prefixes]
        raise GraphError(f"{path} holds several checkpoints. Add one of {names} to the path.")
    return prefixes[0] if prefixes else None


def sliced_key(name: str, part: str) -> str:
    """Returns the key for a variable, or for one partition of it as a Saver describes that."""
    return name + _SLICE_MARK + part if part else name


def checkpoint_keys(graph: Graph) -> dict[str, str]:
    """Returns each variable node's key, as the graph's restore ops have it. Inlines its calls."""
    keys = {node.name: node.name for node in graph if node.op in VARIABLE_OPS}
    inline_calls(graph)
    for node in graph:
        if node.op in ("Assign", "AssignVariableOp"):
            variable, value = map(_before_identities, node.inputs)
            if value.node.op == "RestoreV2":
                names, parts = (operand.constant for operand in value.node.inputs[1:])
                if names is not None and parts is not None:
                    name, part = names[value.index].decode(), parts[value.index].decode()
                    keys[variable.node.name] = sliced_key(name, part)
    return keys


def _before_identities(value: Value) -> Value:
    seen: set[Node] = set()
    while value.node.op in ("Identity", "IdentityN") and value.node not in seen:
        seen.add(value.node)
        value = value.node.inputs[value.index]
    return value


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
        raise GraphError(
            f"The weights in {prefix}.index and {prefix.name}.data-* are missing or truncated. "
            f"Copy all of the model's files again. TensorFlow said: {str(error)[:200]}"
        ) from error
    return tensors


def _slices(part: str) -> tuple[slice, ...]:
    """Parses a partition as the saver writes it: the whole shape, then "start,length:-"."""
    axes = [axis.partition(",") for axis in part.split()[-1].split(":")]
    return tuple(slice(int(at), int(at) + int(n)) if n else slice(None) for at, _, n in axes)


def read_variables(
    graph: Graph, prefix: PathLike, names: Iterable[str] | None = None
) -> dict[str, np.ndarray]:
    """Returns the values of the named variable nodes, or of all that the checkpoint has."""
    keys = checkpoint_keys(graph)
    wanted = keys if names is None else {name: keys[name] for name in names}
    tensors = read_tensors(user_path(prefix), wanted.values()) if wanted else {}
    if names is not None and (missing := [n for n, key in wanted.items() if key not in tensors]):
        raise GraphError(f"The checkpoint {prefix} has no value for the variable {missing[0]!r}.")
    return {name: np.asarray(tensors[key]) for name, key in wanted.items() if key in tensors}
