"""Tests for NaN and infinity. No code stands for either, so finite values settle them."""

from __future__ import annotations

import numpy as np

from graph_transforms.graph import Node, Value
from graph_transforms.patterns import Pattern
from quantize.ir.builder import Declined
from quantize.ir.expressions import literal
from quantize.ir.ops import Tensor
from quantize.kernels.builder import Builder, Claim, Region, lowers, recognises
from quantize.kernels.signs import is_never_negative

_IF_FINITE = {"IsNan": False, "IsInf": False, "IsFinite": True}
# The operand that may lie outside each op's domain.
_PARTIAL = {
    **dict.fromkeys(["RealDiv", "Div", "FloorDiv", "FloorMod", "Xdivy", "Xlogy"], 1),
    **dict.fromkeys(["Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Inv", "Pow"], 0),
    **dict.fromkeys(["Acos", "Acosh", "Asin", "Atanh", "Erfinv", "Ndtri", "Lgamma", "Digamma"], 0),
}
_DEFINED_AT_ZERO = ("Sqrt", "Log1p")
_BOUNDED = ("Acos", "Acosh", "Asin", "Atanh", "Erfinv", "Ndtri")
# A guard is meant for the arithmetic since the last layer with weights.
_LAYERS = ("MatMul", "Conv", "Einsum")
_MOST_NODES = 64
_SAME_TRUTH = frozenset({"Any", "All", "Reshape", "ExpandDims", "Squeeze", "BroadcastTo", "Tile"})


def _has_floor(value: Value) -> bool:
    """Says whether a value is kept from zero in the usual ways."""
    node = value.node
    if node.op in ("Sqrt", "Identity") and node.inputs[0].node.op != node.op:
        return _has_floor(node.inputs[0])
    floors = (x.constant is not None and (x.constant > 0).all() for x in node.inputs)
    return node.op in ("Exp", "Sigmoid") or (node.op in ("Add", "AddV2", "Maximum") and any(floors))


def _is_total(node: Node, region: Region) -> bool:
    """Says whether a node's result is finite wherever its varying operands are."""
    constants = (x.constant for x in node.inputs if x.dtype == "float32")
    if not all(array is None or np.isfinite(array).all() for array in constants):
        return False
    if node.op not in _PARTIAL or region.is_static(x := node.inputs[_PARTIAL[node.op]]):
        return True
    if node.op == "Pow" and (power := node.inputs[1].constant) is not None and (power >= 0).all():
        return bool((power % 1 == 0).all()) or is_never_negative(x.node)
    if node.op in _DEFINED_AT_ZERO and is_never_negative(x.node):
        return True
    return node.op not in _BOUNDED and _has_floor(x)


def _culprit(values: list[Value], region: Region) -> Node | None:
    """Returns a node that may make one of these values NaN or infinite from finite inputs."""
    nodes: list[Node] = []

    def add(values: list[Value]) -> None:
        found = (x.node for x in values if not region.is_static(x) and region.position(x.node) >= 0)
        nodes.extend(node for node in dict.fromkeys(found) if node not in nodes)

    add(values)
    for node in nodes:
        if not _is_total(node, region):
            return node
        if len(nodes) < _MOST_NODES and not any(word in node.op for word in _LAYERS):
            add(list(node.inputs))
    return None


def _truth(condition: Value, region: Region, depth: int = 8) -> bool | None:
    """Returns what a mask holds everywhere, if tests for NaN and infinity settle that."""
    node = condition.node
    if node.op in _IF_FINITE:
        return None if _culprit(list(node.inputs), region) else _IF_FINITE[node.op]
    if not depth or not (node.op in _SAME_TRUTH or node.op.startswith("Logical")):
        return None
    truths = [_truth(x, region, depth - 1) for x in node.inputs if x.dtype == "bool"]
    if node.op == "LogicalNot":
        return None if truths[0] is None else not truths[0]
    decisive = node.op == "LogicalOr"
    return decisive if decisive in truths else None if None in truths else not decisive


def _serving(root: Node, region: Region, kept: Value) -> list[Node]:
    """Returns the nodes that nothing needs once `root` reads only `kept`."""
    found, pending = {root: None}, list(root.inputs)
    while pending:
        node = pending.pop().node
        if node in found or region.position(node) < 0:
            continue
        results = node.used_outputs
        if all(v is not kept and all(r in found for r in region.readers(v)) for v in results):
            found[node] = None
            pending += node.inputs
    return sorted(found, key=region.position)[:-1]


@recognises("Select|SelectV2")
def _settled_choice(root: Node, b: Builder) -> Claim | None:
    # A float file can be given NaN and infinity, so it keeps its guards.
    if b.bits > 16 or (truth := _truth(root.inputs[0], b.region)) is None:
        return None
    chosen = root.inputs[1 if truth else 2]
    if b.region.is_static(chosen) or chosen.shape != root.output().shape:
        return None
    return Claim([*_serving(root, b.region, chosen), root], lambda _, b: b.tensor(chosen))


_GUARDED_PEAK = Pattern(
    "Select|SelectV2", Pattern("IsFinite", Pattern("Max", name="peak"), name="test"), "peak", "else"
)


@recognises("Select|SelectV2")
def _guarded_peak(root: Node, b: Builder) -> Claim | None:
    """Log-sum-exp tests its maximum only to shift by it, and any finite shift will do."""
    if b.bits > 16 or (match := _GUARDED_PEAK.match(root)) is None:
        return None
    return Claim([match["test"].node, root], lambda _, b: b.tensor(match["peak"]))


@lowers("|".join(_IF_FINITE))
def _test(node: Node, b: Builder) -> Tensor:
    x = b.tensor(node.inputs[0])
    if (culprit := _culprit(list(node.inputs), b.region)) is None:
        return b.like(node, "EQUAL" if _IF_FINITE[node.op] else "NOT_EQUAL", x, x)
    is_quotient = culprit is node.inputs[0].node and culprit.op in ("RealDiv", "Div")
    if node.op == "IsNan" and is_quotient and not _culprit(list(culprit.inputs), b.region):
        zeros = [b.emit("EQUAL", b.tensor(v), literal(0.0), dtype="bool") for v in culprit.inputs]
        return b.like(node, "LOGICAL_AND", *zeros)
    raise Declined(
        f"no integer stands for the NaN or infinity that {culprit.name!r} may give; guard that "
        "op's input instead"
    )
