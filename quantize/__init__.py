"""Any TensorFlow model in, a full-integer `.tflite` out, and the file computes what you trained.

Names are imported on first use, so that importing the package does not import TensorFlow.
"""

from graph_transforms import lazy as _lazy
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
__all__, __getattr__, __dir__ = _lazy.exports(__name__, _EXPORTS)
