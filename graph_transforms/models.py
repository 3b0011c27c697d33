"""Opens a GraphDef, a SavedModel or a TF1 checkpoint, and freezes its variables."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, checkpoints, control_flow, files, tf_internals
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, GraphDef, Node, parse_input

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_WRITERS = ("Assign", "Scatter", "Apply", "CountUpTo")


@dataclasses.dataclass(frozen=True)
class Model:
    """A graph as it was saved, the prefix of its weights, and its SignatureDefs by name."""

    graph_def: GraphDef
    checkpoint: pathlib.Path | None = None
    signatures: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def default_ends(self) -> tuple[list[str], list[str]]:
        """Returns the input and output tensors of the default, or the only, signature."""
        only = next(iter(self.signatures.values())) if len(self.signatures) == 1 else None
        if (signature := self.signatures.get("serving_default", only)) is None:
            return [], []
        inputs, outputs = (
            [info.name for _, info in sorted(infos.items()) if info.name]
            for infos in (signature.inputs, signature.outputs)
        )
        return inputs, outputs

    def variables(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Returns the saved values of the named variable nodes, or of all."""
        if self.checkpoint is None:
            return {}
        return checkpoints.read_variables(Graph(self.graph_def), self.checkpoint, names)

    def freeze(self, inputs: Sequence[str], outputs: Sequence[str]) -> GraphDef:
        """Returns the inputs and what the outputs need, with calls inlined and no variables."""
        graph = Graph(self.graph_def, [*outputs, *inputs])
        graph.prune()
        control_flow.inline_calls(graph)
        graph.prune()
        variables = [node for node in graph if node.op in checkpoints.VARIABLE_OPS]
        _refuse_writes(variables)
        for node in graph:
            node.remove_attr("_output_shapes")
        values = _StoredValues(self.variables([node.name for node in variables]))
        names = [parse_input(name)[0] for name in (*outputs, *inputs)]
        convert = tf.compat.v1.graph_util.convert_variables_to_constants
        return convert(values, graph.to_graph_def(), names)


class _StoredValues:
    """Stands in for the session from which TensorFlow's freezer fetches the variables."""

    def __init__(self, values: Mapping[str, np.ndarray]) -> None:
        self.values = values

    def run(self, tensors: Sequence[str]) -> list[np.ndarray]:
        names = (parse_input(tensor)[0] for tensor in tensors)
        return [self.values[name.removesuffix("/Read/ReadVariableOp")] for name in names]


def _refuse_writes(variables: Sequence[Node]) -> None:
    for variable in variables:
        for node in variable.consumers:
            is_known = attributes.op_def(node.op) is not None
            is_target = is_known and node.inputs[0].node is variable
            if is_target and any(word in node.op for word in _WRITERS):
                raise GraphError(
                    f"Cannot freeze the variable {variable.name!r}: the outputs need "
                    f"{node.name!r}, which changes it. Choose outputs that only infer."
                )


def find_saved_model(path: pathlib.Path) -> pathlib.Path | None:
    """Returns the proto of the SavedModel that a folder or file stands for."""
    names = _SAVED_MODEL_FILES
    candidates = [path] if path.name in names else [path / name for name in names]
    return next((file for file in candidates if file.is_file()), None)


def read_serving_graph(file: pathlib.Path) -> Any:
    """Returns the MetaGraphDef of a SavedModel that is meant for serving."""
    metas = files.read_message(file, tf_internals.SavedModel(), "meta_graphs").meta_graphs
    return min(metas, key=lambda m: ("serve" not in (tags := m.meta_info_def.tags), len(tags)))


def open_model(path: files.PathLike) -> Model:
    """Opens a graph file, a SavedModel's folder or proto, or a checkpoint by any of its names."""
    path = files.user_path(path)
    if file := find_saved_model(path):
        meta = read_serving_graph(file)
        public = {k: v for k, v in sorted(meta.signature_def.items()) if not k.startswith("__")}
        return Model(meta.graph_def, file.parent / "variables" / "variables", public)
    if prefix := checkpoints.find(path):
        meta = files.read_message(f"{prefix}.meta", tf.compat.v1.MetaGraphDef(), "graph_def")
        return Model(meta.graph_def, prefix)
    if path.is_dir():
        raise GraphError(f"{path} holds no SavedModel and no checkpoint; give a graph file in it.")
    return Model(files.read_graph(path))
