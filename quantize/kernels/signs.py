"""What a graph's structure says about the sign of a value."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.graph import Node

_POSITIVE = frozenset(
    {
        *("Sqrt", "Rsqrt", "Exp", "Sigmoid", "Softplus", "Softmax", "Abs", "Square"),
        *("SquaredDifference", "Relu", "Relu6", "ZerosLike", "OnesLike"),
    }
)
_KEEP_SIGN = frozenset(
    {
        *("Sum", "Mean", "Max", "AvgPool", "MaxPool", "Pow"),
        *("Reshape", "ExpandDims", "Squeeze", "Transpose", "StridedSlice", "Identity"),
    }
)


def is_never_negative(node: Node, depth: int = 8) -> bool:
    if node.op == "Const":
        return bool((node.attr("value") >= 0).all())
    if node.op in _POSITIVE or (node.op == "Cast" and node.attr("SrcT") == tf.bool):
        return True
    signs = (depth > 0 and is_never_negative(x.node, depth - 1) for x in node.inputs)
    if node.op in _KEEP_SIGN:
        return next(signs)
    if node.op in ("Select", "SelectV2", "ClipByValue"):
        return all(list(signs)[1:])
    if node.op == "Maximum":
        return any(signs)
    return node.op in ("Add", "AddV2", "Mul", "RealDiv", "Minimum") and all(signs)
