"""Shape arithmetic in which some sizes are unknown until run time.

It only reads the graph view, so it serves live graphs too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import kernels
from graph_transforms.graph import Node, Value
from graph_transforms.shapes import element_count

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_INTEGERS = (tf.int32, tf.int64)
_MAX_ELEMENTS = 64
_MAX_TERMS = 16


class Unknown:
    """An integer known only as a sum of multiples of run-time numbers, plus an offset.

    Terms cancel, so `(n + 3) - n` is the plain integer 3.
    """

    def __init__(self, terms: dict[object, int] | None = None, offset: int = 0) -> None:
        self.terms = terms or {object(): 1}
        self.offset = offset

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Unknown):
            return Unknown(self.terms, self.offset + int(other))
        sums = {key: self.terms.get(key, 0) + factor for key, factor in other.terms.items()}
        terms = {key: factor for key, factor in (self.terms | sums).items() if factor}
        if len(terms) > _MAX_TERMS:
            return Unknown()
        offset = self.offset + other.offset
        return Unknown(terms, offset) if terms else offset

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Unknown):
            return Unknown()
        terms = {key: factor * int(other) for key, factor in self.terms.items()}
        return Unknown(terms, self.offset * int(other)) if other else 0

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _opaque(self, other: Any) -> Unknown:
        return Unknown()

    __radd__ = __add__
    __rmul__ = __mul__
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _opaque


def is_known(array: np.ndarray) -> bool:
    return not any(isinstance(item, Unknown) for item in array.flat)


def _is_small_integer(value: Value) -> bool:
    count = element_count(value.shape)
    return count is not None and count <= _MAX_ELEMENTS and value.dtype in _INTEGERS


def _read_shape(node: Node, index: int) -> np.ndarray | None:
    shape = node.inputs[index].shape
    if shape is None:
        return None
    sizes = np.array([Unknown() if size is None else size for size in shape], object)
    if node.op in ("Rank", "Size"):
        return np.array(len(shape) if node.op == "Rank" else sizes.prod(), object)
    return sizes


class Sizes:
    """Evaluates small integer tensors to object arrays of ints and Unknowns, each tensor once."""

    def __init__(self) -> None:
        self._arrays: dict[Value, np.ndarray | None] = {}

    def __call__(self, value: Value) -> np.ndarray | None:
        """Returns what is known of a value, or None if it is no small integer tensor."""
        stack = [value]
        entered = set()
        while stack:
            top = stack[-1]
            if top in self._arrays:
                stack.pop()
            elif top not in entered and self._is_computed(top):
                entered.add(top)
                stack += [operand for operand in top.node.inputs if operand not in entered]
            else:
                self._arrays[stack.pop()] = self._evaluate(top) if _is_small_integer(top) else None
        return self._arrays[value]

    @staticmethod
    def _is_computed(value: Value) -> bool:
        op = value.node.op
        return (op in kernels.SYMBOLIC or op == "Cast") and _is_small_integer(value)

    def _evaluate(self, value: Value) -> np.ndarray:
        node = value.node
        result = None
        if node.op in SHAPE_OPS:
            result = _read_shape(node, value.index)
        elif self._is_computed(value):
            operands: list[Any] = [self._arrays.get(operand) for operand in node.inputs]
            if all(operand is not None for operand in operands):
                operands = [x.astype(np.int64) if is_known(x) else x for x in operands]
                kernel = kernels.SYMBOLIC["Identity" if node.op == "Cast" else node.op]
                outputs = kernels.run(kernel, node, operands)
                result = outputs[value.index] if outputs else None
        if result is None:
            result = value.constant
        if result is None:
            shape: Any = value.shape
            result = np.array([Unknown() for _ in np.ndindex(shape)], object).reshape(shape)
        return result.astype(object)
