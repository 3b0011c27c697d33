"""The one recogniser for "a linear op, then a per-channel scale and shift".

Bias, fused batch norm, batch norm written as arithmetic, layer scale and constant Add, Sub, Mul
and Div are all links of one chain. `fold` reduces a chain with plain operators, so it serves
arrays, tensors and symbolic expressions alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from graph_transforms.graph import Node, Value

FUSED_BATCH_NORMS = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_BINARY = {"Add": "add", "AddV2": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div", "Div": "div"}
_OTHER_LINKS = {"Identity", "Neg", "BiasAdd", "BiasAddV1", "BatchNormWithGlobalNormalization"}
LINK_OPS = frozenset({*FUSED_BATCH_NORMS, *_BINARY, *_OTHER_LINKS})


@dataclasses.dataclass(frozen=True)
class Channels:
    """Where a tensor's channels lie: `axis` counts from the end, so it is negative."""

    rank: int
    axis: int
    count: int


@dataclasses.dataclass(frozen=True)
class Link:
    """One node of a chain. Each operand holds one number, or one for each channel.

    `kind` is "add", "sub", "rsub" (operand - x), "mul", "div", "neg", "same", or "norm", whose
    operands are gamma, beta, mean and variance. BatchNormWithGlobalNormalization may lack gamma.
    """

    node: Node
    kind: str
    operands: tuple[Value, ...] = ()
    epsilon: float = 0.0


def channel_axis(node: Node, rank: int) -> int:
    """Returns the channel axis, from the end, that a node's `data_format` gives."""
    return 1 - rank if node.attr("data_format", "NHWC").startswith("NC") else -1


def is_per_channel(operand: Value, channels: Channels) -> bool:
    """Says whether broadcasting applies one number of `operand` to each whole channel."""
    shape = operand.shape
    if shape is None or len(shape) > channels.rank:
        return False
    return all(
        size == 1 or (axis == channels.axis and size == channels.count)
        for axis, size in enumerate(shape, -len(shape))
    )


def link_at(
    node: Node, x: Value, channels: Channels, is_parameter: Callable[[Value], bool]
) -> Link | None:
    """Returns `node` as a per-channel scale and shift of its input `x`, if it is one."""
    if node.op not in LINK_OPS:
        return None
    others = tuple(value for value in node.inputs if value is not x)
    if len(others) != len(node.inputs) - 1 or not all(map(is_parameter, others)):
        return None
    is_first = node.inputs[0] is x
    if node.op in ("Identity", "Neg"):
        return Link(node, "neg" if node.op == "Neg" else "same")
    if node.op in _BINARY and is_per_channel(others[0], channels):
        kind = _BINARY[node.op]
        if is_first or kind in ("add", "mul"):
            return Link(node, kind, others)
        return Link(node, "rsub", others) if kind == "sub" else None
    if not is_first or channel_axis(node, channels.rank) != channels.axis:
        return None
    if node.op in ("BiasAdd", "BiasAddV1"):
        return Link(node, "add", others)
    if node.op == "BatchNormWithGlobalNormalization":
        mean, variance, beta, gamma = others
        scales = (gamma,) if node.attr("scale_after_normalization") else ()
        return Link(node, "norm", (*scales, beta, mean, variance), node.attr("variance_epsilon"))
    is_frozen_norm = node.op in FUSED_BATCH_NORMS and not node.attr("is_training")
    if is_frozen_norm and all(value.index == 0 for value in node.used_outputs):
        return Link(node, "norm", others, node.attr("epsilon"))
    return None


def sole_reader(value: Value, ignore: Callable[[Node], bool] = lambda node: False) -> Node | None:
    """Returns the only node that reads a value, not counting those ignored."""
    readers = (use.node for use in value.uses if not ignore(use.node))
    first = next(readers, None)
    return first if next(readers, None) is None else None


def chain_after(
    x: Value,
    channels: Channels,
    is_parameter: Callable[[Value], bool],
    reader: Callable[[Value], Node | None] = sole_reader,
) -> list[Link]:
    """Returns the longest chain that starts at `x` and whose inner values nothing else reads."""
    links: list[Link] = []
    while (node := reader(x)) and (link := link_at(node, x, channels, is_parameter)):
        links.append(link)
        x = node.output()
    return links


def fold(links: Sequence[Link], read: Callable[[Value], Any]) -> tuple[Any, Any]:
    """Returns (scale, shift) such that the chain computes `x * scale + shift`.

    `read` gives an operand as a flat vector. Either result is None where the chain has no use
    for it, and may hold one number for all channels.
    """
    scale = shift = None

    def multiply(factor: Any) -> None:
        nonlocal scale, shift
        scale = factor if scale is None else scale * factor
        shift = None if shift is None else shift * factor

    def add(term: Any) -> None:
        nonlocal shift
        shift = term if shift is None else shift + term

    for link in links:
        operands = [read(value) for value in link.operands]
        if link.kind in ("neg", "rsub"):
            multiply(-1.0)
        if link.kind in ("add", "rsub"):
            add(operands[0])
        elif link.kind == "sub":
            add(-operands[0])
        elif link.kind == "mul":
            multiply(operands[0])
        elif link.kind == "div":
            multiply(1.0 / operands[0])
        elif link.kind == "norm":
            *gamma, beta, mean, variance = operands
            add(-mean)
            factor = (variance + link.epsilon) ** -0.5
            multiply(gamma[0] * factor if gamma else factor)
            add(beta)
    return scale, shift
