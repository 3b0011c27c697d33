"""Folds per-channel scales and shifts, batch norm among them, into linear ops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np

from graph_transforms import affine, attributes, editing, shapes
from graph_transforms.affine import Channels, Link
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.patterns import Match, Pattern
from graph_transforms.registry import Context, register
from graph_transforms.rewriting import Rule, rule
from graph_transforms.transforms.linear_ops import (
    LINEAR_OPS,
    Linear,
    channels_through,
    is_constant,
    linear_at,
    spread,
)

_ALL_KINDS = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "norm"})
_NOT_FINITE = "the folded weights would not be finite"
_LINEAR = Pattern("|".join(sorted(LINEAR_OPS)))


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A linear op, followed as far as `value` through ops that keep its channels apart."""

    linear: Linear
    value: Value
    channels: Channels


def _layer_from(node: Node) -> _Layer | None:
    if (linear := linear_at(node)) is None:
        return None
    value, channels = node.output(), linear.channels
    while (reader := affine.sole_reader(value)) and (
        moved := channels_through(reader, value, channels)
    ):
        value, channels = reader.output(), moved
    return _Layer(linear, value, channels)


def _chain(value: Value, channels: Channels, kinds: Collection[str]) -> list[Link]:
    """Returns the chain after a value, as far as its last link of the wanted kinds."""
    links = affine.chain_after(value, channels, is_constant)
    while links and links[-1].kind not in kinds:
        links.pop()
    return links


def _reduce(links: Sequence[Link], count: int) -> tuple[np.ndarray | None, np.ndarray | None] | str:
    vectors = {
        v: np.asarray(v.constant, np.float64).ravel() for link in links for v in link.operands
    }
    if any(vector.size not in (1, count) for vector in vectors.values()):
        return "an operand does not have one number for each channel"
    with np.errstate(all="ignore"):
        scale, shift = affine.fold(links, vectors.__getitem__)
    return (None if scale is None else np.ravel(scale)), shift


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        array = array.astype(dtype, copy=False)
    return array if np.isfinite(array).all() else None


def _scaled(linear: Linear, axes: tuple[int, ...], scale: np.ndarray) -> np.ndarray | None:
    weights = np.asarray(linear.weights.constant)
    precision = np.float64 if weights.itemsize == 8 else np.float32
    with np.errstate(all="ignore"):
        return _cast(weights * linear.along(axes, scale).astype(precision), weights.dtype)


def _bias_format(linear: Linear, channels: Channels) -> str | None:
    """Returns the layout in which BiasAdd can add a vector to the channels, if there is one."""
    if channels.axis == -1 and channels.rank >= 2:
        return "NHWC"
    return "NCHW" if channels.axis == 1 - channels.rank and "Conv" in linear.node.op else None


def _become_shift(
    graph: Graph, node: Node, layer: _Layer, shift: np.ndarray, sources: Sequence[Value]
) -> None:
    name = f"{layer.linear.node.name}_bn_offset"
    layout = _bias_format(layer.linear, layer.channels)
    # The weights of a grouped transposed convolution do not tell its count of channels.
    if shift.size == 1 and layer.linear.is_transposed:
        layout, shift = None, shift.reshape(())
    elif layout:
        shift = np.broadcast_to(shift, layer.channels.count)
    else:
        shift = spread(shift, layer.channels)
    inputs = [layer.value, editing.derived_constant(graph, name, shift, sources)]
    if layout:
        node.become("BiasAdd", inputs, T=attributes.dtype_of(shift), data_format=layout)
    else:
        node.become("Add", inputs, T=attributes.dtype_of(shift))


def _drop_links(graph: Graph, links: Sequence[Link], operands: Sequence[Value]) -> None:
    """Takes links out of the graph, but for those that its control flow or outputs need."""
    for link in links:
        if not editing.obstacle_to_bypass(graph, link.node):
            editing.bypass(graph, link.node)
    graph.discard(value.node for value in operands)


