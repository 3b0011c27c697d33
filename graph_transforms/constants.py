"""Constant folding, shape arithmetic included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from graph_transforms import evaluation, kernels, shapes, signatures, symbolic
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value

DEFAULT_MAX_BYTES = 10 * 2**20
_LIKE: dict[str, Callable[..., np.ndarray]] = {"ZerosLike": np.zeros, "OnesLike": np.ones}
_SHAPE_READERS = symbolic.SHAPE_OPS | set(_LIKE)


def fold_constants(
    graph: Graph,
    max_bytes: int | None = None,
    exclude: Callable[[Node], bool] = lambda node: False,
) -> None:
    """Replaces whatever can be computed now by a Const, under the same name where it can.

    No new constant is over `max_bytes`; by default, over both 10 MiB and its operands' size.
    Nodes that `exclude` picks stay, as do those whose kernel fails. Nodes that folding leaves
    unused go, except placeholders and stateful ops. Shapes are inferred only if some op reads one.
    """
    folder = _Folder(graph, max_bytes, exclude)
    folder.fold_values()
    while any(node.op in _SHAPE_READERS for node in graph.nodes.values()):
        shapes.infer_where_possible(graph)
        if not folder.fold_shapes():
            break
        folder.fold_values()


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype.kind in "fiub"


class _Folder:
    def __init__(
        self, graph: Graph, max_bytes: int | None, exclude: Callable[[Node], bool]
    ) -> None:
        self.graph = graph
        self.max_bytes = max_bytes
        self.exclude = exclude
        self.outputs = {value.node for value in graph.outputs}
        self.refused: set[Node] = set()

    def candidates(self) -> Iterable[Node]:
        for node in self.graph.sorted_nodes():
            is_open = node.inputs and node not in self.refused and node in self.graph
            if is_open and signatures.is_pure(node) and not self.exclude(node):
                yield node

    def fold_values(self) -> None:
        for node in self.candidates():
            self._take_known_side(node)
            sources = [value.node for value in node.inputs]
            if any(source.op != "Const" or self.exclude(source) for source in sources):
                continue
            if not _is_small_or_stored(sources, self._limit()):
                continue
            is_inner = node.is_used and node not in self.outputs
            if node.op == "Identity" and is_inner and not node.control_inputs:
                self._forward(node)
            elif arrays := self._compute(node):
                waits = [control for source in sources for control in source.control_inputs]
                self._replace(node, dict(enumerate(arrays)), waits)
            else:
                self.refused.add(node)

    def _take_known_side(self, node: Node) -> None:
        """Makes an Identity of a Select on one constant flag. Select's sides have one shape."""
        flag = node.inputs[0]
        if node.op != "Select" or flag.node.op != "Const" or flag.shape != ():
            return
        if not (self.exclude(flag.node) or flag.node.control_inputs):
            producers = node.producers
            node.become("Identity", [node.inputs[1 if flag.constant else 2]], T=node.attr("T"))
            self.graph.discard(producers)

    def _forward(self, identity: Node) -> None:
        source = identity.inputs[0]
        identity.output().replace_uses(source)
        identity.hand_over_control_users(source.node.control_inputs)
        self.graph.discard([identity])

    def _limit(self, operands: Iterable[np.ndarray] = ()) -> int:
        if self.max_bytes is not None:
            return self.max_bytes
        return max(DEFAULT_MAX_BYTES, sum(array.nbytes for array in operands))

    def _compute(self, node: Node) -> list[np.ndarray] | None:
        arrays = [value.node.attr("value") for value in node.inputs]
        limit = self._limit(arrays)
        results = None
        is_simple = node.op in kernels.NUMERIC and all(map(_is_plain, arrays))
        if is_simple and _largest_result(node, arrays) <= limit:
            results = kernels.run(kernels.NUMERIC[node.op], node, arrays)
        if results is None:
            results = self._compute_in_session(node, arrays, limit)
        return results if results and max(r.nbytes for r in results) <= limit else None

    def _compute_in_session(
        self, node: Node, arrays: list[np.ndarray], limit: int
    ) -> list[np.ndarray] | None:
        alone = Graph()
        alone.versions.CopyFrom(self.graph.versions)
        copy = alone.add_copy(node, "op", [alone.add_constant("in", array) for array in arrays])
        try:
            shapes.infer(alone)
            values = [copy.output(index) for index in range(len(copy.specs))]
            if any(v.dtype in (tf.variant, tf.resource) or _byte_count(v) > limit for v in values):
                return None
            results = evaluation.evaluate(alone, values)
        except GraphError:  # It may lie in a branch that never runs.
            return None
        return [
            array.view(dtype.as_numpy_dtype) if dtype and dtype.is_quantized else array
            for array, (dtype, _) in zip(results, copy.specs)
        ]

    def _replace(self, node: Node, arrays: dict[int, np.ndarray], waits: list[Node]) -> bool:
        """Puts constants in place of outputs. They wait for `waits`, so they keep their branch."""
        producers = node.producers
        used = node.used_outputs
        if 0 in arrays and all(value.index == 0 for value in used):
            node.become_constant(arrays[0])
            node.add_control_inputs(waits)
            self.graph.discard(producers)
            return True
        changed = False
        for value in used:
            uses = [use for use in value.uses if use.node is not self.graph.sink]
            if uses and value.index in arrays:
                new = self.graph.add_constant(f"{node.name}_{value.index}", arrays[value.index])
                new.node.set_control_inputs([*node.control_inputs, *waits])
                value.replace_uses(new, uses)
                changed = True
        self.graph.discard([node])
        return changed

    def fold_shapes(self) -> bool:
        """Folds what inferred shapes give away, and says whether there was any."""
        sizes = symbolic.Sizes()
        guarded = signatures.guarded_nodes(self.graph)
        found = []
        reshapes = []
        for node in self.candidates():
            if arrays := self._known_outputs(node, sizes):
                found.append((node, arrays))
            elif node.op == "Reshape" and (target := _with_wildcard(sizes(node.inputs[1]))):
                reshapes.append((node, target))
        changed = False
        for node, target in reshapes:
            if (old := node.inputs[1]).constant is None and node not in guarded:
                array = np.array(target, node.attr("Tshape").as_numpy_dtype)
                node.set_input(1, self.graph.add_constant(f"{node.name}/shape", array))
                self.graph.discard([old.node])
                changed = True
        for node, arrays in found:
            if node in self.graph:
                waits = [self._anchor(value) for value in node.inputs if value.node in guarded]
                changed |= self._replace(node, arrays, waits)
        return changed

    def _known_outputs(self, node: Node, sizes: symbolic.Sizes) -> dict[int, np.ndarray]:
        arrays: dict[int, np.ndarray] = {}
        for value in node.used_outputs:
            dtype = value.dtype
            if dtype is None or shapes.element_count(value.shape) is None:
                continue
            if node.op in _LIKE:
                if dtype.is_numeric and _byte_count(value) <= self._limit():
                    arrays[0] = _LIKE[node.op](value.shape, dtype.as_numpy_dtype)
            elif (array := sizes(value)) is not None and symbolic.is_known(array):
                arrays[value.index] = array.astype(np.int64).astype(dtype.as_numpy_dtype)
        return arrays

    def _anchor(self, value: Value) -> Node:
        """Returns a node that runs exactly when `value` is alive."""
        if value.node.op not in signatures.SWITCHES:
            return value.node
        name = f"{value.node.name}/taken_{value.index}"
        return self.graph.add("Identity", name, [value], T=value.node.attr("T"))


