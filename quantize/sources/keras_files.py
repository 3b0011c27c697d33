"""Opens .keras and .h5 files with the Keras that wrote them, running no code that they hold."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pathlib
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from quantize.errors import ModelError
from quantize.sources.compressed_layers import TFMOT_LAYERS
from quantize.sources.safety import refusal

_DESCRIPTIONS = ("metadata.json", "config.json")
_READ_ERRORS = (
    *(OSError, EOFError, KeyError, ValueError, RecursionError),
    *(zipfile.BadZipFile, zlib.error),
)
_OWN_CLASSES = re.compile(r"(tf_)?keras(_hub|_cv|_nlp)?(\.[\w.]+)?")
_OWN_FUNCTIONS = re.compile(r"builtins|(tf_)?keras(\.src)?\.(activations|ops)[\w.]*")
_CODE_LAYERS = ("TorchModuleWrapper", "TFSMLayer")
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "ClassMethod")
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?"
    r"((math|nn|linalg|image|signal|random|quantization|keras\.backend|__operators__)\.)?\w+"
)
_NOT_ARITHMETIC = re.compile(
    r"py_func|numpy_function|[pP]rint|load|file|save|import|summary|set_|clear_|enable_|disable_"
)


def is_keras_file(path: pathlib.Path) -> bool:
    """Goes by content too: Keras 2 wrote HDF5 under any name, even one that ends in .keras."""
    if path.is_dir():
        return all((path / name).is_file() for name in _DESCRIPTIONS)
    return path.suffix.lower() in (".keras", ".h5", ".hdf5") or _suffix_for(path) is not None


def _suffix_for(path: pathlib.Path) -> str | None:
    import h5py

    if not path.is_file():
        return None
    if h5py.is_hdf5(path):
        return ".h5"
    with contextlib.suppress(*_READ_ERRORS), zipfile.ZipFile(path) as archive:
        return ".keras" if set(_DESCRIPTIONS) <= set(archive.namelist()) else None
    return None


@contextlib.contextmanager
def _named_for_keras(path: pathlib.Path) -> Iterator[str]:
    """Keras picks its reader by the name, so a file under another is read from a copy."""
    if (suffix := _suffix_for(path)) in (None, path.suffix):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copyfile(path, os.path.join(folder, f"model{suffix}"))


def load(path: pathlib.Path, custom_objects: Mapping[str, Any] | None) -> Any:
    version, config = _describe(path)
    try:
        keras = importlib.import_module("keras" if version.startswith("3") else "tf_keras")
    except ImportError:
        raise ModelError(
            f"{path} was saved by Keras {version}, whose files need the tf_keras package. Install "
            "it with: pip install tf_keras"
        ) from None
    custom_objects = {**_tfmot_classes(path, config), **(custom_objects or {})}
    _refuse_code(path, config, {*custom_objects, *keras.saving.get_custom_objects()})
    try:
        with _named_for_keras(path) as name:
            return keras.models.load_model(
                name, custom_objects=custom_objects, compile=False, safe_mode=True
            )
    except ModelError as error:  # From a saved quantized model.
        raise ModelError(f"{path}: {error}") from error
    except Exception as error:  # Keras raises many types for a bad file.
        raise ModelError(
            f"Keras could not load {path}. If the model has layers of your own, give their "
            f"classes in `custom_objects`. Keras said: {str(error)[:500]}"
        ) from error


def _tfmot_classes(path: pathlib.Path, config: Any) -> dict[str, Any]:
    """Returns what Keras needs to load a model that tfmot has wrapped."""
    text = json.dumps(config)
    if not any(f'"class_name": "{name}"' in text for name in TFMOT_LAYERS):
        return {}
    try:
        tfmot = importlib.import_module("tensorflow_model_optimization")
    except ImportError:
        raise ModelError(
            f"{path} has layers that tfmot has wrapped, which only it can load. Install it with: "
            "pip install tensorflow-model-optimization"
        ) from None
    scopes = (
        tfmot.quantization.keras.quantize_scope(),
        tfmot.sparsity.keras.prune_scope(),
        tfmot.clustering.keras.cluster_scope(),
    )
    return {
        name: kind
        for scope in scopes
        for named in scope.custom_objects
        for name, kind in named.items()
    }


def _describe(path: pathlib.Path) -> tuple[str, Any]:
    """Returns the version of Keras that wrote a file, and the model's configuration."""
    import h5py

    try:
        if path.is_dir():
            return _describe_parts(path, path)
        if (_suffix_for(path) or path.suffix.lower()) == ".keras":
            with zipfile.ZipFile(path) as archive:
                return _describe_parts(path, zipfile.Path(archive))
        with h5py.File(path, "r") as file:
            version, config = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
        if config is not None:
            return version.decode() if isinstance(version, bytes) else version, json.loads(config)
    except ModelError:
        raise
    except _READ_ERRORS as error:
        raise ModelError(
            f"{path} is truncated, or is not a Keras file ({error}). Save it again with model.save."
        ) from error
    raise ModelError(
        f"{path} holds weights but no model. Build the model, call load_weights, and pass the "
        "model itself, or save all of it with model.save."
    )