def _neutralise(links: Sequence[Link], x: Value) -> list[Value]:
    """Makes each link of a chain an Identity. Returns the operands that they had."""
    for link in links:
        link.node.become("Identity", [x], T=link.node.attr("T"))
        x = link.node.output()
    return [value for link in links for value in link.operands]


def _fold_chain(graph: Graph, layer: _Layer, links: list[Link], parts: list[Linear]) -> str | None:
    """Folds a chain into the linear ops whose channels, side by side, make up `layer.value`."""
    reduced = _reduce(links, layer.channels.count)
    if isinstance(reduced, str):
        return reduced
    scale, shift = reduced
    weights = []
    if scale is not None:
        ends = np.cumsum([part.channels.count for part in parts])[:-1]
        pieces = np.split(scale, ends) if scale.size > 1 else [scale] * len(parts)
        weights = [_scaled(part, part.out_axes, piece) for part, piece in zip(parts, pieces)]
    bias = None if shift is None else _cast(shift, links[-1].node.attr("T").as_numpy_dtype)
    if any(array is None for array in weights) or (shift is not None and bias is None):
        return _NOT_FINITE
    for part, array in zip(parts, weights):
        editing.replace_constant(graph, part.node, part.weight_slot, np.asarray(array))
    last = links[-1].node
    operands = _neutralise(links, layer.value)
    if bias is None:
        waits = set(editing.waits_of_constants([layer.linear.weights]))
        editing.wait_for(last, [n for n in editing.waits_of_constants(operands) if n not in waits])
    else:
        _become_shift(graph, last, dataclasses.replace(layer, value=last.inputs[0]), bias, operands)
    _drop_links(graph, links[:-1], operands)
    if bias is None:
        editing.absorb_identity(graph, last)
    return None


def _is_settled(layer: _Layer, links: list[Link]) -> bool:
    steps = [link for link in links if link.kind != "same"]
    if len(steps) != 1 or steps[0].kind != "add":
        return not steps
    can_be_bias = _bias_format(layer.linear, layer.channels) and not layer.linear.is_transposed
    return steps[0].node.op == "BiasAdd" or not can_be_bias


def _why_not(layer: _Layer) -> str | None:
    readers = [node for node in layer.value.consumers if node.op in affine.LINK_OPS]
    if readers and len(layer.value.uses) > 1:
        return "its result has more than one reader"
    if readers and readers[0].op in affine.FUSED_BATCH_NORMS and readers[0].attr("is_training"):
        return f"{readers[0].name} is in training mode"
    if readers and not affine.link_at(readers[0], layer.value, layer.channels, is_constant):
        return f"{readers[0].name} is not a constant scale or shift of each channel"
    return None


def _fold_after(kinds: Collection[str], graph: Graph, match: Match) -> Value | str | None:
    if (layer := _layer_from(match.root.node)) is None:
        return "its weights are not a float constant; run fold_constants first"
    links = _chain(layer.value, layer.channels, kinds)
    if _is_settled(layer, links):
        return _why_not(layer)
    return _fold_chain(graph, layer, links, [layer.linear]) or match.root


def _fold_after_concat(kinds: Collection[str], graph: Graph, match: Match) -> Value | str | None:
    node = match.root.node
    *values, axis = node.inputs if node.op == "ConcatV2" else [*node.inputs[1:], node.inputs[0]]
    parts = [part for value in values if len(value.uses) == 1 and (part := linear_at(value.node))]
    if len(parts) < len(values) or axis.constant is None or node.attr("N") < 2:
        return None
    first = parts[0].channels
    if any(part.node.op.startswith("Batch") or part.is_transposed for part in parts):
        return None  # Their rank, or their count of channels, is not certain.
    if {part.channels.axis for part in parts} != {axis.constant.item() % first.rank - first.rank}:
        return None
    channels = dataclasses.replace(first, count=sum(part.channels.count for part in parts))
    layer = _Layer(parts[0], match.root, channels)
    links = _chain(match.root, channels, kinds)
    if _is_settled(layer, links):
        return None
    return _fold_chain(graph, layer, links, parts) or match.root


