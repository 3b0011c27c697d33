"""Writes a `tf.custom_gradient` as plain ops, which a graph can keep without the model's code.

Its result y becomes `stop_gradient(y) + J @ (x - stop_gradient(x))`. The value is
still y, and the gradient is that of the matrix J by which the custom function multiplies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import reachable
from quantize import tf_internals
from quantize.errors import ModelError

_BLIND = {*SHAPE_READERS, "ZerosLike", "OnesLike"}


def find(graph: tf.Graph) -> list[tf.Operation]:
    """Leaves out swish, whose custom gradient is the true one, and only saves memory."""
    marked = (op for op in graph.get_operations() if op.type == "IdentityN")
    return [op for op in marked if "_gradient_op_type" in op.node_def.attr and not _is_swish(op)]


def _is_swish(marker: tf.Operation) -> bool:
    result = marker.inputs[0].op
    while result.type == "Identity":
        result = result.inputs[0].op
    return result.type == "Mul" and any(x.op.type == "Sigmoid" for x in result.inputs)


def stand_ins(inputs: Sequence[tf.Tensor], training: bool) -> dict[str, tf.Tensor]:
    """Adds to the graph being traced what replaces each result. Returns it by the result's name.

    A function of weights alone is replaced in inference too: the two modes must derive their
    weights alike, and a file holds only the result.
    """
    markers, made = find(inputs[0].graph) if inputs else [], {}
    from_data = reachable(
        (x.op for x in inputs if markers),
        lambda op: (reader for y in op.outputs for reader in y.consumers()),
    )
    for marker in markers:
        if training:
            made.update(_with_gradient(marker))
        elif marker not in from_data:
            with contextlib.suppress(Exception):  # Inference needs no gradient; training raises.
                made.update(_with_gradient(marker))
    return made


def _with_gradient(marker: tf.Operation) -> dict[str, tf.Tensor]:
    """The marker passes on the function's results, and then its arguments."""
    upstream = [tf.identity(tf.zeros_like(y)) for y in marker.inputs]
    gradients = tf_internals.get_gradient_function(marker)(marker, *upstream)
    pairs = [(g, x) for g, x in zip(gradients, marker.inputs) if g is not None and _is_real(x)]
    slots = [i for i, y in enumerate(marker.outputs) if y.consumers() and _is_real(y)]
    # The gradient is linear in what comes from upstream, so its own gradient multiplies by J.
    products = tf.gradients(
        [tf.identity(g) for g, _ in pairs],
        [upstream[i] for i in slots],
        [x - tf.stop_gradient(x) for _, x in pairs],
        unconnected_gradients="zero",
    )
    read = reachable(
        (product.op for product in products),
        lambda op: () if op.type in _BLIND else (x.op for x in op.inputs),
    )
    if any(upstream[i].op in read for i in slots):
        raise ModelError(
            f"the tf.custom_gradient at {marker.name!r} is not linear in the gradient that it is "
            "given. To clip gradients, use the optimizer's `clipnorm` or `clipvalue`"
        )
    return {
        marker.outputs[i].name: tf.stop_gradient(marker.inputs[i]) + product
        for i, product in zip(slots, products)
    }


def _is_real(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating)
