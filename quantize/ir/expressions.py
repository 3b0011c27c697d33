"""Operands that are fixed at export: weights, folded scales, shapes. They are data, not code."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

# The TensorFlow ops that act on each element alone and have no attribute that matters.
ELEMENTWISE: dict[str, Callable[..., tf.Tensor]] = {
    "Abs": tf.abs,
    "Acos": tf.acos,
    "Acosh": tf.acosh,
    "Add": tf.add,
    "AddV2": tf.add,
    "Asin": tf.asin,
    "Asinh": tf.asinh,
    "Atan": tf.atan,
    "Atan2": tf.atan2,
    "Atanh": tf.atanh,
    "Bitcast": lambda x: tf.bitcast(x, tf.int32),  # Keras finds -0.0 this way.
    "BitwiseAnd": tf.bitwise.bitwise_and,
    "Ceil": tf.math.ceil,
    "ClipByValue": tf.clip_by_value,
    "Cos": tf.cos,
    "Cosh": tf.cosh,
    "Digamma": tf.math.digamma,
    "Div": tf.realdiv,
    "Elu": tf.nn.elu,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Erfc": tf.math.erfc,
    "Erfinv": tf.math.erfinv,
    "Exp": tf.exp,
    "Expm1": tf.math.expm1,
    "Floor": tf.floor,
    "Greater": tf.greater,
    "GreaterEqual": tf.greater_equal,
    "Inv": tf.math.reciprocal,
    "Less": tf.less,
    "LessEqual": tf.less_equal,
    "Lgamma": tf.math.lgamma,
    "Log": tf.math.log,
    "Log1p": tf.math.log1p,
    "LogicalAnd": tf.logical_and,
    "LogicalNot": tf.logical_not,
    "LogicalOr": tf.logical_or,
    "Maximum": tf.maximum,
    "Minimum": tf.minimum,
    "Mul": tf.multiply,
    "Ndtri": tf.math.ndtri,
    "Neg": tf.negative,
    "NotEqual": tf.not_equal,
    "Pow": tf.pow,
    "RealDiv": tf.realdiv,
    "Reciprocal": tf.math.reciprocal,
    "Relu": tf.nn.relu,
    "Relu6": tf.nn.relu6,
    "Rint": tf.round,
    "Round": tf.round,
    "Rsqrt": tf.math.rsqrt,
    "SelectV2": tf.where,
    "Selu": tf.nn.selu,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Sinh": tf.sinh,
    "Softplus": tf.nn.softplus,
    "Softsign": tf.nn.softsign,
    "Sqrt": tf.sqrt,
    "Square": tf.square,
    "Sub": tf.subtract,
    "Tan": tf.tan,
    "Tanh": tf.tanh,
}

_SMALL_VALUES = 2**16


def sum_inputs(weights: Any) -> tf.Tensor:
    """Returns the sum for each output channel."""
    return tf.reduce_sum(weights, list(range(len(weights.shape) - 1)))


_FUNCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    **ELEMENTWISE,
    "broadcast": tf.broadcast_to,
    "centred": lambda x: x - tf.reduce_mean(x, -1, keepdims=True),
    "concat": lambda *vectors: tf.concat(vectors, 0),
    "float32": lambda x: tf.cast(x, tf.float32),
    "floordiv": tf.math.floordiv,
    "floormod": tf.math.floormod,
    "gather": tf.gather,
    "int32": lambda x: tf.cast(x, tf.int32),
    "pad": tf.pad,
    "reshape": tf.reshape,
    "scatter": tf.scatter_nd,
    "shape": tf.shape,
    "stack": lambda *scalars: tf.stack(scalars),
    "sum_inputs": sum_inputs,
    "take": lambda x, indices, axis: tf.gather(x, indices, axis=axis),
    "transpose": tf.transpose,
}


@dataclasses.dataclass(frozen=True)
class Expr:
    """A function of other expressions, a named tensor, or a literal."""

    op: str
    args: tuple[Expr, ...] = ()
    # A tensor's name, or a literal's (dtype, shape, flat values).
    payload: Any = None

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.payload))

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Any) -> Expr:
        return call("AddV2", self, other)

    def __sub__(self, other: Any) -> Expr:
        return call("Sub", self, other)

    def __mul__(self, other: Any) -> Expr:
        return call("Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Expr:
        return call("RealDiv", self, other)

    def __rtruediv__(self, other: Any) -> Expr:
        return call("RealDiv", other, self)

    def __floordiv__(self, other: Any) -> Expr:
        return call("floordiv", self, other)

    def __neg__(self) -> Expr:
        return call("Neg", self)

    def __pow__(self, exponent: float) -> Expr:
        return call("Rsqrt", self) if exponent == -0.5 else call("Pow", self, exponent)

    def tensors(self) -> Iterator[str]:
        """Yields the names of the tensors that this reads."""
        if self.op == "tensor":
            yield self.payload
        for arg in self.args:
            yield from arg.tensors()

    def substitute(self, replacements: dict[Expr, Expr]) -> Expr:
        if self in replacements:
            return replacements[self]
        return Expr(self.op, tuple(arg.substitute(replacements) for arg in self.args), self.payload)


def named(tensor: str) -> Expr:
    return Expr("tensor", payload=tensor)


def literal(value: Any, dtype: str | None = None) -> Expr:
    """Returns a small constant. Python numbers become float32 or int32."""
    if isinstance(value, Expr):
        return value
    array = np.asarray(value)
    default = {"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype.name)
    dtype = dtype or (default if array.size else "int32")
    return Expr("literal", payload=(dtype, array.shape, tuple(array.ravel().tolist())))


def call(op: str, *args: Any) -> Expr:
    return Expr(op, tuple(map(literal, args)))


def vector(entries: Any) -> Expr:
    """Returns an int32 vector of numbers and scalar expressions."""
    is_known = not any(isinstance(entry, Expr) for entry in entries)
    return literal(list(entries), "int32") if is_known else call("stack", *entries)


class Evaluator:
    """Computes expressions with TensorFlow, eagerly or in a graph, each one once."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read
        self._known: dict[Expr, tf.Tensor] = {}

    def __call__(self, expr: Expr) -> tf.Tensor:
        if expr not in self._known:
            self._known[expr] = self._compute(expr, self)
        return self._known[expr]

    def once(self, expr: Expr) -> tf.Tensor:
        """Computes an expression eagerly, and keeps none of its large terms."""
        value = self._known[expr] if expr in self._known else self._compute(expr, self.once)
        if value.shape.num_elements() <= _SMALL_VALUES:
            self._known[expr] = value
        return value

    def keeping_only(self, expr: Expr) -> tf.Tensor:
        """Computes an expression and keeps the result, but none of its large terms."""
        return self._known.setdefault(expr, self.once(expr))

    def _compute(self, expr: Expr, evaluate: Callable[[Expr], tf.Tensor]) -> tf.Tensor:
        if expr.op == "tensor":
            return tf.convert_to_tensor(self._read(expr.payload))
        if expr.op == "literal":
            dtype, shape, values = expr.payload
            return tf.constant(np.array(values, dtype).reshape(shape))
        return _FUNCTIONS[expr.op](*map(evaluate, expr.args))