def preceding_rules(kinds: Collection[str] = _ALL_KINDS) -> list[Rule]:
    """Returns rules that fold each chain as far as its last link of one of the given kinds."""
    concat = Pattern("Concat|ConcatV2")
    return [
        Rule("fold_into_preceding", _LINEAR, functools.partial(_fold_after, kinds)),
        Rule("fold_through_concat", concat, functools.partial(_fold_after_concat, kinds)),
    ]


def _link_before(value: Value, channels: Channels) -> tuple[Link, Value] | None:
    node = value.node
    if len(value.uses) != 1 or node.op not in affine.LINK_OPS:
        return None
    x = next((v for v in node.inputs if len(node.inputs) == 1 or not is_constant(v)), None)
    link = None if x is None else affine.link_at(node, x, channels, is_constant)
    if x is None or link is None:
        return None
    # An operand must not be what gives the data its channels or its rank.
    shape = x.shape or ()
    is_full = len(shape) == channels.rank and shape[channels.axis] == channels.count
    return (link, x) if is_full or all(v.shape == () for v in link.operands) else None


@rule(_LINEAR)
def fold_into_following(graph: Graph, match: Match) -> Value | str | None:
    node = match.root.node
    if (linear := linear_at(node)) is None:
        return None
    links: list[Link] = []
    x, reason = node.inputs[linear.data_slot], None
    while found := _link_before(x, linear.input_channels):
        if linear.sees_padding and found[0].kind not in ("mul", "div", "neg", "same"):
            reason = f"the shift {found[0].node.name} would not reach the padding"
            break
        links.append(found[0])
        x = found[1]
    links.reverse()
    if all(link.kind == "same" for link in links):
        return reason
    reduced = _reduce(links, linear.input_channels.count)
    if isinstance(reduced, str):
        return reduced
    scale, shift = reduced
    old = np.asarray(linear.weights.constant)
    weights = old if scale is None else _scaled(linear, (linear.in_axis,), scale)
    bias = None
    if shift is not None:
        summed = tuple(axis for axis in range(-old.ndim, 0) if axis not in linear.out_axes)
        with np.errstate(all="ignore"):
            products = old.astype(np.float64) * linear.along((linear.in_axis,), shift)
        bias = _cast(products.sum(summed).ravel(), old.dtype)
    if weights is None or (shift is not None and bias is None):
        return _NOT_FINITE
    if scale is not None:
        editing.replace_constant(graph, node, linear.weight_slot, weights)
    operands = _neutralise(links, x)
    result = match.root
    if bias is not None:
        result = graph.add("BiasAdd", f"{node.name}/bias").output()
        _become_shift(
            graph, result.node, _Layer(linear, match.root, linear.channels), bias, operands
        )
    _drop_links(graph, links, operands)
    return result


@register(hides_inputs=True)
def fold_batch_norms(graph: Graph, context: Context) -> None:
    """Folds a constant Mul after a linear op, and any bias between them, into its weights."""
    context.rewrite(graph, preceding_rules({"mul"}))


@register(hides_inputs=True)
def fold_old_batch_norms(graph: Graph, context: Context) -> None:
    """Folds inference-mode batch-norm ops into the linear op before them."""
    context.rewrite(graph, preceding_rules({"norm"}))


@register(hides_inputs=True)
def fuse_binary_into_preceding_affine(graph: Graph, context: Context) -> None:
    """Folds every constant per-channel Add, Sub, Mul and Div after a linear op into it."""
    context.rewrite(graph, preceding_rules())


@register(hides_inputs=True)
def fuse_binary_into_following_affine(graph: Graph, context: Context) -> None:
    """Folds a constant per-channel scale before a linear op into it, and a shift where exact."""
    shapes.infer_where_possible(graph)
    context.rewrite(graph, [fold_into_following])
