"""Recovery of the sizes that TensorFlow's shape functions lose at a Reshape."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from graph_transforms import symbolic
from graph_transforms.control_flow import edits
from graph_transforms.graph import Graph, Node


def reveal_sizes(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """Spells out the known sizes in each Reshape's target. Returns the nodes that changed.

    A dense layer between two recurrent ones would otherwise hide the number of steps whenever
    the batch size is unknown. Shapes must have been inferred.
    """
    sizes, guarded = symbolic.Sizes(), edits.guarded_nodes(graph)
    changed = []
    for node in nodes:
        if node.op != "Reshape" or node in guarded:
            continue
        target, inferred = node.inputs[1], node.output().shape
        if inferred is None or (wanted := sizes(target)) is None or wanted.ndim != 1:
            continue
        known = [None if isinstance(size, symbolic.Unknown) else size for size in wanted]
        if all(old is not None or new in (None, -1) for old, new in zip(inferred, known)):
            continue
        dtype, name = node.attr("Tshape"), f"{node.name}/size"
        given = graph.add("Unpack", name, [target], T=dtype, num=len(known), axis=0)
        parts = [
            given.output(axis)
            if size is None
            else graph.add_constant(name, np.array(size, dtype.as_numpy_dtype))
            for axis, size in enumerate(known)
        ]
        node.set_input(1, graph.add("Pack", name, parts, T=dtype, N=len(parts), axis=0).output())
        graph.discard([given])
        changed.append(node)
    return changed
