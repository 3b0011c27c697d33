"""Recognises a dilated convolution that TensorFlow wrote with space-to-batch ops."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from graph_transforms import affine, symbolic
from graph_transforms.graph import Node, Value

CONVOLUTIONS = frozenset({"Conv2D", "DepthwiseConv2dNative"})


@dataclasses.dataclass(frozen=True)
class Dilated:
    """SpaceToBatchND, [ExpandDims], a convolution, [Squeeze] and BatchToSpaceND.

    `rates` and explicit `padding` have one entry for each spatial axis of `input`.
    """

    input: Value
    output: Value
    rates: tuple[int, ...]
    padding: tuple[tuple[int, int], ...] | str
    nodes: tuple[Node, ...]


def _chain_around(conv: Node) -> list[Node] | None:
    before, after = conv.inputs[0].node, affine.sole_reader(conv.output())
    nodes = [before, conv, after]
    if before.op == "ExpandDims" and after is not None and after.op == "Squeeze":
        nodes = [before.inputs[0].node, *nodes, affine.sole_reader(after.output())]
    chain = [node for node in nodes if node is not None]
    if len(chain) < len(nodes) or (chain[0].op, chain[-1].op) != (
        "SpaceToBatchND",
        "BatchToSpaceND",
    ):
        return None
    is_linked = all(b.inputs[0] is a.output() for a, b in itertools.pairwise(chain))
    return chain if is_linked else None


def _inserted_axis(expand: Node, squeeze: Node) -> int | None:
    axis = expand.inputs[1].constant
    if axis is None or [a % 4 for a in squeeze.attr("squeeze_dims")] != [axis.item() % 4]:
        return None
    return axis.item() % 4


def _net_padding(to_batch: Node, to_space: Node) -> np.ndarray | None:
    paddings, crops = to_batch.inputs[2].constant, to_space.inputs[2].constant
    if paddings is None or crops is None:
        sizes = symbolic.Sizes()
        paddings, crops = sizes(to_batch.inputs[2]), sizes(to_space.inputs[2])
    if paddings is None or crops is None or not symbolic.is_known(net := paddings - crops):
        return None
    return net.astype(int) if (net >= 0).all() else None


def match_dilated(conv: Node) -> Dilated | None:
    """Returns the dilated convolution whose middle `conv` is, if it is one. It edits nothing.

    The nodes before `conv` may have other readers; those after it have none.
    """
    if conv.op not in CONVOLUTIONS or (nodes := _chain_around(conv)) is None:
        return None
    filter_shape = conv.inputs[1].shape
    if filter_shape is None or conv.attr("padding") != "VALID":
        return None
    if {*conv.attr("strides"), *conv.attr("dilations")} != {1}:
        return None
    first_spatial = 1 if affine.channel_axis(conv, 4) == -1 else 2
    window = list(filter_shape[:2])
    if len(nodes) == 5:
        axis = _inserted_axis(nodes[1], nodes[3])
        if axis not in (first_spatial, first_spatial + 1) or window.pop(axis - first_spatial) != 1:
            return None
    block, block_back = nodes[0].inputs[1].constant, nodes[-1].inputs[1].constant
    if block is None or block_back is None or not np.array_equal(block, block_back):
        return None
    if (net := _net_padding(nodes[0], nodes[-1])) is None:
        return None
    # The block covers the axes from 1 on; those that are not spatial must be left alone.
    untouched = (1, (0, 0))
    axes = dict(enumerate(zip(block.tolist(), map(tuple, net.tolist())), 1))
    spatial = [axes.pop(first_spatial + i, untouched) for i in range(len(window))]
    if any(entry != untouched for entry in axes.values()):
        return None
    rates, amounts = zip(*spatial)
    reaches = [(size - 1) * rate for size, rate in zip(window, rates) if size is not None]
    padding: tuple[tuple[int, int], ...] | str = amounts
    if not net.any():
        padding = "VALID"
    elif amounts == tuple((reach // 2, reach - reach // 2) for reach in reaches):
        padding = "SAME"
    return Dilated(nodes[0].inputs[0], nodes[-1].output(), rates, padding, tuple(nodes))
