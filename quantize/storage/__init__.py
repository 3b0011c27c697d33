"""Quantized models in `.keras` files. Importing this imports neither Keras nor TensorFlow."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from typing import TYPE_CHECKING, Any

from graph_transforms.files import user_path
from quantize.storage import registration

if TYPE_CHECKING:
    from quantize.simulation.model import QuantizedModel

_READ_ERRORS = (
    *(OSError, EOFError, KeyError, ValueError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


def load(path: Any) -> QuantizedModel | None:
    """Returns the quantized model that is saved at `path`, or None if that is anything else."""
    if not isinstance(path, str | os.PathLike):
        return None
    file = user_path(path)
    try:
        with zipfile.ZipFile(file) as archive:
            config = json.loads(archive.read("config.json"))
    except _READ_ERRORS:
        return None  # Reading it as a float model names the fault.
    if not isinstance(config, dict) or config.get("registered_name") != registration.NAME:
        return None
    from quantize.sources import keras_files

    return keras_files.load(file, None)
