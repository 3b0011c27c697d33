"""Spares a cache that holds all layers in one tensor most of its copies.

keras_hub slices out each layer's part, then that part's keys and values, and stacks them up again
in two steps. Each step copies the whole cache, for every token.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, Node, Value
from graph_transforms.shapes import infer

_WRITE = "XlaDynamicUpdateSlice"


class _Pick(NamedTuple):
    """One place along one axis of a tensor, as in `whole[:, 3]`."""

    whole: Value
    axis: int
    place: int


def shorten_copies(graph: Graph) -> None:
    writes = [node for node in graph if node.op == _WRITE and node.inputs[2].constant is None]
    if not any(reader.op == "Pack" for node in writes for reader in node.consumers):
        return
    infer(graph)
    zeros = {t: graph.add_constant("zero", t.as_numpy_dtype(0)) for t in (tf.int32, tf.int64)}
    for node in graph.sorted_nodes():
        if node.op == "Pack":
            _write_once(graph, node, zeros)
    for node in writes:
        _pick_once(graph, node.inputs[0])
    graph.prune()
    for node in graph:
        node.specs = ()


def _as_pick(value: Value) -> _Pick | None:
    node = value.node
    if node.op != "StridedSlice" or node.attr("new_axis_mask") or not node.inputs[0].shape:
        return None
    begin, strides, shrunk = (
        node.inputs[1].constant,
        node.inputs[3].constant,
        node.attr("shrink_axis_mask"),
    )
    if begin is None or strides is None or (strides != 1).any() or shrunk.bit_count() != 1:
        return None
    axis, dots = shrunk.bit_length() - 1, node.attr("ellipsis_mask")
    uncut = node.attr("begin_mask") & node.attr("end_mask") | dots
    is_pick = uncut | shrunk == 2 ** len(begin) - 1 and not 0 < dots < shrunk and begin[axis] >= 0
    return _Pick(node.inputs[0], axis, int(begin[axis])) if is_pick else None


def _write_once(graph: Graph, stack: Node, zeros: Mapping[tf.DType, Value]) -> None:
    """Turns a stack of all of a tensor's parts, each written at one place, into one write."""
    writes = [value.node for value in stack.inputs]
    if any(node.op != _WRITE for node in writes) or not (first := _as_pick(writes[0].inputs[0])):
        return
    axis, starts = stack.attr("axis"), writes[0].inputs[2]
    wanted = [
        _Pick(first.whole, axis, i) for i in range((first.whole.shape or ())[first.axis] or 0)
    ]
    shape = writes[0].inputs[1].shape
    if [_as_pick(node.inputs[0]) for node in writes] != wanted or starts.node.op != "Pack":
        return
    alike = {(node.inputs[1].shape, *node.inputs[2].node.inputs) for node in writes}
    if len(alike) > 1 or shape is None:
        return
    dtype, index_type = stack.attr("T"), starts.node.attr("T")
    parts = graph.add_copy(stack, f"{stack.name}/entries", [node.inputs[1] for node in writes])
    parts.specs = [(dtype, (*shape[:axis], len(writes), *shape[axis:]))]
    entries = list(starts.node.inputs)
    entries.insert(axis, zeros[index_type])
    places = graph.add("Pack", f"{stack.name}/starts", entries, N=len(entries), T=index_type)
    stack.become(
        _WRITE, [first.whole, parts.output(), places.output()], T=dtype, Tindices=index_type
    )


def _pick_once(graph: Graph, part: Value) -> None:
    """Turns `whole[:, i][:, j]`, for a batch of one, into a gather, which takes any rank."""
    inner = _as_pick(part)
    outer = inner and _as_pick(inner.whole)
    if not inner or not outer or inner.axis != outer.axis:
        return
    if (outer.whole.shape or ())[: outer.axis] == (1,):
        node = part.node
        place = np.array([[0, outer.place, inner.place]], np.int32)
        operands = [outer.whole, graph.add_constant(f"{node.name}/place", place)]
        node.become("GatherNd", operands, Tparams=node.attr("T"), Tindices=tf.int32)
