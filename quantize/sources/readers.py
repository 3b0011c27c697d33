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
from graph_transforms.files import read_graph
from graph_transforms.models import find_saved_model
from quantize.errors import ModelError
from quantize.sources import checkpoints, keras_files, keras_layers, python_models, saved_models
from quantize.sources.source import Request, Source

_KINDS = (
    "Give a Keras model, tf.Module, function, GraphDef or session, or the path of a .keras, .h5, "
    ".pb or .pbtxt file, a SavedModel or a TF1 checkpoint."
)


def read(model: Any, request: Request) -> Source:
    """Returns a Source whose graph is the caller's own to edit."""
    if isinstance(model, str | os.PathLike):
        return _read_path(pathlib.Path(model).expanduser(), request)
    if isinstance(model, tf.compat.v1.GraphDef):
        return Source(copy.deepcopy(model))
    if isinstance(model, tf.Graph):
        return Source(model.as_graph_def())
    if isinstance(model, tf.compat.v1.Session):
        return checkpoints.read_session(model)
    if keras_layers.is_layer(model):
        return python_models.read_keras(model, request)
    if isinstance(signatures := getattr(model, "signatures", None), Mapping) and signatures:
        function = signatures[saved_models.choose_signature(list(signatures), request.signature)]
        source = python_models.read_loaded(model, function, request)
        variables = {**checkpoints.reference_variables(model, function), **source.variables}
        return dataclasses.replace(source, variables=variables)
    if callable(model) or isinstance(model, tf.Module):
        return python_models.read_callable(model, request)
    raise ModelError(f"A {type(model).__name__} is not a model. {_KINDS}")


def _read_path(path: pathlib.Path, request: Request) -> Source:
    if (file := find_saved_model(path)) is not None:
        return saved_models.read(file, request)
    if (prefix := find_checkpoint(path)) is not None:
        return checkpoints.read(prefix)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        return python_models.read_keras(keras_files.load(path, request.custom_objects), request)
    if path.is_dir():
        raise ModelError(f"{path} holds no saved_model.pb and no checkpoint. {_KINDS}")
    if path.suffix.lower() in (".tflite", ".onnx", ".pt", ".pth", ".pkl", ".npz", ".npy"):
        raise ModelError(f"{path} is not a float TensorFlow model. {_KINDS}")
    return Source(read_graph(path))
