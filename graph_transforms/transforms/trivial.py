"""Removes ops that pass their input on unchanged."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graph_transforms import attributes, editing, shapes
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.patterns import Match, Pattern, constant
from graph_transforms.registry import Context, register
from graph_transforms.rewriting import Rule, rule


def _is_all(value: Value, number: int) -> bool:
    array = value.constant
    return array is not None and array.dtype.kind in "fiu" and bool((array == number).all())


def _keeps_shape(node: Node) -> bool:
    """Says whether a node that keeps the count of elements also keeps the shape."""
    before = node.inputs[0].shape
    return before is not None and before == node.output().shape and before.count(None) <= 1


def _is_whole_slice(node: Node) -> bool:
    before, sizes = node.inputs[0].shape, node.inputs[2].constant
    if sizes is None or not _is_all(node.inputs[1], 0):
        return False
    return all(size in (-1, whole) for size, whole in zip(sizes, before or [None] * len(sizes)))


def _is_in_order(permutation: np.ndarray | None) -> bool:
    return permutation is not None and permutation.tolist() == list(range(permutation.size))


# Op type: when it is its first input.
_PASSES_ON: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(("StopGradient", "PreventGradient", "Snapshot"), lambda node: True),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad", "BiasAdd"), lambda n: _is_all(n.inputs[1], 0)),
    **dict.fromkeys(("Reshape", "Squeeze"), _keeps_shape),
    "AddN": lambda node: len(node.inputs) == 1,
    "ConcatV2": lambda node: len(node.inputs) == 2,
    "Cast": lambda node: node.attr("SrcT") == node.attr("DstT"),
    "Slice": _is_whole_slice,
    "SplitV": lambda node: node.attr("num_split") == 1,
    "Tile": lambda node: _is_all(node.inputs[1], 1),
    "Transpose": lambda node: _is_in_order(node.inputs[1].constant),
    "Relu": lambda node: node.inputs[0].node.op in ("Relu", "Relu6"),
    "Relu6": lambda node: node.inputs[0].node.op == "Relu6",
}
_NEUTRAL = {"Add": 0, "AddV2": 0, "Sub": 0, "Mul": 1, "RealDiv": 1, "Div": 1}


@rule(Pattern("Identity"))
def _identity(graph: Graph, match: Match) -> Value | str | None:
    node = match.root.node
    source = node.inputs[0].node
    if any(arg.is_ref for arg in getattr(attributes.op_def(source.op), "output_arg", ())):
        return "it reads a variable"
    if obstacle := editing.obstacle_to_bypass(graph, node):
        return obstacle
    return node.inputs[0] if node.is_used else None


@rule(Pattern("IdentityN"))
def _identities(graph: Graph, match: Match) -> Value | None:
    node = match.root.node
    if not node.is_read or node.control_inputs or node.control_users:
        return None
    if editing.is_output(graph, node):
        return node.inputs[0] if len(node.inputs) == 1 else None
    for value in node.used_outputs:
        value.replace_uses(node.inputs[value.index])
    graph.discard([node])
    return match.root


@rule(Pattern("|".join(_PASSES_ON)))
def _passes_input_on(graph: Graph, match: Match) -> Value | None:
    node = match.root.node
    return node.inputs[0] if _PASSES_ON[node.op](node) else None


@rule(Pattern("Concat|Split", "axis", "x"))
def _one_piece(graph: Graph, match: Match) -> Value | None:
    return match["x"] if match.root.node.attr("num_split", 1) == 1 else None


@rule(Pattern("|".join(_NEUTRAL), "x", constant("operand")))
def _neutral_operand(graph: Graph, match: Match) -> Value | str | None:
    x, operand = match["x"], match["operand"]
    if not _is_all(operand, _NEUTRAL[match.root.node.op]):
        return None
    sizes, whole = operand.shape or (), x.shape or ()
    fits = len(sizes) <= len(whole) and all(a in (1, b) for a, b in zip(sizes[::-1], whole[::-1]))
    return x if fits else "the operand may broadcast its input to a larger shape"


@rule(Pattern("Reshape", Pattern("Reshape|Squeeze|ExpandDims", name="inner"), "shape"))
def _reshape_of_reshape(graph: Graph, match: Match) -> Value | None:
    node, inner = match.root.node, match["inner"].node
    if inner.control_inputs:
        return None
    return graph.add_copy(node, node.name, [inner.inputs[0], match["shape"]]).output()


@rule(
    Pattern("Transpose", Pattern("Transpose", "x", constant("first")), constant("second")),
    allow_shared=True,
)
def _inverse_transposes(graph: Graph, match: Match) -> Value | None:
    order = np.asarray(match["first"].constant)[match["second"].constant]
    return match["x"] if _is_in_order(order) else None


RULES: list[Rule] = [
    _identity,
    _identities,
    _passes_input_on,
    _one_piece,
    _neutral_operand,
    _reshape_of_reshape,
    _inverse_transposes,
]


@register(hides_inputs=True)
def remove_trivial_ops(graph: Graph, context: Context) -> None:
    """Removes identities, neutral arithmetic, and reshapes and the like that change nothing."""
    shapes.infer_where_possible(graph)
    context.rewrite(graph, RULES)
