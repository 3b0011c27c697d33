"""What a graph's structure says about the sign of a value."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from graph_transforms.graph import Node


class Signs(NamedTuple):
    """The ops that a search knows, by what makes their result never negative."""

    always: frozenset[str]
    if_first: frozenset[str]
    if_choices: frozenset[str]  # All operands but the first.
    if_all: frozenset[str]


# A quotient's ops turn on these, so adding one would change the plans that checkpoints hold to.
OF_DIVISORS = Signs(
    frozenset(
        {
            *("Sqrt", "Exp", "Sigmoid", "Softplus", "Abs", "Square"),
            *("Relu", "Relu6", "ZerosLike", "OnesLike"),
        }
    ),
    frozenset({"Sum", "Mean", "Max", "Reshape", "ExpandDims", "Squeeze", "Identity"}),
    frozenset({"Select", "SelectV2"}),
    frozenset({"Add", "AddV2", "Mul"}),
)
ALL = Signs(
    OF_DIVISORS.always | {"Rsqrt", "Softmax", "SquaredDifference"},
    OF_DIVISORS.if_first | {"AvgPool", "MaxPool", "Pow", "Transpose", "StridedSlice"},
    OF_DIVISORS.if_choices | {"ClipByValue"},
    OF_DIVISORS.if_all | {"RealDiv", "Minimum"},
)


def is_never_negative(node: Node, ops: Signs = ALL, depth: int = 8) -> bool:
    if node.op == "Const":
        return bool((node.attr("value") >= 0).all())
    if node.op in ops.always or (node.op == "Cast" and node.attr("SrcT") == tf.bool):
        return True
    if ops is ALL and node.op == "Mul" and node.inputs[0] is node.inputs[1]:
        return True
    signs = (depth > 0 and is_never_negative(x.node, ops, depth - 1) for x in node.inputs)
    if node.op in ops.if_first:
        return next(signs)
    if node.op in ops.if_choices:
        return all(list(signs)[1:])
    if node.op == "Maximum":
        return any(signs)
    return node.op in ops.if_all and all(signs)
