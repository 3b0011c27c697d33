"""Quantized models in `.keras` files. Importing this imports neither Keras nor TensorFlow."""

from __future__ import annotations

import json
import os
import pathlib
import zipfile
from typing import TYPE_CHECKING, Any

from quantize.storage import registration

if TYPE_CHECKING:
    from quantize.simulation.model import QuantizedModel


def load(path: Any) -> QuantizedModel | None:
    """Returns the quantized model that is saved at `path`, or None if that is anything else."""
    if not isinstance(path, str | os.PathLike):
        return None
    file = pathlib.Path(path).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            config = json.loads(archive.read("config.json"))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    if not isinstance(config, dict) or config.get("registered_name") != registration.NAME:
        return None
    from quantize.sources import keras_files

    return keras_files.load(file, None)
