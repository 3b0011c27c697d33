"""Finds a graph's batch axis, and frees a size that is baked into it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Graph, Node, Value, reachable
from graph_transforms.shapes import element_count, infer
from quantize.errors import ModelError
from quantize.sources.custom_ops import DETECTION
from quantize.sources.source import Draft

_PROBE_SIZE = 32  # For sizes that neither the model nor the data gives.
# The input slot that holds the result's shape.
_SHAPE_SLOTS = {
    "Reshape": 1,
    "BroadcastTo": 1,
    "Conv2DBackpropInput": 0,
    "Conv3DBackpropInputV2": 0,
}
_FIXING_OPS = {*_SHAPE_SLOTS, "Squeeze", "ConcatV2", "Add", "AddV2", "Sub", "Mul"}


def batch_size(draft: Draft, data: Sequence[tf.TensorSpec | None], has_axis: bool) -> int | None:
    """Returns `Program.batch_size` as the shapes have it. They must be inferred."""
    shapes = draft.input_shapes
    if not all(shapes) and any(shape[:1] == (None,) for shape in shapes):
        name = draft.inputs[shapes.index(())].name
        raise ModelError(f"The input {name!r} is one number for a whole batch. Give it in `feeds`.")
    sizes = {shape[0] if shape else 0 for shape in shapes} - {None}
    if len(sizes) > 1:
        return 0
    size = sizes.pop() if sizes else None
    samples = [(spec.shape[1:], shape) for spec, shape in zip(data, shapes) if spec is not None]
    if has_axis or (size == 1 and all(len(shape) > 1 for shape in shapes)):
        return size
    if samples and all(sample.is_compatible_with(shape[1:]) for sample, shape in samples):
        return size
    if samples and all(sample.is_compatible_with(shape) for sample, shape in samples):
        # A sample fills the whole input, though it may come with a batch axis of its own.
        is_image = all(shape[:2] == (None, None) and sample[0] != 1 for sample, shape in samples)
        return 0 if size is not None or is_image else None
    firsts = _output_batch_sizes(draft)
    return size if size is None or firsts <= {size, None} else 0


def hidden_batch_size(draft: Draft) -> int | None:
    """Returns the size that seems baked in on the way, although the inputs take any batch."""
    inputs = [node for end in draft.inputs if (node := draft.graph.nodes.get(end.tensor))]
    from_data = reachable(inputs, lambda n: [c for c in n.consumers if c.op not in SHAPE_READERS])
    for node in draft.graph.sorted_nodes():
        shape = node.output().shape
        if "BackpropInput" in node.op and (sizes := node.inputs[0].constant) is not None:
            shape = tuple(sizes.tolist())  # Shape inference takes the batch from the input.
        is_fixing = node.op in _FIXING_OPS or node.op.startswith(DETECTION)
        if not is_fixing or not shape or not shape[0]:
            continue
        for before in (value.shape for value in node.inputs if value.node in from_data):
            if not before or before[0] is not None:
                continue
            if node.op == "Squeeze":
                return 1
            whole, sample = element_count(shape), element_count(before[1:])
            return whole // sample if node.op == "Reshape" and whole and sample else shape[0]
    return None


def _output_batch_sizes(draft: Draft) -> set[int | None]:
    """Returns the outputs' first sizes, with 0 for a scalar."""
    shapes = [value.shape for value in draft.graph.outputs[: len(draft.output_names)]]
    return {shape[0] if shape else 0 for shape in shapes if shape is not None}


