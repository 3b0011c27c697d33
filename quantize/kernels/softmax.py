"""Softmax and its logarithm, as ops and as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from graph_transforms.graph import Node, Value, reachable
from graph_transforms.patterns import OneOf, Pattern, constant
from quantize.ir.builder import product
from quantize.ir.ops import Tensor
from quantize.kernels.builder import Builder, Claim, lowers, recognises
from quantize.kernels.reduction import reduce
from quantize.kernels.table import BELOW, ONLY_8, RangeRule, by_width, row

MASK_MARGIN = 10.0  # Masked logits land this far below the others: e^-10 rounds to nothing.
# Below this span the kernels' multiplier underflows, and they abort the process.
_LOGITS = {"rule": RangeRule.FIXED, "input_spans": (2.0**-8, 2.0**16)}
# The 16-bit kernel's table of powers ends at e^-10, with this entry for all that lie below.
LEAST_POWER = 2.0**-14


def _by_rows(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    if len(x.shape) <= 5:  # oneDNN takes no more axes.
        return function(x)
    return tf.reshape(function(tf.reshape(x, [-1, tf.shape(x)[-1]])), tf.shape(x))


def _softmax_of(x: tf.Tensor, beta: float, least_power: float = 0.0) -> tf.Tensor:
    if least_power:
        x = tf.maximum(x, tf.stop_gradient(tf.reduce_max(x, -1, True)) + math.log(least_power))
    return _by_rows(tf.nn.softmax, x)


row(
    "SOFTMAX",
    _softmax_of,
    (2, 3),
    options="Softmax",
    fixed=by_width((1 / 256, -128), (2.0**-15, 0)),
    tolerance=(1, 48),
    saturates=BELOW,
    takes_masks=True,
    **_LOGITS,
)
row(
    "LOG_SOFTMAX",
    lambda x: _by_rows(tf.nn.log_softmax, x),
    (2, 2),
    bits=ONLY_8,
    fixed=lambda op: (1 / 16, 127),
    saturates=BELOW,
    takes_masks=True,
    **_LOGITS,
)


@lowers("Softmax")
def _softmax(node: Node, b: Builder) -> Tensor:
    return b.emit("SOFTMAX", b.tensor(node.inputs[0]), beta=1.0)


@lowers("LogSoftmax")
def _log_softmax(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    if b.has("LOG_SOFTMAX") or not b.has("EXP"):
        return b.emit("LOG_SOFTMAX", x)
    x = b.emit("SUB", x, reduce(b, "REDUCE_MAX", x, [-1], keep_dims=True))
    total = reduce(b, "SUM", b.emit("EXP", x), [-1], keep_dims=True)
    return b.emit("SUB", x, b.emit("LOG", total))


def _over_axes(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    x = b.transpose(x, order)
    sizes = b.sizes(x)
    rows = b.reshape(x, [*sizes[: -len(axes)], product(sizes[-len(axes) :])])
    y = b.reshape(b.emit("SOFTMAX", rows, beta=1.0), sizes)
    return b.transpose(y, [order.index(axis) for axis in range(x.rank)])


_POWERS = Pattern("Exp", OneOf(Pattern("Sub", "x", "peak"), "x"), name="powers")
_TOTAL = Pattern("Sum", _POWERS, constant("axes"), where=lambda v: v.node.attr("keep_dims"))
_WRITTEN_OUT = OneOf(
    Pattern("RealDiv", "powers", _TOTAL),
    Pattern("Exp", Pattern("Sub", "x", Pattern("Add|AddV2", Pattern("Log", _TOTAL), "peak"))),
)
_GUARDS = frozenset({"StopGradient", "Identity", "Select", "SelectV2", "IsFinite"})


def _peak_nodes(peak: Value, x: Value, axes: Value, b: Builder) -> list[Node] | None:
    """Returns the nodes that take the maximum of `x` over the axes, which softmax cancels."""

    def sources(node: Node) -> list[Node]:
        return [v.node for v in node.inputs if node.op in _GUARDS and not b.region.is_static(v)]

    nodes = list(reachable([peak.node], sources))
    for node in nodes:
        is_peak = node.op == "Max" and node.inputs[0] is x and node.attr("keep_dims")
        is_over_axes = is_peak and str(node.inputs[1].constant) == str(axes.constant)
        if node.op not in _GUARDS and not is_over_axes:
            return None
    return nodes


@recognises("RealDiv|Exp")
def _written_out(root: Node, b: Builder) -> Claim | None:
    for match in _WRITTEN_OUT.matches(root):
        x, listed = match["x"], match["axes"].constant
        peak = _peak_nodes(match["peak"], x, match["axes"], b) if "peak" in match else []
        if peak is not None and listed is not None and x.shape and not b.region.is_static(x):
            axes = sorted(set((listed.ravel() % len(x.shape)).tolist()))
            return Claim([*match.nodes, *peak], lambda _, b: _over_axes(b, b.tensor(x), axes))  # noqa: B023
    return None
