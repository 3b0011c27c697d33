"""Makes layers that tfmot has wrapped, or that Keras has quantized, trace as plain float layers.

Each change is undone afterwards, so the user's model stays as it was.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from quantize import tf_internals
from quantize.errors import ModelError
from quantize.sources import keras_layers

Undo = contextlib.ExitStack


def unwrap(model: Any) -> Undo:
    """Returns a context whose end puts the model's layers back."""
    with Undo() as undo:
        for layer in tf_internals.all_layers(keras_layers.outermost_layers(model)):
            kinds = {
                kind.__name__
                for kind in type(layer).__mro__
                if kind.__module__.startswith("tensorflow_model_optimization")
            }
            for kind in kinds & _TFMOT.keys() if layer.built else ():
                _TFMOT[kind](layer, undo)
            if getattr(layer, "quantization_mode", None) and hasattr(layer, "lora_enabled"):
                _dequantize(layer, undo)
        return undo.pop_all()


def _set(layer: Any, name: str, value: Any, undo: Undo) -> None:
    """Goes past Keras, which would track a new variable."""
    state = vars(layer)
    undo.callback(*(state.__setitem__, name, state[name]) if name in state else (state.pop, name))
    state[name] = value


def _assign(variable: Any, value: Any, undo: Undo) -> None:
    undo.callback(variable.assign, variable.numpy())
    variable.assign(value)


def _in_mode(call: Callable[..., Any], mode: Any) -> Callable[..., Any]:
    """Returns a layer's `call`, bound to one value of `training`."""
    fixed = {"training": mode} if "training" in inspect.signature(call).parameters else {}
    return lambda inputs, training=None, **kwargs: call(inputs, **kwargs, **fixed)


def _pruned(wrapper: Any, undo: Undo) -> None:
    for weight, mask, _ in wrapper.pruning_vars:
        _assign(weight, weight * mask, undo)

    def call(inputs: Any, training: Any = None, **kwargs: Any) -> Any:
        return _in_mode(wrapper.layer.call, training)(inputs, **kwargs)

    _set(wrapper, "call", call, undo)


def _clustered(wrapper: Any, undo: Undo) -> None:
    weights = dict(wrapper.original_clusterable_weights)
    wrapper.update_clustered_weights_associations()  # As each of its calls does.
    for name, weight in weights.items():
        _assign(weight, clustered := wrapper.get_weight_from_layer(name), undo)
        undo.callback(wrapper.set_weight_to_layer, name, clustered)

    def call(inputs: Any, training: Any = None, **kwargs: Any) -> Any:
        for name, weight in weights.items():
            wrapper.set_weight_to_layer(name, tf.convert_to_tensor(weight))
        return _in_mode(wrapper.layer.call, training)(inputs, **kwargs)

    _set(wrapper, "call", call, undo)


def _with_trained_ranges(wrapper: Any, undo: Undo) -> None:
    """The quantizers keep their ranges in training too. Dropout and batch norm do see it."""
    quantized = _in_mode(wrapper.call, False)

    def call(inputs: Any, training: Any = None, **kwargs: Any) -> Any:
        with Undo() as inner:
            if layer := getattr(wrapper, "layer", None):
                _set(layer, "call", _in_mode(layer.call, training), inner)
            return quantized(inputs, **kwargs)

    _set(wrapper, "call", call, undo)


_TFMOT = {
    "PruneLowMagnitude": _pruned,
    "ClusterWeights": _clustered,
    "QuantizeWrapper": _with_trained_ranges,
    "QuantizeLayer": _with_trained_ranges,
}
TFMOT_LAYERS = (
    *_TFMOT,
    "QuantizeWrapperV2",
    "QuantizeAnnotate",
    "ClusterWeightsRNN",
    "ClusterWeightsMHA",
)


def _dequantize(layer: Any, undo: Undo) -> None:
    """Gives a layer its float weights back. Its own float `call` then adds any LoRA term."""
    is_trainable = layer.trainable and not layer.lora_enabled
    for attribute, value in _float_weights(layer).items():
        name = f"{layer.path}/{attribute.lstrip('_')}"
        _set(layer, attribute, tf.Variable(value, is_trainable, name=name), undo)
    kind = type(layer)
    undo.callback(object.__setattr__, layer, "__class__", kind)
    plain = type(kind.__name__, (kind,), {"quantization_mode": None})
    object.__setattr__(layer, "__class__", plain)


def _float_weights(layer: Any) -> dict[str, Any]:
    mode, name = (
        layer.quantization_mode,
        "kernel" if hasattr(type(layer), "kernel") else "embeddings",
    )
    if mode == "float8":  # Only its arithmetic is in 8 bits.
        return {}
    is_untied = not getattr(layer, "tie_weights", True)
    if (
        mode != "int8"
        and not is_untied
        and (real := tf_internals.dequantized_weight(layer)) is not None
    ):
        return {f"_{name}": real}
    if mode != "int8":
        raise ModelError(
            f"The layer {layer.name!r} was quantized by Keras to {mode}, which cannot be undone "
            "here. Give the model from before `quantize`, and choose `weight_bits` in `prepare`."
        )
    codes, scale = (
        np.asarray(getattr(layer, key), np.float32) for key in (f"_{name}", f"{name}_scale")
    )
    if name == "embeddings":
        scale = scale.reshape(-1, 1)
    elif equation := getattr(layer, "equation", None):  # The scale is laid out as the result is.
        kernel, result = equation.partition(",")[2].split("->")
        kept = [axis for axis in result if axis in kernel]
        scale = scale.reshape([codes.shape[kernel.index(axis)] for axis in kept])
        scale = scale.transpose([kept.index(axis) for axis in kernel if axis in kept])
        scale = scale.reshape([n if axis in kept else 1 for axis, n in zip(kernel, codes.shape)])
    weights = {f"_{name}": codes / scale}
    if is_untied:
        parts = layer.reverse_embeddings, layer.reverse_embeddings_scale
        weights["reverse_embeddings"] = np.divide(*(np.asarray(x, np.float32) for x in parts))
    return weights
