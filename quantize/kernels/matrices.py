"""Linear algebra that is a fixed choice of elements, or a product with a fixed matrix."""

from __future__ import annotations

import math

import numpy as np

from graph_transforms.graph import Node, Value
from graph_transforms.patterns import OneOf, Pattern
from quantize.ir.builder import Declined
from quantize.ir.expressions import Expr, call, literal
from quantize.ir.ops import Operand, Tensor
from quantize.kernels import layout, linear
from quantize.kernels.builder import Builder, Claim, constant, known, lowers, recognises
from quantize.kernels.logic import select


def _depths(rows: int, columns: int) -> Expr:
    """Returns how far each element lies below the main diagonal."""
    return call("reshape", literal(range(rows)), [-1, 1]) - literal(range(columns))


def _check_main_diagonal(offsets: list[Value]) -> None:
    if offsets and np.any(constant(offsets[0], "offset")):
        raise Declined("only the main diagonal has an integer form")


@lowers("MatrixBandPart")
def _band(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    rows, columns = known(*x.shape[-2:])
    below, above = (constant(value, "band").item() for value in node.inputs[1:])
    depth = _depths(rows, columns)
    is_inside = call(
        "LogicalAnd",
        call("LessEqual", depth, rows if below < 0 else below),
        call("LessEqual", -depth, columns if above < 0 else above),
    )
    if x.dtype == "bool":
        return b.emit("LOGICAL_AND", x, is_inside)
    return select(b, node, is_inside, x, literal(0, x.dtype))


@lowers("MatrixDiagPart|MatrixDiagPartV2|MatrixDiagPartV3")
def _diagonal(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    _check_main_diagonal(list(node.inputs[1:]))
    rows, columns = known(*x.shape[-2:])
    # Ethos-U takes no stride along the last axis.
    flat = b.reshape(x, [*b.sizes(x)[:-2], rows * columns, 1])
    last = (min(rows, columns) - 1) * (columns + 1)
    y = layout.slice_axis(b, flat, x.rank - 2, range(0, last + 1, columns + 1))
    return b.reshape(y, b.sizes(y)[:-1])


def _with_diagonal(b: Builder, node: Node, diagonal: Value, others: Operand) -> Tensor:
    rows, columns = known(*b.tensor(node.output()).shape[-2:])
    if rows != columns:
        raise Declined("only a square matrix has an integer form")
    values = b.operand(diagonal)
    if isinstance(values, Tensor):
        values = layout.expand_dims(b, values, values.rank)
    else:
        values = call("reshape", values, call("concat", call("shape", values), [1]))
    return select(b, node, call("Equal", _depths(rows, columns), 0), values, others)


@lowers("MatrixSetDiag|MatrixSetDiagV2|MatrixSetDiagV3")
def _set_diagonal(node: Node, b: Builder) -> Tensor:
    _check_main_diagonal(list(node.inputs[2:]))
    return _with_diagonal(b, node, node.inputs[1], b.operand(node.inputs[0]))


@lowers("MatrixDiag|MatrixDiagV2|MatrixDiagV3")
def _diagonal_matrix(node: Node, b: Builder) -> Tensor:
    _check_main_diagonal(list(node.inputs[1:]))
    zero = literal(0, b.tensor(node.inputs[0]).dtype)
    others = b.operand(node.inputs[4]) if len(node.inputs) > 1 else zero
    return _with_diagonal(b, node, node.inputs[0], others)


@lowers("Cross")
def _cross(node: Node, b: Builder) -> Tensor:
    def turned(x: Operand, by: int) -> Operand:
        if isinstance(x, Expr):
            return call("take", x, np.roll(range(3), -by), -1)
        parts = [layout.slice_axis(b, x, x.rank - 1, kept) for kept in (range(by, 3), range(by))]
        return layout.concatenate(b, parts, x.rank - 1)

    x, y = b.operands(node.inputs)
    return b.emit("SUB", *(b.like(node, "MUL", turned(x, i), turned(y, 3 - i)) for i in (1, 2)))


@lowers("XlaDynamicUpdateSlice")
def _update_slice(node: Node, b: Builder) -> Tensor:
    """This is `keras.ops.slice_update`. Along each axis, the old values go round the new."""
    whole, y = b.tensor(node.inputs[0]), b.tensor(node.inputs[1])
    starts = constant(node.inputs[2], "start").tolist()
    known(*whole.shape[1:], *y.shape[1:])
    axes, cuts = [i for i in range(y.rank) if y.shape[i] != whole.shape[i]], []
    for axis in axes:
        size, length = known(whole.shape[axis], y.shape[axis])
        start = min(max(starts[axis], 0), size - length)
        sides = range(start), range(start + length, size)
        cuts.append((axis, [[layout.slice_axis(b, whole, axis, s)] if s else [] for s in sides]))
        if axis != axes[-1]:
            whole = layout.slice_axis(b, whole, axis, range(start, start + length))
    for axis, (before, after) in reversed(cuts):
        y = layout.concatenate(b, [*before, y, *after], axis)
    return y


@lowers("SparseTensorDenseMatMul")
def _sparse_product(node: Node, b: Builder) -> Tensor:
    """A graph network's fixed adjacency matrix is stored whole."""
    places, values = (b.static(value, "sparse matrix") for value in node.inputs[:2])
    shape = constant(node.inputs[2], "sparse matrix's shape").tolist()
    weights = call("scatter", call("int32", places), values, shape)
    is_adjoint = node.attr("adjoint_a")
    x = b.tensor(node.inputs[3])
    y = linear.dense(
        b,
        x if node.attr("adjoint_b") else b.move_axis(x, 0, -1),
        weights if is_adjoint else call("transpose", weights),
        shape[is_adjoint],
        linear.Epilogue(),
    )
    return b.move_axis(y, -1, 0)


_AS_COMPLEX = OneOf(Pattern("Cast", "x"), Pattern("Complex", "x", "imaginary"))
_FOURIER_MIX = Pattern("Real", Pattern("FFT|FFT2D", _AS_COMPLEX, name="spectrum"))


def _is_zero(value: Value) -> bool:
    array = value.node.inputs[1].constant if value.node.op == "Fill" else value.constant
    return value.node.op == "ZerosLike" or (array is not None and not array.any())


def _waves(b: Builder, x: Tensor, op: str) -> Tensor:
    """Multiplies the last axis by the cosines or the sines of the Fourier transform."""
    (count,) = known(x.shape[-1])
    places = literal(range(count))
    turns = call("floormod", call("reshape", places, [-1, 1]) * places, count)
    waves = call(op, call("float32", turns) * (2 * math.pi / count))
    return linear.dense(b, x, waves, count, linear.Epilogue())


@recognises("Real")
def _fourier_mix(root: Node, b: Builder) -> Claim | None:
    """FNet mixes tokens with the real part of a Fourier transform."""
    if (match := _FOURIER_MIX.match(root)) is None or match["x"].dtype != "float32":
        return None
    spectrum = match["spectrum"].node
    made = spectrum.inputs[0].node
    if made.op == "Complex" and not _is_zero(made.inputs[1]):
        return None

    def lower(node: Node, b: Builder) -> Tensor:
        x = b.tensor(match["x"])
        if spectrum.op == "FFT":
            return _waves(b, x, "Cos")
        parts = [_waves(b, b.move_axis(_waves(b, x, op), -1, -2), op) for op in ("Cos", "Sin")]
        return b.move_axis(b.emit("SUB", *parts), -1, -2)

    return Claim([made, spectrum, root], lower)
