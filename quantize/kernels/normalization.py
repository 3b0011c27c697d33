"""Gives layer, RMS, group and instance norms one form, however they were written.

The data is centred, divided by its root mean square, and only then scaled and shifted. So no two
large terms cancel, and only the statistics, which are few, can need more than 8 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from graph_transforms import affine
from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Match, OneOf, Pattern, constant
from quantize.ir.expressions import Expr, literal, named
from quantize.ir.ops import Tensor
from quantize.kernels import linear, reduction
from quantize.kernels.builder import Builder, Claim, known, recognises
from quantize.kernels.functions import uniform


def _through(op: str, inner: Pattern | str, *operands: str) -> Pattern:
    return OneOf(Pattern(op, inner, *operands), inner)


_SQUARE = OneOf(
    Pattern("Square", "centred"),
    Pattern("Mul", "centred", "centred"),
    Pattern("Pow", "centred", constant(near=2)),
    Pattern("SquaredDifference", "x", _through("StopGradient", "mean")),
)
_VARIANCE = Pattern("Mean", _SQUARE, constant("axes"), name="variance")
_PADDED = _through("Add|AddV2", _VARIANCE, "epsilon")
_SCALE = OneOf(
    Pattern("Mul", Pattern("Rsqrt", _PADDED), "gamma", name="scale"),
    Pattern("Rsqrt", _PADDED, name="scale"),
)
_PRODUCT = OneOf(
    Pattern("Mul", "centred", _SCALE), Pattern("RealDiv|Div", "centred", Pattern("Sqrt", _PADDED))
)
# As batch norm is written: x * scale + (beta - mean * scale).
_OFFSET = OneOf(
    Pattern("Sub", "beta", Pattern("Mul", "mean", _SCALE)),
    Pattern("Mul", Pattern("Neg", "mean"), _SCALE),
)
_SUM = Pattern("Add|AddV2", Pattern("Mul", "x", _SCALE), _OFFSET)
# Keras 2 makes a layer norm of a fused batch norm, whose statistics are flat.
_FLAT_OFFSET = Pattern("Sub", "beta", Pattern("Mul", Pattern("Reshape", "mean", "flat"), _SCALE))
_FLAT_SUM = Pattern(
    "AddV2",
    Pattern("Mul", "x", Pattern("Reshape", _SCALE, "sizes", name="scales")),
    Pattern("Reshape", _FLAT_OFFSET, "shift_sizes", name="shifts"),
)
_NORM = OneOf(_PRODUCT, _SUM, _FLAT_SUM)


@recognises("Mul|RealDiv|Div|Add|AddV2")
def _norm(root: Node, b: Builder) -> Claim | None:
    if b.in_place or root.output().dtype != "float32":
        return None
    matches = [match for match in _NORM.matches(root) if _is_norm(match, b)]
    if not matches:
        return None
    match = max(matches, key=lambda match: len(match.nodes))
    return Claim(sorted(match.nodes, key=b.region.position), functools.partial(_lower, match))


def _data(match: Match) -> Value:
    return match["centred"] if "centred" in match else match["x"]


def _is_norm(match: Match, b: Builder) -> bool:
    data = _data(match)
    if b.region.is_static(data) or not data.shape or data.shape != match.root.shape:
        return False
    if "centred" in match and "x" in match:
        is_gap = data.node.op == "Sub" and list(data.node.inputs) == [match["x"], match["mean"]]
        if not is_gap:
            return False
    if "epsilon" in match and (match["epsilon"].constant is None or match["epsilon"].shape):
        return False
    if "flat" in match:
        kept = tuple(1 if i in _axes(match) else n for i, n in enumerate(data.shape))
        is_neutral = "gamma" in match and (uniform(match["gamma"]), uniform(match["beta"])) == (
            1,
            0,
        )
        shapes = {match[name].shape for name in ("mean", "scales", "shifts")}
        return is_neutral and shapes == {kept} and len(_axes(match)) == len(kept) - 1
    parameters = (match[name] for name in ("gamma", "beta") if name in match)
    return match["variance"].node.attr("keep_dims") and all(map(b.region.is_parameter, parameters))


def _axes(match: Match) -> list[int]:
    axes, shape = match["axes"].constant, _data(match).shape
    assert axes is not None and shape
    return sorted({axis % len(shape) for axis in axes.ravel().tolist()})


def _lower(match: Match, root: Node, b: Builder) -> Tensor:
    if "centred" in match:
        centred = b.tensor(match["centred"])
    else:
        centred = b.emit("SUB", b.tensor(match["x"]), b.operand(match["mean"]))
    epsilon = named(match["epsilon"].name) if "epsilon" in match else literal(0.0)
    y = _normalised(b, centred, _axes(match), epsilon)
    kinds = {} if "flat" in match else {"gamma": "mul", "beta": "add"}
    links = [
        affine.Link(root, kind, (match[name],)) for name, kind in kinds.items() if name in match
    ]
    return _scaled(b, y, links) if links else y


def _normalised(b: Builder, x: Tensor, axes: Sequence[int], epsilon: Expr) -> Tensor:
    first = min((axis for axis in axes if x.shape[axis] != 1), default=x.rank)
    is_row = all(i in axes or x.shape[i] == 1 for i in range(first, x.rank))
    length = math.prod(size or math.inf for size in x.shape[first:])
    if not is_row or length > linear.MAX_PRODUCTS or b.bits > 16:  # Float rounds no square.
        return _by_mean(b, x, axes, epsilon)
    rows = b.reshape(x, [-1, 1, int(length)])
    if not b.target.has_row_products:
        return b.reshape(_by_mean(b, rows, [2], epsilon), b.sizes(x))
    # A row times itself adds up its squares without rounding each.
    total = linear.batch_matmul(b, rows, rows, (rows.shape[0], 1, 1), adj_y=True)
    root = b.emit("RSQRT", b.emit("ADD", total, epsilon * float(length)))
    y = b.emit("MUL", rows, b.emit("MUL", root, literal(math.sqrt(length))))
    return b.reshape(y, b.sizes(x))


def _by_mean(b: Builder, x: Tensor, axes: Sequence[int], epsilon: Expr) -> Tensor:
    variance = reduction.reduce(b, "MEAN", b.emit("MUL", x, x), axes, keep_dims=True)
    return b.emit("MUL", x, b.emit("RSQRT", b.emit("ADD", variance, epsilon)))


def _scaled(b: Builder, x: Tensor, links: list[affine.Link]) -> Tensor:
    """Applies gamma and beta: in one pass, if they have a number for each of the last axes."""
    shapes = {_without_leading_ones(link.operands[0].shape or ()) for link in links}
    trailing = shapes.pop()
    if shapes or not trailing or trailing != x.shape[-len(trailing) :]:
        for link in links:
            x = b.emit(link.kind.upper(), x, named(link.operands[0].name))
        return x
    sizes = known(*trailing)
    epilogue = linear.absorb_epilogue(b, -1, sizes)
    epilogue.links[:0] = links
    return epilogue.finish(b, linear.per_channel(b, x, math.prod(sizes), epilogue))


def _without_leading_ones(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    return tuple(shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :])
