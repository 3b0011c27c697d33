"""Opens .keras and .h5 files with the Keras that wrote them, running no code that they hold."""

from __future__ import annotations

import importlib
import json
import pathlib
import re
import zipfile
from collections.abc import Mapping
from typing import Any

from quantize.errors import ModelError
from quantize.sources.safety import refusal

_CODE_LAYERS = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer")
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "ClassMethod")
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|image|signal|random|__operators__)\.)?\w+"
)
_NOT_ARITHMETIC = re.compile(r"py_func|numpy_function|print|Print|load|file|save|import|summary")


def load(path: pathlib.Path, custom_objects: Mapping[str, Any] | None) -> Any:
    version, config = _describe(path)
    custom_objects = dict(custom_objects or {})
    _refuse_code(path, config)
    package = "keras" if version.startswith("3") else "tf_keras"
    try:
        keras = importlib.import_module(package)
    except ImportError:
        raise ModelError(
            f"{path} was saved by Keras {version}, whose files need the tf_keras package. Install "
            "it with: pip install 'tf-graph-quantize[keras2]'"
        ) from None
    try:
        return keras.models.load_model(
            str(path), custom_objects=custom_objects, compile=False, safe_mode=True
        )
    except Exception as error:  # Keras raises many types for a bad file.
        raise ModelError(
            f"Keras could not load {path}. If the model has layers of your own, give their "
            f"classes in `custom_objects`. Keras said: {str(error)[:500]}"
        ) from error


def _describe(path: pathlib.Path) -> tuple[str, Any]:
    """Returns the version of Keras that wrote a file, and the model's configuration."""
    import h5py

    try:
        if path.suffix.lower() == ".keras" and not h5py.is_hdf5(path):
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                return version, json.loads(archive.read("config.json"))
        with h5py.File(path, "r") as file:
            version, config = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
        if config is not None:
            return version.decode() if isinstance(version, bytes) else version, json.loads(config)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ModelError(
            f"{path} is truncated, or is not a Keras file ({error}). Save it again with model.save."
        ) from error
    raise ModelError(
        f"{path} holds weights but no model. Build the model, call load_weights, and pass the "
        "model itself, or save all of it with model.save."
    )


def _refuse_code(path: pathlib.Path, config: Any) -> None:
    """Refuses a configuration that holds Python code, or that calls whatever it names."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
            if cause := _code_in(item):
                raise ModelError(
                    f"{path} has {cause}, and code from a file is never run. If you trust the "
                    "file, load it with Keras yourself and pass the model."
                )


def _code_in(item: Mapping[str, Any]) -> str | None:
    kind, config = item.get("class_name"), item.get("config")
    if kind in _CODE_LAYERS:
        return f"a {kind.strip('_')} layer"
    # Keras 2 calls these while it loads, and looks up any name in TensorFlow for them.
    if kind in _OP_LAYERS and isinstance(config, dict):
        name = str(config.get("function") or config.get("cls_symbol") or "cast")
        if not _ARITHMETIC.fullmatch(name) or _NOT_ARITHMETIC.search(name):
            return f"a layer that calls tf.{name}"
    if isinstance(item.get("node_def"), dict) and refusal(str(item["node_def"].get("op"))):
        return f"a layer that runs the op {item['node_def']['op']}"
    return None
