"""Puts stored graphs into the graph that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import collector
from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import Graph, GraphDef, Value
from graph_transforms.shapes import infer
from quantize import tf_internals
from quantize.ir.expressions import ELEMENTWISE

_AXIS_SLOTS = {"Split": 0, "SplitV": 2}
# Their results have as many rows as any operand of the same rank whose rows are the batch's.
_KEEP_ROWS = {*ELEMENTWISE, "BiasAdd", "Identity", "MatMul", *_AXIS_SLOTS}


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    """Returns a concrete function of nests of TensorSpecs, apart from any tape or graph in use.

    Its arguments get names that no model uses, so that imported nodes can keep theirs.
    """
    flat = [
        tf.TensorSpec(spec.shape, spec.dtype, f"quantize_argument_{i}")
        for i, spec in enumerate(tf.nest.flatten(specs))
    ]
    with tf.init_scope(), collector.paused():
        # With no state there is nothing to order, and ordering would wait on a TF1 loop's Merge.
        unordered = {"_disable_acd": True}
        traceable = tf.function(function, autograph=False, experimental_attributes=unordered)
        return traceable.get_concrete_function(*tf.nest.pack_sequence_as(specs, flat))


def import_graph(graph_def: GraphDef, feeds: Mapping[str, tf.Tensor]) -> tf.Graph:
    """Adds nodes to the default graph under their own names, and returns that graph."""
    # The runtime looks for the bodies of loops and branches here, where importing leaves none.
    for function in graph_def.library.function:
        tf_internals.register_function(function)
    tf.graph_util.import_graph_def(graph_def, dict(feeds), name="")
    return tf.compat.v1.get_default_graph()


def import_view(view: Graph, feeds: Mapping[str, tf.Tensor]) -> tf.Graph:
    """Imports what a view's outputs need. Each fed tensor can still be found by its name."""
    fed = {view.value(name).node: tensor for name, tensor in feeds.items()}
    view.prune(keep=fed)
    sources = {}
    for node, tensor in fed.items():
        source = view.add("Placeholder", "fed", dtype=tensor.dtype).output()
        sources[source.name] = tensor
        node.become("Identity", [source], T=tensor.dtype)
    return import_graph(view.to_graph_def(), sources)


def bypass_shape_chains(view: Graph, computed: Collection[str]) -> None:
    """Spares float ops whose results are only measured, such as a masked RNN's trial op.

    `computed` names the tensors that are needed anyway.
    """
    for node in view:  # A stacked layer sizes its state by all the steps of the layer before.
        if node.op in SHAPE_READERS and (steps := node.inputs[0].node).op == "Pack":
            firsts = steps.inputs[:1] * len(steps.inputs)
            node.set_input(0, view.add_copy(steps, f"{steps.name}/shaped", firsts).output())
    readers = [
        node
        for node in view
        if node.op in SHAPE_READERS
        and len(node.inputs) == 1
        and node.inputs[0].name not in computed
        and node.inputs[0].node.op in _KEEP_ROWS
    ]
    if readers:
        infer(view)
    for node in readers:
        (value,) = node.inputs
        shape = value.shape
        if not shape or None in shape[1:] or (source := _rows_source(value, computed)) is value:
            continue
        name, types = f"{node.name}/rows", {"T": tf.int32}
        sizes = view.add("Shape", name, [source], T=source.dtype).output()
        is_rows = view.add_constant(name, np.arange(len(shape)) == 0)
        known = view.add_constant(name, np.array([0, *shape[1:]], np.int32))
        sizes = view.add("SelectV2", name, [is_rows, sizes, known], **types).output()
        zero = view.add_constant(name, np.zeros((), tf.as_dtype(value.dtype).name))
        node.set_input(0, view.add("Fill", name, [sizes, zero], T=value.dtype).output())


def _rows_source(value: Value, computed: Collection[str]) -> Value:
    """Returns the earliest tensor that is known to have the rank and the first size of `value`."""
    rank = len(value.shape or ())
    while value.name not in computed and value.node.op in _KEEP_ROWS:
        node = value.node
        axis = node.inputs[_AXIS_SLOTS[node.op]].constant if node.op in _AXIS_SLOTS else 1
        operands = node.inputs[:1] if node.op == "MatMul" else node.inputs
        rows = [v for v in operands if v.shape and len(v.shape) == rank and v.shape[0] is None]
        if not rows or axis in (None, 0, -rank) or node.attr("transpose_a", False):
            break
        value = rows[0]
    return value
