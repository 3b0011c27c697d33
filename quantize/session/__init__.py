"""Quantization-aware training for `tf.Session` scripts, under `tf.contrib.quantize`'s names."""

from quantize.session.exporting import export_session, freeze_session
from quantize.session.rewriting import (
    create_eval_graph,
    create_training_graph,
    experimental_create_eval_graph,
    experimental_create_training_graph,
)
from quantize.session.warm_starting import warm_start

__all__ = [
    "create_eval_graph",
    "create_training_graph",
    "experimental_create_eval_graph",
    "experimental_create_training_graph",
    "export_session",
    "freeze_session",
    "warm_start",
]
