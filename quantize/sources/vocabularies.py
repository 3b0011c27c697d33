"""Turns a traced lookup of integers, as in `IntegerLookup`, into constants and plain ops."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, Node, Value

# Keys index a table, unless that would have over this many entries, and as many more for each key.
_FREE_ENTRIES, _ENTRIES_PER_KEY = 4096, 16


def inline_lookups(graph: Graph, table: Node, handle: Any) -> None:
    """Replaces the searches in a captured table of integers. Others stay, to be refused."""
    searches = list(table.consumers)
    if not searches or any(node.op != "LookupTableFindV2" for node in searches):
        return
    key_type, value_type = searches[0].attr("Tin"), searches[0].attr("Tout")
    if not (key_type.is_integer and value_type.is_integer):
        return
    try:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=key_type, Tvalues=value_type
        )
    except tf.errors.OpError:
        return
    if keys.shape.rank != 1 or values.shape != keys.shape or not len(keys):
        return
    order = np.argsort(keys)  # A hash table's own order may differ between processes.
    for node in searches:
        if (default := _scalar(node.inputs[2])) is not None:
            found = _search(graph, node, keys.numpy()[order], values.numpy()[order], default)
            node.become("Identity", [found], T=value_type)


def _scalar(value: Value) -> np.ndarray | None:
    return value.constant if value.constant is not None and not value.constant.shape else None


def _search(graph: Graph, node: Node, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    def add(op: str, *inputs: Any, **attrs: Any) -> Value:
        name = f"{node.name}/{op}"
        operands = [
            x if isinstance(x, Value) else graph.add_constant(f"{name}/{i}", x)
            for i, x in enumerate(inputs)
        ]
        return graph.add(op, name, operands, **attrs).output()

    x, key_type, value_type = node.inputs[1], node.attr("Tin"), node.attr("Tout")
    low, high = int(keys[0]) - 1, int(keys[-1]) + 1
    last = np.int32(-1)
    if high - low > _FREE_ENTRIES + _ENTRIES_PER_KEY * len(keys) or max(-low, high) >= 2**31:
        is_key = add("Equal", add("ExpandDims", x, last, T=key_type), keys, T=key_type)
        ones = add("Cast", is_key, SrcT=tf.bool, DstT=tf.int32)
        places = add("Mul", ones, np.arange(1, len(keys) + 1, dtype=np.int32), T=tf.int32)
        place, entries = add("Sum", places, last, T=tf.int32), np.r_[default, values]
    else:
        floor, ceiling = np.array([low, high], keys.dtype)
        inside = add("Maximum", add("Minimum", x, ceiling, T=key_type), floor, T=key_type)
        narrow = add("Cast", inside, SrcT=key_type, DstT=tf.int32)
        place = add("Sub", narrow, np.int32(low), T=tf.int32)
        entries = np.full(high - low + 1, default)
        entries[keys - low] = values
    types = {"Tparams": value_type, "Tindices": tf.int32, "Taxis": tf.int32}
    return add("GatherV2", entries, place, np.int32(0), **types)
