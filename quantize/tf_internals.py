"""All that this package needs from outside TensorFlow's and Keras's public APIs.

Look here first when a new release breaks something. Subclasses still override their own bases'
private methods in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.eager.context import context as _eager_context
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.ops import get_gradient_function, gradient_registry
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data
from tensorflow.python.saved_model.nested_structure_coder import decode_proto
from tensorflow.python.saved_model.save_context import save_context
from tensorflow.python.util.nest import yield_flat_paths

__all__ = [
    "TrackableObjectGraph",
    "VariableDef",
    "convert_variables_to_constants_v2",
    "decode_proto",
    "eager_mode",
    "get_eager_safe_handle_data",
    "get_gradient_function",
    "gradient_registry",
    "save_context",
    "yield_flat_paths",
]

# What a call leaves on a Keras layer.
_PER_CALL = ("_losses", "_loss_ids", "_losses_override", "_updates", "_saved_model_inputs_spec")
# With these on, a machine with a GPU would trace a recurrent layer as one cuDNN op.
_CUDNN_SWITCHES = ("use_cudnn", "_could_use_gpu_kernel")
_ABSENT = object()


def control_context(op: tf.Operation) -> Any:
    """Returns the TF1 branch or loop that an op lies in, or None."""
    return op._get_control_flow_context()


def function_library(graph: tf.Graph) -> list[Any]:
    """Returns the FunctionDefs that a graph holds, without copying its nodes."""
    return [function.cached_definition for function in graph._functions.values()]


def has_node(graph: tf.Graph, name: str | None) -> bool:
    return name in graph._nodes_by_name


def set_input(op: tf.Operation, slot: int, tensor: tf.Tensor) -> None:
    op._update_input(slot, tensor)


def add_control_inputs(op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
    op._add_control_inputs(list(earlier))


def overriding_gradients(gradients: Mapping[str, Callable[..., Any]]) -> Any:
    """Returns a context in which the default graph's new ops of these types get these gradients."""
    return tf.compat.v1.get_default_graph()._override_gradient_function(gradients)


def register_function(function: Any) -> None:
    """Makes a FunctionDef known to the eager runtime."""
    if not _eager_context().has_function(function.signature.name):
        _eager_context().add_function_def(function)


def dynamic_update_slice(x: tf.Tensor, update: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    from tensorflow.compiler.tf2xla.python import xla  # Loading its ops takes time.

    return xla.dynamic_update_slice(x, update, starts)


def partition_of(variable: Any) -> Any:
    """Returns which slice of a partitioned variable this is, or None."""
    return getattr(variable, "_save_slice_info", None)


def is_multi_worker(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.extended._in_multi_worker_mode())


def resource_of(writer: tf.summary.SummaryWriter) -> tf.Tensor:
    return writer._resource


def assume_one_sample_in_lists(converter: tf.lite.TFLiteConverter) -> None:
    converter._experimental_default_to_single_batch_in_tensor_list_ops = True


def all_layers(models: Iterable[Any]) -> list[Any]:
    """Returns Keras layers and all those inside them, each once."""
    return list({id(x): x for model in models for x in model._flatten_layers()}.values())


def layer_of(tensor: Any) -> Any:
    """Returns the layer that made a Keras tensor. Anything else is returned as it is."""
    return getattr(tensor, "_keras_history", [tensor])[0]


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def input_nest(model: Any) -> Any:
    """Returns a functional model's inputs as they were nested, or None."""
    return getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))


def last_input_specs(model: Any) -> Any:
    """Returns the specs that a Keras 2 model was last called on, or None."""
    return getattr(model, "_saved_model_inputs_spec", None)


def build_shapes(model: Any) -> list[Any]:
    """Returns the shapes of the arguments that a Keras 3 model was built for."""
    return list((getattr(model, "_build_shapes_dict", None) or {}).values())


def seed_generators(layer: Any) -> Sequence[Any]:
    return getattr(layer, "_seed_generators", ())


def dequantized_weight(layer: Any) -> Any:
    """Returns a quantized layer's weight in float32, or None if this Keras cannot tell it."""
    view = getattr(layer, "_quantized_weight", lambda: None)()
    return view and view.dequantize("float32")


@contextlib.contextmanager
def calls_leaving_no_trace(layers: Iterable[Any]) -> Iterator[None]:
    """Turns cuDNN off in Keras layers, and then restores it, their losses and their seeds."""
    saved = []
    for layer in layers:
        for owner, keys in (
            (layer, (*_PER_CALL, *_CUDNN_SWITCHES)),
            (getattr(layer, "_thread_local", None), ("_eager_losses",)),
            (getattr(layer, "_random_generator", None), ("_seed",)),
        ):
            state = getattr(owner, "__dict__", {})
            for key in keys:
                value = state.get(key, _ABSENT)
                saved.append((state, key, value))
                if key in _CUDNN_SWITCHES and value is not _ABSENT:
                    state[key] = False
                elif isinstance(value, list | set):
                    state[key] = list(value) if isinstance(value, list) else set(value)
    try:
        yield
    finally:
        for state, key, value in saved:
            if value is _ABSENT:
                state.pop(key, None)
            else:
                state[key] = value
