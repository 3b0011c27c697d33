"""NumPy forms of the commonest ops, which spare a TensorFlow session for each folded node.

Those in `SYMBOLIC` also work on object arrays whose elements are partly unknown.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graph_transforms.graph import Node

Kernel = Callable[..., Any]  # (node, *inputs) -> an array, or a list with one for each output.


def _strided_slice(node: Node, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    kinds = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    masks = [node.attr(f"{kind}_mask") for kind in kinds]
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        is_ellipsis, is_new, is_shrunk, from_start, to_end = (m >> axis & 1 for m in masks)
        if is_ellipsis:
            index.append(...)
        elif is_new:
            index.append(None)
        elif is_shrunk:
            index.append(operator.index(start))
        else:
            index.append(slice(None if from_start else start, None if to_end else stop, step))
    return x[tuple(index)]


def _slice(node: Node, x: Any, begin: Any, size: Any) -> Any:
    return x[tuple(slice(b, None if s == -1 else b + s) for b, s in zip(begin, size, strict=True))]


def _gather(node: Node, x: Any, indices: Any, axis: Any = 0) -> Any:
    if node.attr("batch_dims", 0) or indices.dtype == object or (indices < 0).any():
        raise ValueError("NumPy has no such gather.")
    return np.take(x, indices, int(axis))


def _product(node: Node, x: Any, axes: Any) -> Any:
    return np.prod(x, tuple(np.ravel(axes)), x.dtype, keepdims=node.attr("keep_dims"))


def _cast(node: Node, x: Any) -> Any:
    casting = "safe" if node.attr("Truncate") else "same_kind"
    return x.astype(node.attr("DstT").as_numpy_dtype, casting=casting)


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda node, *inputs: function(*inputs)


_BROADCASTING_SYMBOLIC = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.remainder,
}
_BROADCASTING_NUMERIC = {"Maximum": np.maximum, "Minimum": np.minimum}
BROADCASTING = frozenset({*_BROADCASTING_SYMBOLIC, *_BROADCASTING_NUMERIC, "RealDiv"})


def _split_by_sizes(node: Node, x: Any, sizes: Any, axis: Any) -> Any:
    rest = x.shape[int(axis)] - sizes[sizes >= 0].sum()
    return np.split(x, np.cumsum(np.where(sizes < 0, rest, sizes))[:-1], int(axis))


SYMBOLIC: dict[str, Kernel] = {
    **{op: _plain(function) for op, function in _BROADCASTING_SYMBOLIC.items()},
    "Identity": lambda node, x: x,
    "StopGradient": lambda node, x: x,
    "Neg": _plain(np.negative),
    "Reshape": lambda node, x, shape: x.reshape(np.ravel(shape).tolist()),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: np.squeeze(x, tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda node, x, order: x.transpose(order.tolist()),
    "Pack": lambda node, *xs: np.stack(xs, node.attr("axis")),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attr("axis"), 0)),
    "ConcatV2": lambda node, *xs: np.concatenate(xs[:-1], int(xs[-1])),
    "Concat": lambda node, axis, *xs: np.concatenate(xs, int(axis)),
    "Split": lambda node, axis, x: np.split(x, node.attr("num_split"), int(axis)),
    "SplitV": _split_by_sizes,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Gather": _gather,
    "GatherV2": _gather,
    "Prod": _product,
}

NUMERIC: dict[str, Kernel] = {
    **SYMBOLIC,
    **{op: _plain(function) for op, function in _BROADCASTING_NUMERIC.items()},
    "RealDiv": lambda node, x, y: np.divide(x, y, dtype=x.dtype),
    "Sqrt": _plain(np.sqrt),
    "Rsqrt": lambda node, x: np.reciprocal(np.sqrt(x)),
    "Square": _plain(np.square),
    "Cast": _cast,
}


def run(kernel: Kernel, node: Node, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
    """Returns a kernel's outputs, or None where NumPy cannot stand in for TensorFlow."""
    try:
        with np.errstate(all="raise", under="ignore"):
            result = kernel(node, *inputs)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None
    return [np.asarray(item) for item in (result if isinstance(result, list) else [result])]
