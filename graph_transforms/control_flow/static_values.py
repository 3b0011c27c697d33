"""Values that are known before the graph runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from graph_transforms import constants, kernels, shapes, signatures, symbolic
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value

_ON_COUNTERS: dict[str, Callable[..., np.ndarray]] = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "SelectV2": np.where,
}


def infer_quietly(graph: Graph) -> None:
    """Infers shapes if it can. A conflict may lie in a branch that is about to be dropped."""
    try:
        shapes.infer_where_possible(graph)
    except GraphError:
        for node in graph:
            node.specs = ()


class StaticValues:
    """Computes, on demand and once, the array that a value has whenever it is alive."""

    def __init__(
        self,
        given: Mapping[Value, np.ndarray | None] | None = None,
        infer_shapes: Callable[[], None] | None = None,
    ) -> None:
        """`infer_shapes` is called once, before the first shape is read."""
        self._arrays = dict(given or {})
        self._infer_shapes = infer_shapes
        self._sizes = symbolic.Sizes()
        self._reads_shape: set[Node] = set()

    def __call__(self, value: Value) -> np.ndarray | None:
        arrays = self._arrays
        path = {} if value in arrays else {value: None}
        while path:
            top = next(reversed(path))
            operand = self._missing_operand(top)
            if operand is None or operand in path:
                arrays[top] = self._evaluate(top)
                del path[top]
            else:
                path[operand] = None
        return arrays[value]

    def integer(self, value: Value) -> int | None:
        array = self(value)
        return None if array is None or array.size != 1 else int(array.item())

    def _missing_operand(self, value: Value) -> Value | None:
        for operand in _operands(value):
            if operand not in self._arrays:
                return operand
            if self._arrays[operand] is None and not value.node.op.startswith("Logical"):
                break
        return None

    def _evaluate(self, value: Value) -> np.ndarray | None:
        node = value.node
        if node.op == "Const":
            return node.attr("value")
        operands = _operands(value)
        arrays = [array for operand in operands if (array := self._arrays.get(operand)) is not None]
        if operands and len(arrays) == len(operands):
            return compute(node, arrays, value.index) if signatures.is_pure(node) else arrays[0]
        if node.op in ("LogicalAnd", "LogicalOr"):
            is_decided = arrays and not arrays[0].ndim and arrays[0] == (node.op == "LogicalOr")
            return arrays[0] if is_decided and self._is_scalar(value) else None
        if node.op in symbolic.SHAPE_OPS or any(v.node in self._reads_shape for v in operands):
            return self._from_shapes(value)
        return None

    def _ensure_shapes(self) -> None:
        if self._infer_shapes is not None:
            self._infer_shapes()
            self._infer_shapes = None

    def _is_scalar(self, value: Value) -> bool:
        self._ensure_shapes()
        return value.shape == ()

    def _from_shapes(self, value: Value) -> np.ndarray | None:
        """Some sizes may be known although the whole shape is not."""
        self._reads_shape.add(value.node)
        self._ensure_shapes()
        sizes = self._sizes(value)
        if sizes is None or value.dtype is None or not symbolic.is_known(sizes):
            return None
        return sizes.astype(value.dtype.as_numpy_dtype)


def _operands(value: Value) -> list[Value]:
    node = value.node
    if node.op == "IdentityN":
        return [node.inputs[value.index]]
    if node.op in signatures.SWITCHES or (node.op == "Enter" and node.attr("is_constant")):
        return node.inputs[:1]
    return node.inputs if signatures.is_pure(node) and node.op not in symbolic.SHAPE_OPS else []


def compute(node: Node, arrays: list[np.ndarray], index: int = 0) -> np.ndarray | None:
    """Returns one output of a stateless node, or None if it is too large or its kernel fails."""
    if node.op in ("Identity", "IdentityN"):
        return arrays[0]
    if all(array.size <= 64 and array.dtype.kind in "fiub" for array in arrays):
        if node.op in _ON_COUNTERS:
            with contextlib.suppress(ValueError):
                return np.asarray(_ON_COUNTERS[node.op](*arrays))
        kernel = kernels.NUMERIC.get(node.op)
        if kernel and (results := kernels.run(kernel, node, arrays)):
            return results[index]
    alone = Graph()
    copy = alone.add_copy(node, "op", [alone.add_constant("in", array) for array in arrays])
    result = alone.add("Identity", "out", [copy.output(index)])
    result.set_attr("T", signatures.output_types(node)[index])
    alone.set_outputs([result.output()])
    constants.fold_constants(alone)
    return alone.outputs[0].constant
