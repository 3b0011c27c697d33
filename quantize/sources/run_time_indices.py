"""Rewrites what a model computes from a position that it is given, so that it stays exact.

A text generator takes the position of its next token as an input. From it come slices of tables,
a causal mask and rotary angles, the last two in float. Rounded, those would miss positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.errors import GraphError
from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Graph, Node, Value, reachable
from graph_transforms.shapes import element_count, infer

_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
_LIMITS = ("Minimum", "Maximum")
_SUMS = ("Add", "AddV2", "Sub", *_LIMITS)
_MOVES = ("ExpandDims", "Reshape", "Squeeze", "BroadcastTo")
_WAVES = {"Cos": np.cos, "Sin": np.sin}
_LAYERS = ("Conv2D", "DepthwiseConv2dNative", "BiasAdd", "Softmax", "Rsqrt")
_EXACT = 2**24  # Float32 holds every whole number up to this.
_PROBE_SIZE = 3


def make_exact(graph: Graph, inputs: Sequence[Node]) -> bool:
    """Returns False if there is nothing to look at, and the graph is as it was."""
    rewriter = _Rewriter(graph, inputs)
    rules = {
        "Slice": rewriter.slice,
        "StridedSlice": rewriter.strided_slice,
        **dict.fromkeys(_COMPARISONS, rewriter.comparison),
        **dict.fromkeys(_WAVES, rewriter.wave),
    }
    nodes = [n for n in graph.sorted_nodes() if n.op in rules and rewriter.may_read_position(n)]
    if not nodes or any(node.control_inputs for node in graph):  # Those are in loops.
        return False
    infer(graph)
    for node in nodes:
        rules[node.op](node)
    graph.prune()
    for node in graph:
        node.specs = ()
    return True


class _Rewriter:
    def __init__(self, graph: Graph, inputs: Sequence[Node]) -> None:
        self._graph = graph
        self._varying = reachable(
            inputs, lambda node: [n for n in node.consumers if n.op not in SHAPE_READERS]
        )
        integers = [
            node
            for node in self._varying
            if node.op == "Cast" and node.attr("SrcT").is_integer and node.attr("DstT").is_floating
        ]
        # The nodes that integers reach in float, without passing through a layer.
        self._from_integers = reachable(
            integers, lambda node: [n for n in node.consumers if n.op not in _LAYERS]
        )
        self._integers: dict[Value, Value | None] = {}

    def varies(self, value: Value) -> bool:
        return value.node in self._varying

    def may_read_position(self, node: Node) -> bool:
        if "Slice" in node.op:
            return any(map(self.varies, node.inputs[1:]))
        return node in self._from_integers and node.attr("T") == tf.float32

    def _add(self, near: Node, op: str, *inputs: Any, **attrs: Any) -> Value:
        """Adds a node. Inputs that are no values become int32 constants."""
        name = f"{near.name}/{op}"
        values = [
            x if isinstance(x, Value) else self._graph.add_constant(f"{name}/operand", np.int32(x))
            for x in inputs
        ]
        node = self._graph.add(op, name, values, **attrs)
        if op not in SHAPE_READERS and any(map(self.varies, values)):
            self._varying[node] = None
        return node.output()

    def _int32(self, value: Value) -> Value:
        if value.dtype in (tf.int32, None):
            return value
        return self._add(value.node, "Cast", value, SrcT=value.dtype, DstT=tf.int32)

    def _gather(self, near: Node, x: Value, indices: Any, axis: int, dtype: tf.DType) -> Value:
        types = {"Tparams": dtype, "Tindices": tf.int32, "Taxis": tf.int32}
        return self._add(near, "GatherV2", x, indices, axis, **types)

    def _entries(self, vector: Value, count: int) -> list[Value]:
        if vector.node.op == "Pack":
            return list(map(self._int32, vector.node.inputs))
        if (array := vector.constant) is not None:
            name = f"{vector.node.name}/entry"
            return [self._graph.add_constant(name, np.int32(number)) for number in array]
        whole = self._int32(vector)
        return [self._gather(vector.node, whole, i, 0, tf.int32) for i in range(count)]

    def _vector(self, near: Node, entries: Sequence[Any]) -> Value:
        return self._add(near, "Pack", *entries, N=len(entries), T=tf.int32)

    def _window(self, node: Node, x: Value, axis: int, start: Value, size: Any) -> Value:
        """Unlike a slice's, a gather's shape does not depend on where it starts."""
        steps = self._add(node, "Range", 0, size, 1, Tidx=tf.int32)
        places = self._add(node, "AddV2", start, steps, T=tf.int32)
        return self._gather(node, x, places, axis, node.attr("T"))

    def slice(self, node: Node) -> None:
        x, shape = node.inputs[0], node.inputs[0].shape
        if shape is None or self.varies(node.inputs[2]):
            return
        starts: list[Any] = self._entries(node.inputs[1], len(shape))
        sizes: list[Any] = self._entries(node.inputs[2], len(shape))
        if any(self.varies(start) and n.constant == -1 for start, n in zip(starts, sizes)):
            return
        is_cut = False
        for axis, (start, size) in enumerate(zip(starts, sizes)):
            is_whole = shape[axis] is not None and size.constant == shape[axis]
            if self.varies(start) and not is_whole:
                x = self._window(node, x, axis, start, size)
            if self.varies(start) or is_whole:
                starts[axis], sizes[axis] = 0, -1
            else:
                is_cut = True
        if is_cut:
            bounds = self._vector(node, starts), self._vector(node, sizes)
            x = self._add(node, "Slice", x, *bounds, T=node.attr("T"), Index=tf.int32)
        node.output().replace_uses(x)

    def strided_slice(self, node: Node) -> None:
        x, shape, strides = node.inputs[0], node.inputs[0].shape, node.inputs[3].constant
        if shape is None or strides is None:
            return
        count = len(strides)
        begins, ends = (list[Any](self._entries(value, count)) for value in node.inputs[1:3])
        masks = {key: node.attr(f"{key}_mask") for key in ("begin", "end")}

        def is_set(mask: str, entry: int) -> bool:
            return bool(node.attr(f"{mask}_mask") >> entry & 1)

        taken = [i for i in range(count) if not is_set("new_axis", i)]
        for i in (i for i in taken if self.varies(begins[i]) or self.varies(ends[i])):
            size: Value | int
            is_late = any(is_set("ellipsis", j) for j in range(i))
            axis = taken.index(i) + is_late * (len(shape) - len(taken))
            if is_set("shrink_axis", i) and shape[axis]:  # It may count from the end.
                is_negative = self._add(node, "Less", begins[i], 0, T=tf.int32)
                turns = self._add(node, "Cast", is_negative, SrcT=tf.bool, DstT=tf.int32)
                shift = self._add(node, "Mul", turns, shape[axis], T=tf.int32)
                start, size = self._add(node, "AddV2", begins[i], shift, T=tf.int32), 1
            elif strides[i] == 1 and (length := self._length(begins[i], ends[i])):
                start, size = begins[i], length
                masks = {key: mask | 1 << i for key, mask in masks.items()}
            else:
                return
            x, begins[i], ends[i] = self._window(node, x, axis, start, size), 0, 1
        bounds = (self._vector(node, entries) for entries in (begins, ends, strides.tolist()))
        node.set_inputs([x, *bounds])
        node.set_attr("Index", tf.int32)
        for key, mask in masks.items():
            node.set_attr(f"{key}_mask", mask)

    def _length(self, begin: Value, end: Value) -> Value | None:
        """Returns n, for a slice from `begin` to `begin + n`."""
        begin, end = (v.node.inputs[0] if v.node.op == "Cast" else v for v in (begin, end))
        others = [value for value in end.node.inputs if value is not begin]
        is_sum = end.node.op in ("Add", "AddV2") and len(others) == 1
        return self._int32(others[0]) if is_sum and not self.varies(others[0]) else None

    def comparison(self, node: Node) -> None:
        operands = [x for x in map(self._whole, node.inputs) if x]
        if len(operands) == 2:
            node.set_inputs(operands)
            node.set_attr("T", tf.int32)

    def _whole(self, value: Value) -> Value | None:
        """Returns a float value as int32, if it is made of positions and whole numbers alone."""
        if value not in self._integers:
            self._integers[value] = self._as_integers(value) if value.dtype == tf.float32 else None
        return self._integers[value]

    def _as_integers(self, value: Value) -> Value | None:
        node = value.node
        if (array := value.constant) is not None:
            is_whole = np.all((array == np.rint(array)) & (np.abs(array) <= _EXACT))
            return self._graph.add_constant(node.name, np.int32(array)) if is_whole else None
        if node.op == "Cast":
            (source,) = node.inputs
            # An input of many integers holds measurements, which may be taken as real values.
            is_measured = source.node.op == "Placeholder" and element_count(source.shape) != 1
            is_index = source.dtype in (tf.int32, tf.int64) and not is_measured
            if is_index and source.dtype == tf.int64:  # A cast would wrap large ones round.
                for op, limit in (("Minimum", 2**30), ("Maximum", -(2**30))):
                    bound = self._graph.add_constant(f"{node.name}/limit", np.int64(limit))
                    source = self._add(node, op, source, bound, T=tf.int64)
                return self._add(node, "Cast", source, SrcT=tf.int64, DstT=tf.int32)
            return source if is_index else None
        count = len(node.inputs) if node.op in (*_SUMS, "Range") else int(node.op in _MOVES)
        operands = [x for x in map(self._whole, node.inputs[:count]) if x]
        if not count or len(operands) < count:
            return None
        copy = self._graph.add_copy(node, node.name, [*operands, *node.inputs[count:]])
        copy.set_attr("Tidx" if node.op == "Range" else "T", tf.int32)
        if self.varies(value):
            self._varying[copy] = None
        return copy.output()

    def wave(self, node: Node) -> None:
        """Looks the sines or cosines of positions up in a table with a row for each."""
        angles = positions = node.inputs[0]
        while (indices := self._whole(positions)) is None:
            sources = set(filter(self.varies, positions.node.inputs))
            if len(sources) != 1:
                return
            (positions,) = sources
        if not (rows := self._count_positions(indices)) or positions.shape is None:
            return
        if (line := self._line(positions, angles)) is None:
            return
        table = _WAVES[node.op](np.arange(rows, dtype=np.float32)[:, None] * line[0] + line[1])
        stored = self._graph.add_constant(f"{node.name}/table", table)
        is_fixed = element_count(angles.shape) is not None
        shape = angles.shape if is_fixed else self._add(node, "Shape", angles, T=tf.float32)
        found = self._gather(node, stored, indices, 0, tf.float32)
        node.output().replace_uses(self._add(node, "Reshape", found, shape, T=tf.float32))

    def _count_positions(self, indices: Value) -> int:
        """Returns a bound on indices that count on from where a cache is written, or else 0."""
        offset = 0
        while not (length := self._cache_length(indices)):
            node = indices.node
            varying = list(filter(self.varies, node.inputs))
            if len(varying) != 1 or node.op not in ("Add", "AddV2", "Cast", *_LIMITS, *_MOVES):
                return 0
            for term in node.inputs if node.op.startswith("Add") else ():
                if term.constant is not None and term.constant.min() < 0:
                    return 0
                offset += 0 if term.constant is None else int(term.constant.max())
            (indices,) = varying
        return length + offset

    def _cache_length(self, start: Value) -> int:
        casts = [node.output() for node in start.consumers if node.op == "Cast"]
        lengths = [
            (write.inputs[0].shape or (0,) * len(vector.inputs))[axis] or 0
            for value in (start, *casts)
            for vector, axis in value.uses
            for write in vector.consumers
            if vector.op == "Pack" and write.op == "XlaDynamicUpdateSlice"
        ]
        return max(lengths, default=0)

    def _line(self, positions: Value, angles: Value) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns a and b, if each position p has the row of angles `p * a + b`."""
        shape = [size or _PROBE_SIZE for size in positions.shape or ()]
        probe = np.arange(2, 2 + np.prod(shape), dtype=np.float32).reshape(shape)
        try:
            at_0, at_1, actual = (
                evaluate(self._graph, [angles], {positions: p})[0].reshape(probe.size, -1)
                for p in (0 * probe, 0 * probe + 1, probe)
            )
        except (GraphError, ValueError):  # They depend on weights too, or have no rows.
            return None
        slope, offset = at_1[0] - at_0[0], at_0[0]
        is_line = np.allclose(probe.reshape(-1, 1) * slope + offset, actual, 1e-5, 1e-6)
        return (slope, offset) if is_line else None
