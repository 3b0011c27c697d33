"""Computes with complex tensors as pairs of real ones.

Each rule leaves a `Complex` node of two real values, which the next one takes apart again. So none
remains, unless an op that has no rule reads it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize.sources.expansions import fourier
from quantize.sources.expansions.expander import Expander, rules, sizes

Part: TypeAlias = tf.Tensor | None  # None stands for zeros, which cost no op.
Pair = tuple[Part, Part]


def _times(x: Part, y: Part) -> Part:
    if x is None or y is None:
        return None
    for one, other in ((x, y), (y, x)):
        if one.shape == () and tf.get_static_value(one) == 1:
            return other
    return x * y


def _plus(x: Part, y: Part) -> Part:
    return y if x is None else x if y is None else x + y


def _minus(x: Part, y: Part) -> Part:
    return x if y is None else -y if x is None else x - y


def _filled(z: Pair) -> tuple[tf.Tensor, tf.Tensor]:
    x, y = z
    return tf.zeros_like(y) if x is None else x, tf.zeros_like(x) if y is None else y


def _multiply(z: Pair, w: Pair, times: Callable[[Part, Part], Part] = _times) -> Pair:
    (a, b), (c, d) = z, w
    return _minus(times(a, c), times(b, d)), _plus(times(a, d), times(b, c))


def _conjugate(z: Pair) -> Pair:
    return z[0], _minus(None, z[1])


def _magnitude(z: Pair) -> tf.Tensor:
    x, y = z
    if x is None or y is None:
        return tf.abs(_plus(x, y))
    return tf.sqrt(tf.square(x) + tf.square(y))


def _divide(z: Pair, w: Pair) -> Pair:
    if w[1] is not None:
        z, w = _multiply(z, _conjugate(w)), (sum(map(tf.square, _filled(w))), None)
    real, imaginary = (None if x is None else x / w[0] for x in z)
    return real, imaginary


def _exp(z: Pair) -> Pair:
    x, y = z
    size = tf.constant(1.0) if x is None else tf.exp(x)
    return (size, None) if y is None else (_times(size, tf.cos(y)), _times(size, tf.sin(y)))


def _angle(z: Pair) -> tf.Tensor:
    return tf.atan2(*reversed(_filled(z)))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Real": lambda z: _filled(z)[0],
    "Imag": lambda z: _filled(z)[1],
    "ComplexAbs": _magnitude,
    "Angle": _angle,
    "Conj": _conjugate,
    "Neg": lambda z: (_minus(None, z[0]), _minus(None, z[1])),
    **dict.fromkeys(["Add", "AddV2"], lambda z, w: tuple(map(_plus, z, w))),
    "Sub": lambda z, w: tuple(map(_minus, z, w)),
    "Mul": _multiply,
    "Square": lambda z: _multiply(z, z),
    **dict.fromkeys(["Div", "RealDiv"], _divide),
    "Exp": _exp,
    "Log": lambda z: (tf.math.log(_magnitude(z)), _angle(z)),
}
# These act on each part alone.
_LINEAR = (
    "Identity|StopGradient|EnsureShape|Reshape|ExpandDims|Squeeze|Transpose|Slice|StridedSlice|Pad|"
    "MirrorPad|Tile|BroadcastTo|ReverseV2|Roll|ConcatV2|Pack|Unpack|Split|SplitV|GatherV2|GatherNd|"
    "Select|SelectV2|Sum|Mean|Cumsum|AddN"
)
_BILINEAR = "MatMul|BatchMatMul|BatchMatMulV2|Einsum"


def _type_attr(node: Node) -> str | None:
    """Returns the attribute that makes a node's operands complex, if one does."""
    names = (name for name in ("T", "Tparams", "SrcT") if node.has_attr(name))
    return next((name for name in names if node.attr(name) == tf.complex64), None)


def _is_zero(value: Value) -> bool:
    array = value.node.inputs[1].constant if value.node.op == "Fill" else value.constant
    return value.node.op == "ZerosLike" or (array is not None and not np.any(array))


def _parts(z: Value, e: Expander) -> list[Value | None]:
    e.shape(z)
    if z.node.op == "Complex":
        parts = z.node.inputs
    elif z.node.op == "Cast" and z.node.attr("SrcT") == tf.float32:
        return [z.node.inputs[0], None]
    elif (array := z.constant) is not None:
        parts = [e.graph.add_constant(f"{z.node.name}/part", x) for x in (array.real, array.imag)]
    elif z.dtype == tf.float32:
        return [z, None]
    else:
        parts = e.build(z.node, lambda z: [tf.math.real(z), tf.math.imag(z)], z)
    for kept in (0, 1):
        if _is_zero(parts[1 - kept]) and parts[kept].shape == z.shape:
            return [None if i != kept else part for i, part in enumerate(parts)]
    if parts[0].shape == parts[1].shape:
        return list(parts)
    return list(e.build(z.node, _broadcast, *parts))


