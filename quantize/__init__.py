"""Any TensorFlow model in, a full-integer `.tflite` out, and the file computes what you trained.

Names are imported on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import Any

from quantize.storage import registration as _registration

_registration.install()

_EXPORTS = {
    "data": ("read_images",),
    "errors": ("DataError", "ExportError", "ModelError", "QuantizeError", "UnsupportedError"),
    "input_to_ops": ("InputToOps",),
    "inspection": ("choose_widths", "compare", "inspect"),
    "litert.exporting": ("ExportReport", "export"),
    "preparation": ("prepare",),
    "session": (
        "create_eval_graph",
        "create_training_graph",
        "experimental_create_eval_graph",
        "experimental_create_training_graph",
        "export_session",
        "freeze_session",
        "warm_start",
    ),
    "settings": ("Rule", "load_recipe", "save_recipe"),
    "simulation.model": ("QuantizedModel",),
    "training.distillation": ("distill",),
    "training.logger": ("QuantizationLogger",),
    "simulation.schedule": ("Schedule",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