def _is_small_or_stored(constants: list[Node], limit: int) -> bool:
    """Says no to a Const that states one number for a huge shape: decoding would expand it."""
    for node in constants:
        count = shapes.element_count(node.output_shape(0)) or 0
        if count > limit and node.is_abridged_constant():
            return False
    return True


def _byte_count(value: Value) -> int:
    return (shapes.element_count(value.shape) or 0) * (value.dtype.size if value.dtype else 0)


def _largest_result(node: Node, arrays: list[np.ndarray]) -> float:
    """Bounds the bytes that a NumPy kernel would allocate, where that may dwarf its operands."""
    if node.op in kernels.BROADCASTING:
        try:
            return math.prod(np.broadcast_shapes(*(a.shape for a in arrays))) * arrays[0].itemsize
        except ValueError:
            return math.inf
    return arrays[0].nbytes * arrays[1].size if node.op.startswith("Gather") else 0


def _with_wildcard(target: np.ndarray | None) -> list[int] | None:
    """Returns a Reshape target with -1 for its one unknown size, if the rest determine it."""
    if target is None or target.ndim != 1:
        return None
    known = [size for size in target if not isinstance(size, symbolic.Unknown)]
    if len(known) != len(target) - 1 or any(size <= 0 for size in known):
        return None
    return [-1 if isinstance(size, symbolic.Unknown) else size for size in target]