def _describe_parts(path: pathlib.Path, parts: pathlib.Path | zipfile.Path) -> tuple[str, Any]:
    if any(part.name.endswith(".npz") for part in parts.iterdir()):
        raise ModelError(f"{path} may hold pickled weights, which are never read.")
    metadata, config = (json.loads((parts / name).read_bytes()) for name in _DESCRIPTIONS)
    return metadata["keras_version"], config


def _refuse_code(path: pathlib.Path, config: Any, trusted: Collection[str]) -> None:
    """Refuses a configuration that holds Python code, or names code that the user did not give."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += [value for key, value in item.items() if key != "compile_config"]
            if cause := _code_in(item, trusted):
                raise ModelError(
                    f"{path} has {cause}, and code from a file is never run. If you trust the "
                    "file, load it with Keras yourself and pass the model."
                )
            if name := _foreign_name(item, trusted):
                raise ModelError(f"{path} needs your {name!r}. Give it in `custom_objects`.")


def _code_in(item: Mapping[str, Any], trusted: Collection[str]) -> str | None:
    kind, config = item.get("class_name"), item.get("config")
    if kind in _CODE_LAYERS:
        return f"a {kind} layer"
    if kind == "Lambda" and isinstance(config, dict):
        function = config.get("function")
        name = function.get("config") if isinstance(function, dict) else function
        types = [config.get(key) for key in ("function_type", "output_shape_type", "mask_type")]
        if not isinstance(name, str) or name not in trusted or "lambda" in types:
            return "a Lambda layer whose function is not in `custom_objects`"
    elif kind in ("Lambda", "__lambda__"):
        return "a Python lambda"
    # Keras 2 calls these while it loads, and looks up any name in TensorFlow for them.
    if kind in _OP_LAYERS and isinstance(config, dict):
        name = str(config.get("function") or config.get("cls_symbol"))
        if not _ARITHMETIC.fullmatch(name) or _NOT_ARITHMETIC.search(name):
            return f"a layer that calls tf.{name}"
    if isinstance(item.get("node_def"), dict) and refusal(str(item["node_def"].get("op"))):
        return f"a layer that runs the op {item['node_def']['op']}"
    return None


def _foreign_name(item: Mapping[str, Any], trusted: Collection[str]) -> str | None:
    """Returns the class or function that Keras would import from outside its building blocks."""
    module, kind = item.get("module"), item.get("class_name")
    if not isinstance(module, str) or kind is None:
        return None
    is_function = kind == "function"
    name = str(item.get("config") if is_function else item.get("registered_name") or kind)
    own = _OWN_FUNCTIONS if is_function else _OWN_CLASSES
    return None if own.fullmatch(module) or name in trusted else name
