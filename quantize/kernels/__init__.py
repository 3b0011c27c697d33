"""The kernel table, and the rules that cover TensorFlow ops with its rows."""

import functools

from graph_transforms.graph import Node
from quantize.ir.ops import Tensor
from quantize.kernels import (  # noqa: F401 (each adds its rows)
    activations,
    arithmetic,
    caches,
    compositions,
    convolution,
    einsum,
    floats,
    functions,
    guards,
    indices,
    layout,
    linear,
    logic,
    magnitudes,
    matrices,
    normalization,
    powers,
    reduction,
    resampling,
    softmax,
    whole_numbers,
)
from quantize.kernels.builder import LOWERINGS, Builder
from quantize.kernels.table import KERNELS, Clipping, Kernel, RangeRule, kernels_where

__all__ = ["KERNELS", "LOWERINGS", "Clipping", "Kernel", "RangeRule", "kernels_where"]


def _one_to_one(kernel: Kernel, node: Node, b: Builder) -> Tensor:
    if kernel.rule is not RangeRule.FOLLOWS:
        return b.like(node, kernel.name, *b.operands(node.inputs))
    parameters = [b.index(value, "shape or position") for value in node.inputs[1:]]
    return b.like(node, kernel.name, b.tensor(node.inputs[0]), *parameters)


LOWERINGS.update(
    (kernel.covers, functools.partial(_one_to_one, kernel))
    for kernel in KERNELS.values()
    if kernel.covers
)
