"""All that this package needs from outside TensorFlow's public API."""

from __future__ import annotations

from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework import op_def_registry
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

__all__ = ["CheckpointState", "OpDef", "SavedModel", "op_def"]


def op_def(op: str) -> OpDef | None:
    """Returns the registered definition of an op type."""
    return op_def_registry.get(op)
