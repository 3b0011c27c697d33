"""Lowering for files whose activations stay float.

The rules are the integer ones, less those that only make up for a missing integer kernel: float has
a quotient, a root and a cast of its own. What remains is left to TensorFlow's converter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.graph import Node
from quantize.ir.builder import Declined, OpBuilder
from quantize.ir.expressions import ELEMENTWISE, Expr, call, literal
from quantize.ir.ops import Operand, QuantSpec, Tensor
from quantize.kernels.builder import Builder, Lowering
from quantize.kernels.table import Weights, row

FLOAT32 = QuantSpec(32, "float")
# The patterns that end in these ops stand in for a float kernel.
UNCLAIMED = frozenset({"Cast", "Pow", "Atan2", "Angle", "ComplexAbs"})
# The TensorFlow ops that are one float builtin, of the same name.
_FLOAT_ONLY = ("Atan2", "Ceil", "Cos", "Div", "Floor", "Neg", "Pow", "Round", "Sign", "Sin", "Sqrt")
for _op in _FLOAT_ONLY:
    row(_op.upper(), ELEMENTWISE[_op], (1, 1), options={"Div": "Div"}.get(_op), bits=())


def _look_up_rows(ids: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.gather(weights, ids, axis=1), [*range(1, len(ids.shape) + 1), 0])


# The table is held transposed: so each row has a scale, and a tied output layer the same weights.
row(
    "EMBEDDING_LOOKUP",
    _look_up_rows,
    (1, 1),
    weights=Weights((1, 0)),
    tolerance=(1, 2),
    version=lambda op: {"int8": 4, "int4": 4, "int2": 5}.get(op.inputs[1].dtype, 1),
    bits=(),
)


class FloatBuilder(Builder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.bits, self._activations = FLOAT32.bits, FLOAT32

    def has(self, kernel: str) -> bool:
        return True

    def apply(self, kernel: str, *operands: Operand | float) -> Tensor:
        """Emits an elementwise op, whose result has the shape to which its tensors broadcast."""
        shape = tf.TensorShape([])
        for x in operands:
            if isinstance(x, Tensor):
                shape = tf.broadcast_static_shape(shape, tf.TensorShape(x.shape))
        dtype = "bool" if kernel.endswith(("EQUAL", "LESS", "GREATER")) else "float32"
        operands = tuple(literal(x) if isinstance(x, float) else x for x in operands)
        return self.emit(kernel, *operands, shape=tuple(shape), dtype=dtype)

    def emit_many(
        self,
        kernel: str,
        inputs: Sequence[Operand],
        shapes: Sequence[Shape],
        dtype: str | Sequence[str],
        activation: str | None = None,
        **attrs: Any,
    ) -> list[Tensor]:
        x: Any = inputs[0]
        if kernel == "LOOKUP":
            result = self._written_out(attrs["function"], x)
            assert isinstance(result, Tensor)
            return [result]
        if kernel == "FAKE_QUANT":
            return [self.clip(x, attrs["low"], attrs["high"])]
        if kernel == "FROM_INTEGER":
            raise Declined("its integer form would round")
        if kernel.title() in _FLOAT_ONLY or kernel == "EMBEDDING_LOOKUP":
            return OpBuilder.emit_many(self, kernel, inputs, shapes, dtype, **attrs)
        return super().emit_many(kernel, inputs, shapes, dtype, activation, **attrs)

    def _written_out(self, function: Expr, x: Tensor) -> Operand:
        """Emits the ops of a function that an integer file would hold as a table."""
        if not any(function.tensors()):
            return function
        if function.op == "tensor":
            return x
        if function.op not in _FORMS:
            raise Declined(f"LiteRT has no builtin for {function.op}")
        return _FORMS[function.op](self, *(self._written_out(arg, x) for arg in function.args))


def _builtin(kernel: str) -> Callable[..., Tensor]:
    return lambda b, *operands: b.apply(kernel, *operands)


def _softplus(b: FloatBuilder, x: Tensor) -> Tensor:
    """In the form whose exponential cannot overflow."""
    rest = _FORMS["Log1p"](b, b.apply("EXP", b.apply("NEG", b.apply("ABS", x))))
    return b.apply("ADD", b.apply("RELU", x), rest)


def _selu(b: FloatBuilder, x: Tensor) -> Tensor:
    negative = b.apply("MUL", b.apply("ELU", b.apply("MINIMUM", x, 0.0)), 1.7580993408)
    return b.apply("ADD", b.apply("MUL", b.apply("RELU", x), 1.0507009874), negative)


def _power(b: FloatBuilder, x: Operand, exponent: Operand) -> Tensor:
    for count in (2, 3):  # Products are many times quicker than POW.
        if exponent == literal(float(count)):
            square = b.apply("MUL", x, x)
            return square if count == 2 else b.apply("MUL", square, x)
    return b.apply("POW", x, exponent)


def _unless_zero(b: FloatBuilder, tested: Operand, y: Tensor) -> Tensor:
    is_tensor = isinstance(tested, Tensor)
    is_zero = b.apply("EQUAL", tested, 0.0) if is_tensor else call("Equal", tested, 0.0)
    return b.apply("SELECT_V2", is_zero, 0.0, y)


def _log(b: FloatBuilder, x: Operand) -> Operand:
    return b.apply("LOG", x) if isinstance(x, Tensor) else call("Log", x)


# The float form of elementwise ops, where the integer one differs or is missing.
_OWN_FORMS: dict[str, Callable[..., Tensor]] = {
    **{op: _builtin(op.upper()) for op in _FLOAT_ONLY},
    "DivNoNan": lambda b, x, y: _unless_zero(b, y, b.apply("DIV", x, y)),
    "Expm1": lambda b, x: b.apply("SUB", b.apply("EXP", x), 1.0),
    "Inv": lambda b, x: b.apply("DIV", 1.0, x),
    "IsFinite": lambda b, x: b.apply("LESS", b.apply("ABS", x), math.inf),
    "IsInf": lambda b, x: b.apply("EQUAL", b.apply("ABS", x), math.inf),
    "IsNan": lambda b, x: b.apply("NOT_EQUAL", x, x),
    "Log1p": lambda b, x: b.apply("LOG", b.apply("ADD", x, 1.0)),
    "Pow": _power,
    "RealDiv": _builtin("DIV"),
    "Reciprocal": lambda b, x: b.apply("DIV", 1.0, x),
    "Rint": _builtin("ROUND"),
    "Selu": _selu,
    "Softplus": _softplus,
    "Softsign": lambda b, x: b.apply("DIV", x, b.apply("ADD", b.apply("ABS", x), 1.0)),
    "Tan": lambda b, x: b.apply("DIV", b.apply("SIN", x), b.apply("COS", x)),
    "Xdivy": lambda b, x, y: _unless_zero(b, x, b.apply("DIV", x, y)),
    "Xlogy": lambda b, x, y: _unless_zero(b, x, b.apply("MUL", x, _log(b, y))),
}
_SAME_NAME = "Abs Add Elu Exp Greater Less Log Maximum Minimum Mul Relu Relu6 Rsqrt Sub Tanh"
_FORMS = {
    **{op: _builtin(op.upper()) for op in _SAME_NAME.split()},
    "AddV2": _builtin("ADD"),
    "SelectV2": _builtin("SELECT_V2"),
    "Sigmoid": _builtin("LOGISTIC"),
    "Square": lambda b, x: b.apply("MUL", x, x),
    **_OWN_FORMS,
}


def _elementwise(node: Node, b: Builder) -> Tensor:
    operands = b.operands(node.inputs)
    if node.op == "Pow" and (exponent := node.inputs[1].constant) is not None:
        operands[1] = literal(exponent) if not exponent.ndim else operands[1]
    y = _OWN_FORMS[node.op](b, *operands)
    if y.shape != (shape := b.tensor(node.output()).shape):  # A constant operand was the larger.
        b.ops[-1] = b.ops[-1].replace(outputs=(y := y.derived("whole", shape=shape),))
    return y


def _cast(node: Node, b: Builder) -> Tensor:
    x, dtype = b.tensor(node.inputs[0]), b.tensor(node.output()).dtype
    return x if x.dtype == dtype else b.emit("CAST", x, dtype=dtype, to=dtype)


def _embedding(node: Node, b: Builder) -> Tensor:
    ids, table = b.tensor(node.inputs[1]), b.static(node.inputs[0], "table")
    if ids.dtype != "int32":
        ids = b.emit("CAST", ids, dtype="int32", to="int32")
    (_, width) = node.inputs[0].shape or ()
    count = None if None in ids.shape else math.prod(size or 0 for size in ids.shape)
    flat, weights = b.reshape(ids, [count or -1]), call("transpose", table)
    rows = b.emit("EMBEDDING_LOOKUP", flat, weights, shape=(count, width), dtype="float32")
    return b.reshape(rows, [*b.sizes(ids), width or -1])


def _is_embedding(node: Node, b: Builder) -> bool:
    if node.op not in ("Gather", "GatherV2") or node.attr("batch_dims", 0):
        return False
    table, _, *axis = node.inputs
    is_table = table.dtype == "float32" and len(table.shape or ()) == 2
    return is_table and b.region.is_parameter(table) and all(x.constant in (0, -2) for x in axis)


def lowering_of(node: Node, b: Builder) -> Lowering | None:
    """Returns the rule for a node, if it is not the integer one."""
    if node.op == "Cast":
        return _cast
    if _is_embedding(node, b):
        return _embedding
    is_scaled = node.op in ("RealDiv", "Div") and b.region.is_static(node.inputs[1])
    if node.op in _OWN_FORMS and node.inputs[0].dtype == "float32" and not is_scaled:
        return _elementwise
    return None
