"""Removes what a model carries that does not change its result."""

from __future__ import annotations

import re

import numpy as np

from graph_transforms.graph import Graph, Node, Value
from graph_transforms.patterns import OneOf, Pattern
from quantize.sources.safety import refusal
from quantize.sources.stateless import ASSIGNMENTS

_CALL_SCOPE = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")
_OBSERVERS = frozenset({"CheckNumerics", "CheckNumericsV2", "Print", "PlaceholderWithDefault"})
_PASS_THROUGH = frozenset({"Identity", "IdentityN", "Snapshot", "EnsureShape", "DeepCopy"})
_ROUTERS = frozenset({"Switch", "Merge", "Enter", "LoopCond"})
_NEUTRAL = {"Mul": 1, "RealDiv": 1, "Div": 1, "Add": 0, "AddV2": 0, "Sub": 0}


def shorten_names(graph: Graph) -> None:
    """Takes the scopes that inlined calls add out of node names."""
    for node in graph:
        if "PartitionedCall" in node.name and (name := _CALL_SCOPE.sub("", node.name)) != node.name:
            graph.rename(node, graph.unique_name(name))


def drop_observers(graph: Graph) -> None:
    """Unhooks asserts, logging and other side effects that no value depends on."""
    for node in graph:
        if node.op in _OBSERVERS:
            node.output().replace_uses(node.inputs[0])
    is_effect = {op: op == "Assert" or refusal(op) for op in {node.op for node in graph}}
    for node in graph:
        if is_effect[node.op]:
            for user in list(node.control_users):
                kept = [control for control in user.control_inputs if control is not node]
                user.set_control_inputs([*kept, *node.control_inputs])


def drop_control_edges(graph: Graph) -> None:
    """Removes control edges, but for those that tie a node to a TF1 loop or branch."""
    for node in [*graph, graph.sink]:
        if node.control_inputs:
            node.set_control_inputs(filter(_is_pivot, node.control_inputs))
    graph.prune()


def _is_pivot(node: Node) -> bool:
    seen = set()
    while node.op == "Identity" and node not in seen:
        seen.add(node)
        node = node.inputs[0].node
    return node.op in _ROUTERS


def drop_identities(graph: Graph) -> None:
    """Bypasses nodes that return an input, and dropout that keeps everything."""
    for node in graph.sorted_nodes():
        if node.control_inputs or node.control_users:
            continue
        if node.op in _PASS_THROUGH:
            for value in node.used_outputs:
                value.replace_uses(node.inputs[value.index])
        elif (same := _unchanged_input(node)) is not None:
            node.output().replace_uses(same)
    graph.prune()


def _is(number: float) -> Pattern:
    def fits(value: Value) -> bool:
        return value.node.op == "Const" and value.shape == () and value.node.attr("value") == number

    return Pattern("Const", where=fits)


_UNIFORM = Pattern("RandomUniform|StatelessRandomUniform|StatelessRandomUniformV2")
_KEEP_ALL = Pattern("GreaterEqual", _UNIFORM, _is(0))
_ALL_ONES = OneOf(
    Pattern("Floor", Pattern("Add|AddV2", _is(1), _UNIFORM)), Pattern("Cast", _KEEP_ALL)
)
_IDLE_DROPOUT = OneOf(
    Pattern("Mul", "x", _ALL_ONES), Pattern("Select|SelectV2", _KEEP_ALL, "x", "zero")
)
# tf.nn.moments takes the square of the deviations' mean, which is zero, from the variance.
_CENTER = Pattern("Mean", "x", "axes", name="mean")
_GAP = Pattern("Sub", "x", OneOf(_CENTER, Pattern("StopGradient", _CENTER)), name="gap")
_VARIANCE = Pattern("Mean", Pattern("Square", _GAP), "variance_axes", name="variance")
_CORRECTED = Pattern(
    "Sub", _VARIANCE, Pattern("Square", Pattern("Mean", "gap", "last", name="zero"))
)
_CLAMPED = Pattern("Maximum", _VARIANCE, _is(0))
_LIMITED_BINS = Pattern(
    "Minimum",
    Pattern("Const", name="most"),
    Pattern("Maximum", Pattern("Const", name="least"), "needed"),
)
_NEUTRAL_OPERAND = {op: _is(number) for op, number in _NEUTRAL.items()}


def _unchanged_input(node: Node) -> Value | None:
    if node.op == "Cast" and node.attr("SrcT") == node.attr("DstT"):
        return node.inputs[0]
    if node.op == "StopGradient" and _is_harmless_stop(node):
        return node.inputs[0]
    if neutral := _NEUTRAL_OPERAND.get(node.op):
        left, right = node.inputs
        if neutral.match(right):
            return left
        if node.op in ("Mul", "Add", "AddV2") and neutral.match(left):
            return right
    if node.op in ("Mul", "Select", "SelectV2") and (match := _IDLE_DROPOUT.match(node)):
        return match["x"]
    if node.op == "Sub" and (match := _CORRECTED.match(node)):
        mean, zero = match["mean"].node, match["zero"].node
        if mean.attr("keep_dims") and _axes(mean) is not None and _axes(mean) == _axes(zero):
            return match["variance"]
    if node.op == "Maximum" and (match := _CLAMPED.match(node)):
        return match["variance"]
    if node.op == "Minimum" and (match := _LIMITED_BINS.match(node)):
        # An encoding takes its count of bins from the data, and then fixes it with two limits.
        is_count = all("Bincount" in n.op and n.inputs[1].node is node for n in node.consumers)
        if is_count and np.all(
            match["least"].node.attr("value") >= match["most"].node.attr("value")
        ):
            return match["most"]
    return None


def _is_harmless_stop(node: Node) -> bool:
    """Says whether the gradient is zero anyway, as it is through the mean within a variance."""
    mean = node.inputs[0].node
    if mean.op != "Mean":
        return mean.op == "Const"
    x = mean.inputs[0]

    def is_variance(gap: Node) -> bool:
        squares = [gap] if gap.op == "SquaredDifference" else gap.consumers
        return (
            gap.op in ("Sub", "SquaredDifference")
            and x in gap.inputs
            and all(square is gap or square.op == "Square" for square in squares)
            and all(
                total.op == "Mean" and _axes(total) == _axes(mean)
                for square in squares
                for total in square.consumers
            )
        )

    return _axes(mean) is not None and all(map(is_variance, node.consumers))


def _axes(reduction: Node) -> list[int] | None:
    axes = reduction.inputs[1].constant
    return None if axes is None else axes.ravel().tolist()


def settle_fake_quant_ranges(graph: Graph) -> None:
    """Makes FakeQuant nodes read their trained ranges, and not the ranges' next update."""
    for node in graph:
        if node.op.startswith("FakeQuant"):
            for slot in range(1, len(node.inputs)):
                source = node.inputs[slot].node
                if source.op in ASSIGNMENTS:
                    node.set_input(slot, source.inputs[0])
