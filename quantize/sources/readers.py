"""Picks the reader for a model object or a path."""

from __future__ import annotations

import copy
import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from graph_transforms.checkpoints import find as find_checkpoint
from graph_transforms.files import read_graph, user_path
from graph_transforms.models import find_saved_model
from quantize.errors import ModelError
from quantize.litert.decoding import is_tflite
from quantize.sources import (
    checkpoints,
    compressed_layers,
    keras_files,
    keras_layers,
    python_models,
    saved_models,
    tflite,
)
from quantize.sources.source import Request, Source

_KINDS = (
    "Give a Keras model, tf.Module, function, GraphDef or session, or the path of a .keras, .h5, "
    ".pb, .pbtxt or float .tflite file, a SavedModel or a TF1 checkpoint."
)
_FROM_TORCH = "Export the PyTorch model with litert-torch, and give that float .tflite file."
_FOREIGN = {
    ".onnx": (
        "an ONNX file. Convert it to a float .tflite file or a SavedModel with onnx2tf, and give "
        "that. If it came from PyTorch, litert-torch writes the float .tflite file directly."
    ),
    **dict.fromkeys((".pt", ".pth", ".pt2", ".pte"), f"a PyTorch file. {_FROM_TORCH}"),
    **dict.fromkeys(
        (".zip", ".tar", ".gz", ".tgz", ".task"),
        ("an archive. Unpack it, and give the model inside."),
    ),
    **dict.fromkeys(
        (".pkl", ".npz", ".npy", ".safetensors"), (f"not a float TensorFlow model. {_KINDS}")
    ),
}


def _refuse_signature(request: Request, kind: str) -> None:
    """Ignoring it would convert another function than the user meant."""
    if request.signature:
        raise ModelError(
            f"`signature` applies to a SavedModel, a tf.Module or a .tflite file, but this is "
            f"{kind}. Leave it out."
        )


def read(model: Any, request: Request) -> Source:
    """Returns a Source whose graph is the caller's own to edit."""
    if is_tflite(model):
        return tflite.read(model, request)
    if isinstance(model, str | os.PathLike):
        return _read_path(user_path(model), request)
    if isinstance(model, tf.compat.v1.GraphDef | tf.Graph):
        _refuse_signature(request, "a graph")
        return Source(model.as_graph_def() if isinstance(model, tf.Graph) else copy.deepcopy(model))
    if isinstance(model, tf.compat.v1.Session):
        _refuse_signature(request, "a session")
        return checkpoints.read_session(model)
    if keras_layers.is_layer(model):
        _refuse_signature(request, "a Keras model in memory")
        return python_models.read_keras(model, request)
    if isinstance(signatures := getattr(model, "signatures", None), Mapping) and signatures:
        function = signatures[saved_models.choose_signature(list(signatures), request.signature)]
        source = python_models.read_loaded(model, function, request)
        variables = {**checkpoints.reference_variables(model, function), **source.variables}
        return dataclasses.replace(source, variables=variables)
    if not isinstance(model, tf.Module):
        if not callable(model):
            raise ModelError(f"A {type(model).__name__} is not a model. {_KINDS}")
        _refuse_signature(request, "a function")
    return python_models.read_callable(model, request)


def _read_path(path: pathlib.Path, request: Request) -> Source:
    if (file := find_saved_model(path)) is not None:
        return saved_models.read(file, request)
    if (prefix := find_checkpoint(path)) is not None:
        _refuse_signature(request, "a checkpoint")
        return checkpoints.read(prefix)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if keras_files.is_keras_file(path):
        _refuse_signature(request, "a Keras file")
        model = keras_files.load(path, request.custom_objects)
        compressed_layers.unwrap(model)  # For good, since this copy is ours.
        return python_models.read_keras(model, request)
    if path.is_dir():
        inner = [str(file.parent) for file in sorted(path.glob("*/saved_model.pb"))]
        advice = f"Give a folder inside it, such as {inner[-1]}." if inner else _KINDS
        raise ModelError(f"{path} holds no saved_model.pb and no checkpoint. {advice}")
    if kind := _FOREIGN.get(path.suffix.lower()):
        raise ModelError(f"{path} is {kind}")
    _refuse_signature(request, "a graph file")
    return Source(read_graph(path))