def _broadcast(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    shape = tf.broadcast_static_shape(x.shape, y.shape)
    real, imaginary = (v if v.shape == shape else tf.broadcast_to(v, sizes(x + y)) for v in (x, y))
    return real, imaginary


def _rewrite(node: Node, e: Expander, function: Callable[..., Any], *operands: Value) -> None:
    """`function` takes a pair for each operand, and returns a pair or a real tensor."""

    def expanded(*parts: Part) -> tf.Tensor:
        result = function(*zip(parts[::2], parts[1::2]))
        return tf.complex(*_filled(result)) if isinstance(result, tuple) else result

    e.rewrite(node, expanded, *(part for z in operands for part in _parts(z, e)))


def _arithmetic(node: Node, e: Expander) -> None:
    if _type_attr(node):
        _rewrite(node, e, _ARITHMETIC[node.op], *node.inputs)


def _cast(node: Node, e: Expander) -> None:
    if _type_attr(node):
        is_real = not node.attr("DstT").is_complex
        _rewrite(
            node,
            e,
            lambda z: tf.cast(_filled(z)[0], node.attr("DstT")) if is_real else z,
            *node.inputs,
        )


def _transform(node: Node, e: Expander) -> None:
    def expanded(z: Pair) -> Any:
        result = fourier.transform(node, (_filled(z)[0], z[1]))
        return result[0] if node.op == "IRFFT" else result

    _rewrite(node, e, expanded, node.inputs[0])


def _on_reals(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Applies a node's op to real operands."""
    attrs = {name: node.raw_attr(name) for name in node.attr_names}
    attrs[_type_attr(node) or "T"] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    return list(inputs[0].graph.create_op(node.op, list(inputs), attrs=attrs).outputs)


def _linear(node: Node, e: Expander) -> None:
    if not _type_attr(node):
        return
    e.shape(node.output())
    operands = [
        e.build(node, lambda *z: _filled(z), *_parts(x, e)) if x.dtype == tf.complex64 else (x, x)
        for x in node.inputs
    ]
    halves = [e.build(node, functools.partial(_on_reals, node), *half) for half in zip(*operands)]
    for index, pair in enumerate(zip(*halves)):
        e.replace(node.output(index), e.build(node, tf.complex, *pair))


def _bilinear(node: Node, e: Expander) -> None:
    def times(x: Part, y: Part) -> Part:
        return None if x is None or y is None else _on_reals(node, x, y)[0]

    def expanded(*pairs: Pair) -> Pair:
        flags = (node.attr(name, False) for name in ("adj_x", "adj_y"))
        z, w = (_conjugate(z) if is_adjoint else z for z, is_adjoint in zip(pairs, flags))
        return _multiply(z, w, times)

    if _type_attr(node) and len(node.inputs) == 2:
        _rewrite(node, e, expanded, *node.inputs)


RULES = {
    **rules("|".join(_ARITHMETIC), _arithmetic),
    **rules("|".join(fourier.TRANSFORMS), _transform),
    **rules(_LINEAR, _linear),
    **rules(_BILINEAR, _bilinear),
    "Cast": _cast,
}


def _factors(value: Value) -> list[Value]:
    if value.node.op != "Mul":
        return [value]
    return [factor for x in value.node.inputs for factor in _factors(x)]


def _is_length(value: Value, x: Value, y: Value) -> bool:
    total = value.node.inputs[0].node if value.node.op == "Sqrt" else None
    if total is None or total.op not in ("Add", "AddV2"):
        return False
    return {v.node.inputs[0] if v.node.op == "Square" else None for v in total.inputs} == {x, y}


def _without_phase(node: Node, e: Expander) -> None:
    """Writes `mask * abs(z) * cos(angle(z))` as `mask * real(z)`, and likewise for the sine."""
    for wave, size in (node.inputs, node.inputs[::-1]):
        if wave.node.op in ("Cos", "Sin") and (angle := wave.node.inputs[0].node).op == "Atan2":
            (y, x), factors = angle.inputs, _factors(size)
            if length := next((v for v in factors if _is_length(v, x, y)), None):
                factors.remove(length)
                part = x if wave.node.op == "Cos" else y
                e.rewrite(node, lambda *xs: functools.reduce(tf.multiply, xs), *factors, part)
                return


def _shape_of_real_part(node: Node, e: Expander) -> None:
    readers = [reader for reader in node.consumers if reader.op in ("Shape", "Size", "Rank")]
    if readers and e.shape(node.inputs[0]) == e.shape(node.output()):
        for reader in readers:
            reader.set_input(0, node.inputs[0])
            reader.set_attr("T", tf.float32)


CLEANUPS = {"Mul": _without_phase, "Complex": _shape_of_real_part}
