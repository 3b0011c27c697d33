"""Binding of placeholders and other tensors to constants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Value


def bind(graph: Graph, values: Mapping[str, Any]) -> None:
    """Makes each named tensor a constant of its own type, under its own name where it can.

    One number fills a placeholder whose shape is known. Nodes that only fed the tensor go.

    Raises:
      GraphError: before any edit, for an unknown name or a value of the wrong type or shape.
    """
    arrays = {graph.value(name): given for name, given in values.items()}
    arrays = {value: _fit(graph, value, given) for value, given in arrays.items()}
    unused = []
    for value, array in arrays.items():
        node = value.node
        if value.index == 0 and all(used is value for used in node.used_outputs):
            unused += node.producers
            node.become_constant(array)
            node.set_control_inputs(())
        else:
            value.replace_uses(graph.add_constant(f"{node.name}_{value.index}", array))
            unused.append(node)
    graph.discard(unused)


def _fit(graph: Graph, value: Value, given: Any) -> np.ndarray:
    dtypes = signatures.output_types(value.node, graph.library)
    if value.index >= len(dtypes):
        raise GraphError(f"Cannot bind {value.name!r}: its node has {len(dtypes)} outputs.")
    array = _convert(given, dtypes[value.index])
    if array is None:
        raise GraphError(
            f"Cannot bind {value.name!r} to {given!r}: give a value of type "
            f"{dtypes[value.index].name}."
        )
    shape = value.node.attr("shape") if value.node.op in attributes.PLACEHOLDERS else None
    # Old graphs write an unknown shape as a scalar's.
    if shape is None or (shape == () and graph.versions.producer < 22):
        return array
    if not array.ndim and None not in shape:
        return np.full(shape, array)
    if not tf.TensorShape(shape).is_compatible_with(array.shape):
        raise GraphError(
            f"Cannot bind {value.name!r}, of shape {shape}, to a value of shape {array.shape}."
        )
    return array


def _convert(given: Any, dtype: tf.DType) -> np.ndarray | None:
    """Returns a value in the type, or None if more than a float's precision would be lost."""
    try:
        array = np.asarray(given)
        is_text = array.dtype.kind in "OSU"
        if is_text or dtype == tf.string:
            texts = np.array(given, object)
            is_fit = dtype == tf.string and all(isinstance(x, str | bytes) for x in texts.flat)
            return texts if is_fit else None
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.as_numpy_dtype)
    except (KeyError, TypeError, ValueError):
        return None
    is_exact = dtype.is_floating or dtype.is_complex or np.array_equal(converted, array)
    return converted if is_exact else None
