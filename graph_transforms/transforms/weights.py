"""Transforms that make stored weights smaller."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from graph_transforms import editing, shapes
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node
from graph_transforms.registry import Context, register

_MIN_ROUNDED_SIZE = 16


def _float_constants(
    graph: Graph, context: Context, minimum_size: int
) -> Iterator[tuple[Node, np.ndarray]]:
    for node in graph:
        if node.op != "Const" or node.attr("dtype") != tf.float32:
            continue
        if (shapes.element_count(node.output_shape(0)) or 0) < max(minimum_size, 1):
            continue
        array = node.attr("value")
        if np.isfinite(array).all():
            yield node, array
        else:
            context.note(f"left {node.name}: it holds NaN or infinity")


def _round_half_away(x: np.ndarray | float) -> np.ndarray:
    return np.trunc(x + np.copysign(0.5, x))


@register
def quantize_weights(graph: Graph, context: Context, minimum_size: int = 1024) -> None:
    """Stores large float constants in eight bits, behind a Dequantize under the old name."""
    for node, array in _float_constants(graph, context, minimum_size):
        if array.ndim == 0 and any(reader.op == "Dequantize" for reader in node.consumers):
            continue
        low, high = min(float(array.min()), 0.0), max(float(array.max()), 0.0)
        high = high if high > low else 1.0
        scale = 255 / (high - low)
        steps = _round_half_away(array.astype(np.float64) * scale) - _round_half_away(low * scale)
        stored = np.asarray(np.clip(steps, 0, 255), np.uint8).view(tf.quint8.as_numpy_dtype)
        parts = {"const": stored, "min": np.float32(low), "max": np.float32(high)}
        inputs = [
            editing.derived_constant(
                graph, f"{node.name}_quantized_{key}", np.asarray(part), [node.output()]
            )
            for key, part in parts.items()
        ]
        node.become("Dequantize", inputs, T=tf.quint8, mode="MIN_FIRST")
        node.set_control_inputs(())


def _has_more_values(array: np.ndarray, count: int) -> bool:
    flat = array.ravel()
    return any(np.count_nonzero(np.unique(part)) > count for part in (flat[: 4 * count], flat))


@register
def round_weights(graph: Graph, context: Context, num_steps: int = 256) -> None:
    """Rounds float constants to `num_steps` levels and zero, so that the file compresses."""
    if num_steps < 1:
        raise GraphError(f"num_steps must be at least 1, not {num_steps}.")
    for node, array in _float_constants(graph, context, _MIN_ROUNDED_SIZE):
        if _has_more_values(array, num_steps):
            low = float(array.min())
            width = (float(array.max()) - low) / num_steps
            buckets = np.minimum((array.astype(np.float64) - low) // width, num_steps - 1)
            centres = np.where(array == 0, 0, low + (buckets + 0.5) * width)
            node.set_attr("value", centres.astype(np.float32))
