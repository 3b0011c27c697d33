"""The rows for what stays float: an island of TensorFlow's own ops, and the edges around it."""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import importing, signatures
from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, GraphDef, Node, Value
from quantize import tf_internals
from quantize.kernels.table import RangeRule, row
from quantize.sources.safety import check_ops

# A Tensor's dtype for float32 that is never rounded. TensorFlow reads it as float32.
UNROUNDED = "float"


def describe(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> dict[str, Any]:
    """Returns an island's attrs. They are plain data, so that a plan can be saved."""
    stand_ins = {value: (value.dtype, value.shape) for value in inputs}
    imported, placeholders = importing.import_nodes(graph, nodes, stand_ins)
    graph_def = imported.as_graph_def()
    graph_def.ClearField("debug_info")
    return {
        "graph": base64.b64encode(graph_def.SerializeToString(deterministic=True)).decode(),
        "feeds": tuple(placeholders[value].name for value in inputs),
        "fetches": tuple(value.name for value in outputs),
        "shapes": tuple(value.shape for value in outputs),
    }


def view(attrs: Mapping[str, Any]) -> Graph:
    """Returns an island's nodes, with its results as the outputs."""
    graph = Graph(GraphDef.FromString(base64.b64decode(attrs["graph"])), attrs["fetches"])
    check_ops(graph, stateful=True)  # The plan may have come from a file.
    return graph


def build(graph: Graph, feeds: Sequence[str], operands: Sequence[Any]) -> list[tf.Tensor]:
    """Adds an island's nodes to the default graph, and returns its results."""
    given = {name: tf.cast(x, graph.value(name).dtype) for name, x in zip(feeds, operands)}
    fetches = [value.name for value in graph.outputs]
    results = tf.graph_util.import_graph_def(graph.to_graph_def(), given, fetches, name="")
    return list(map(tf.identity, results))  # The converter cannot end at a loop's Exit.


def _stop_at_missing_gradients(graph: Graph) -> None:
    """An op such as Mfcc has no gradient, and TensorFlow raises an error if asked for one."""
    registered = set(tf_internals.gradient_registry.list())
    for node in graph:
        if node.inputs and node.op not in registered:
            dtypes = signatures.output_types(node, graph.library)
            for value in node.used_outputs:
                if (dtype := dtypes[value.index]).is_floating or dtype.is_complex:
                    stop = graph.add("StopGradient", f"{node.name}/stop", [value], T=dtype)
                    value.replace_uses(stop.output())


@functools.lru_cache(maxsize=64)
def _function(encoded: str, feeds: tuple[str, ...], fetches: tuple[str, ...]) -> Callable[..., Any]:
    graph = view({"graph": encoded, "fetches": fetches})
    # TensorFlow cannot differentiate a Switch and Merge graph that it did not build itself.
    is_opaque = any(node.op in signatures.CONTROL_FLOW for node in graph)
    if not is_opaque:
        _stop_at_missing_gradients(graph)
    specs = [tf.TensorSpec(v.node.attr("shape"), v.dtype) for v in map(graph.value, feeds)]
    with tf.init_scope():
        function = tf.compat.v1.wrap_function(lambda *xs: build(graph, feeds, xs), specs)

    def run(*operands: tf.Tensor) -> list[tf.Tensor]:
        cast = [tf.cast(x, spec.dtype) for x, spec in zip(operands, specs)]
        if not is_opaque:
            return function(*cast)
        return list(map(tf.stop_gradient, function(*map(tf.stop_gradient, cast))))

    return run


def _compute(
    *operands: tf.Tensor,
    graph: str,
    feeds: Sequence[str],
    fetches: Sequence[str],
    shapes: Sequence[Shape | None],
) -> list[tf.Tensor]:
    results = _function(graph, tuple(feeds), tuple(fetches))(*operands)
    for result, shape in zip(results, shapes):
        result.set_shape(shape)
    return results


row("FLOAT", _compute, (1, 1))
row("TO_FLOAT", lambda x: x, (2, 3), RangeRule.FOLLOWS, written_as="DEQUANTIZE")
row("FROM_FLOAT", lambda x: x, (1, 1), written_as="QUANTIZE")
