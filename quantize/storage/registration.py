"""Lets Keras load a quantized model after `import quantize`, which must not import Keras."""

from __future__ import annotations

import importlib
from typing import Any

import wrapt

PACKAGE = "quantize"
NAME = f"{PACKAGE}>QuantizedModel"


class _StandIn:
    """Holds the name until a file needs the real class, which takes it over on import."""

    @staticmethod
    def from_config(config: Any) -> Any:
        module = importlib.import_module("quantize.simulation.model")
        return module.QuantizedModel.from_config(config)


def install() -> None:
    """Registers the stand-in now if Keras is imported, and otherwise as soon as it is."""

    def register(keras: Any) -> None:
        keras.saving.get_custom_objects().setdefault(NAME, _StandIn)

    wrapt.register_post_import_hook(register, "keras")
