"""Functions of two tensors that a table of one cannot hold: powers, angles and lengths."""

from __future__ import annotations

from graph_transforms.graph import Node
from quantize.ir.builder import Declined
from quantize.ir.expressions import call, literal, named
from quantize.ir.ops import Operand, Tensor
from quantize.kernels import arithmetic  # noqa: F401 (adds the rule for a quotient)
from quantize.kernels.activations import square_root
from quantize.kernels.builder import LOWERINGS, Builder, Claim, constant, lowers, recognises
from quantize.kernels.reduction import reduce
from quantize.kernels.signs import is_never_negative

_X = named("x")
_TINY = 1e-30


def _apply(b: Builder, op: str, x: Tensor) -> Tensor:
    if b.has(op.upper()):
        return b.emit(op.upper(), x)
    return b.emit("LOOKUP", x, function=call(op, _X))


def _log(b: Builder, x: Operand) -> Operand:
    if isinstance(x, Tensor):
        return _apply(b, "Log", x)
    return call("Log", call("Maximum", x, _TINY))


@recognises("Pow")
def _varying_power(root: Node, b: Builder) -> Claim | None:
    """One fixed exponent or base makes a function of one tensor. Learned ones, as in generalised
    mean pooling and PCEN, do not."""
    arrays = (x.constant for x in root.inputs)
    is_table = any(array is not None and (array == array.flat[0]).all() for array in arrays)
    is_table = is_table or any(x.node.op in ("Fill", "OnesLike") for x in root.inputs)
    return None if is_table else Claim([root], _power)


def _power(node: Node, b: Builder) -> Tensor:
    if not b.tensor(node.output()).is_real:
        raise Declined("it raises integers to a power")
    # A negative base has no fractional power in float either.
    powers = node.inputs[1].constant
    is_fractional = powers is not None and (powers % 1 != 0).all()
    if not is_fractional and not is_never_negative(node.inputs[0].node):
        raise Declined("its base may be negative; clip that at zero first")
    base, exponent = b.operands(node.inputs)
    return _apply(b, "Exp", b.like(node, "MUL", _log(b, base), exponent))


@lowers("Xlogy")
def _product_with_log(node: Node, b: Builder) -> Tensor:
    x, y = b.operands(node.inputs)
    if isinstance(x, Tensor) and isinstance(y, Tensor):  # The log of zero would set the range.
        is_zero = b.emit("EQUAL", x, literal(0.0), dtype="bool")
        y = b.like(node, "SELECT_V2", is_zero, literal(1.0), y)
    return b.like(node, "MUL", x, _log(b, y))


lowers("Xdivy")(LOWERINGS["DivNoNan"])


@lowers("EuclideanNorm")
def _length(node: Node, b: Builder) -> Tensor:
    x, axes = b.tensor(node.inputs[0]), constant(node.inputs[1], "axis").ravel().tolist()
    return square_root(b, reduce(b, "SUM", b.emit("MUL", x, x), axes, node.attr("keep_dims")))


@recognises("Atan2")
def _angle_of_two(root: Node, b: Builder) -> Claim | None:
    if any(map(b.region.is_static, root.inputs)):
        return None
    return Claim([root], lambda _, b: _angle(b, root, *map(b.tensor, root.inputs)))


@recognises("ComplexAbs|Angle")
def _polar(root: Node, b: Builder) -> Claim | None:
    """Speech models take the magnitude or the phase of two real halves of a spectrum."""
    if (joined := root.inputs[0].node).op != "Complex" or b.region.position(joined) < 0:
        return None

    def lower(node: Node, b: Builder) -> Tensor:
        x, y = map(b.tensor, joined.inputs)
        if node.op == "Angle":
            return _angle(b, node, y, x)
        return square_root(b, b.like(node, "ADD", b.emit("MUL", x, x), b.emit("MUL", y, y)))

    return Claim([joined, root], lower)


def _angle(b: Builder, node: Node, y: Tensor, x: Tensor) -> Tensor:
    """The way round the diamond |x| + |y| = 1, from 0 to 2, is nearly even in the angle."""
    size = b.like(node, "ADD", b.emit("ABS", x), b.emit("ABS", y))
    root = b.emit("RSQRT", size)
    way = b.emit("MUL", b.emit("MUL", b.emit("SUB", size, x), root), root)
    across = 1.0 + -_X
    height = call("Maximum", 1.0 + -call("Abs", across), 0.0)
    angle = b.emit("LOOKUP", way, function=call("Atan2", height, across))
    is_below = b.emit("LESS", y, literal(0.0), dtype="bool")
    return b.like(node, "SELECT_V2", is_below, b.emit("MUL", angle, literal(-1.0)), angle)