def free_batch(draft: Draft, size: int) -> None:
    """Rewrites the sizes that seem to hold the batch's. Only running the result can tell."""
    graph = draft.graph
    inputs = [graph.nodes[end.tensor] for end in draft.inputs if end.tensor in graph.nodes]
    from_data = reachable(inputs, lambda node: node.consumers)
    types = {"T": tf.int32, "Tidx": tf.int32}

    def constant(node: Node, sizes: object) -> Value:
        return graph.add_constant(f"{node.name}/sizes", np.array(sizes, np.int32))

    def sizes_of(node: Node, shape: Shape) -> Value:
        """Returns `shape`, with its first size in step with the batch."""
        name, first = node.name, inputs[0]
        whole = graph.add("Shape", f"{name}/shape", [first.output()], T=first.attr("dtype"))
        bounds = [constant(node, [n]) for n in (0, 1, 1)]
        batch = graph.add(
            "StridedSlice", f"{name}/batch", [whole.output(), *bounds], T=tf.int32, Index=tf.int32
        ).output()
        if (rows := (shape[0] or 0) // size) != 1:
            operands = [batch, constant(node, rows)]
            batch = graph.add("Mul", f"{name}/rows", operands, T=tf.int32).output()
        parts = [batch, constant(node, shape[1:]), constant(node, 0)]
        return graph.add("ConcatV2", f"{name}/with_batch", parts, N=2, **types).output()

    def holds_batch(shape: Shape | None) -> bool:
        return bool(shape and None not in shape and (shape[0] or 1) % size == 0)

    for node in graph:
        if node not in from_data or node is graph.sink:
            continue
        slot = _SHAPE_SLOTS.get(node.op)
        shape = node.output().shape or ()
        if slot is not None and node.inputs[slot].constant is not None and holds_batch(shape):
            is_reshape = node.op == "Reshape"
            node.set_input(
                slot, constant(node, [-1, *shape[1:]]) if is_reshape else sizes_of(node, shape)
            )
            if node.op in ("Reshape", "BroadcastTo", "Conv3DBackpropInputV2"):
                node.set_attr("Tidx" if node.op == "BroadcastTo" else "Tshape", tf.int32)
        for slot, value in enumerate(node.inputs):
            if _is_blank_state(value, node, size):
                array = value.node.attr("value")
                number = graph.add_constant(f"{value.node.name}/value", array.flat[0])
                operands = [sizes_of(value.node, array.shape), number]
                fill = graph.add("Fill", f"{value.node.name}/fill", operands, T=number.dtype)
                node.set_input(slot, fill.output())
    for node in inputs:
        node.set_attr("shape", tf.TensorShape([None, *node.attr("shape")[1:]]))
    graph.prune()
    for node in graph:
        node.specs = ()


def _is_blank_state(value: Value, reader: Node, size: int) -> bool:
    """Says whether a constant has a row for each sample, all of one number."""
    if value.node.op != "Const" or len(value.shape or ()) < 2:
        return False
    array = value.node.attr("value")
    is_broadcast = size == 1 and reader.op not in ("ConcatV2", "Pack", "AddN")
    is_full = len(array) == size and array.size and (array == array.flat[0]).all()
    return bool(is_full and not is_broadcast)


def agree(baked: Draft, freed: Draft, size: int, shapes: Sequence[Shape]) -> bool:
    """Says whether `freed`, on another batch size, gives each sample what `baked` gives it."""
    count = 3 if size == 2 else 2
    rng = np.random.default_rng(0)
    samples = []
    for end, shape in zip(baked.inputs, shapes):
        full = (-(-count // size) * size, *(n or _PROBE_SIZE for n in shape[1:]))
        dtype = end.dtype or tf.float32
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            return False
        # Every table has rows 0 and 1.
        high = 256 if dtype == tf.uint8 else 2
        drawn = rng.random(full) if dtype.is_floating else rng.integers(0, high, full)
        if not dtype.is_floating:  # Or a position that is read from the first row may pass.
            drawn[1] = high - 1 - drawn[0]
        samples.append(drawn.astype(dtype.as_numpy_dtype))
    try:
        infer(freed.graph)
        actual = _run(freed, [x[:count] for x in samples])
        runs = [_run(baked, [x[i : i + size] for x in samples]) for i in range(0, count, size)]
    except GraphError:
        return False
    for got, *parts in zip(actual, *runs):
        if any(part.shape[:1] != (size,) for part in parts):
            return False
        expected = np.concatenate(parts)[:count]
        if got.shape != expected.shape or got.dtype == object:
            return False
        got, expected = got.astype(float), expected.astype(float)
        if not np.allclose(got, expected, rtol=0, atol=1e-3 * np.abs(expected).max(initial=0)):
            return False
    return True


def _run(draft: Draft, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    graph: Graph = draft.graph
    arrays = {name: variable.value for name, variable in draft.variables.items()}
    arrays.update((end.tensor, array) for end, array in zip(draft.inputs, inputs))
    feeds = {graph.value(name): array for name, array in arrays.items() if name in graph.nodes}
    return evaluate(graph, graph.outputs, feeds)
