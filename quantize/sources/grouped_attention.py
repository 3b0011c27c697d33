"""Lets a group of query heads read their one key or value head, in place of copies of it.

Grouped-query attention repeats the whole cache for every token. Splitting the queries' heads into
groups gives the same products without that.
"""

from __future__ import annotations

import string

import numpy as np

from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.patterns import Pattern
from graph_transforms.shapes import infer

_PRODUCTS = ("Einsum", "BatchMatMulV2")
_UNIT = Pattern("ExpandDims|Reshape", "x", "axis")
_REPEAT = Pattern("Reshape", Pattern("Tile|BroadcastTo", _UNIT, "counts"), "shape")


def skip_repeats(graph: Graph) -> None:
    found = [
        (node, slot, match["x"])
        for node in graph
        if node.op in _PRODUCTS and len(node.inputs) == 2
        for slot, value in enumerate(node.inputs)
        if (match := _REPEAT.match(_untransposed(value)))
    ]
    if not found:
        return
    infer(graph)
    for node, slot, x in found:
        # Both operands may be repeats, and the first has then made a reshape of the product.
        if node.op in _PRODUCTS and (equation := _equation(node, slot)):
            _group(graph, node, slot, x, *equation)
    graph.prune()
    for node in graph:
        node.specs = ()


def _untransposed(value: Value) -> Value:
    is_transposed = value.node.op == "Transpose" and value.node.inputs[1].constant is not None
    return value.node.inputs[0] if is_transposed else value


def _equation(node: Node, slot: int) -> tuple[list[str], str] | None:
    """Returns a product's terms and result as an einsum's, with one operand untransposed."""
    left, right = (len(value.shape or ()) for value in node.inputs)
    if node.op == "Einsum":
        operands, _, result = node.attr("equation").replace(" ", "").partition("->")
        terms = operands.split(",")
    else:
        batch = string.ascii_uppercase[: left - 2]
        terms = [batch + ("km" if node.attr("adj_x") else "mk")]
        terms.append(batch + ("nk" if node.attr("adj_y") else "kn"))
        result = f"{batch}mn"
    if "." in "".join(terms) or list(map(len, terms)) != [left, right]:
        return None
    if _untransposed(value := node.inputs[slot]) is not value:
        order = np.argsort(np.asarray(value.node.inputs[1].constant))
        terms[slot] = "".join(terms[slot][i] for i in order)
    return terms, result


def _group(graph: Graph, node: Node, slot: int, x: Value, terms: list[str], result: str) -> None:
    repeated, other = _untransposed(node.inputs[slot]), node.inputs[1 - slot]
    tiled = repeated.node.inputs[0]
    if not (x.shape and repeated.shape and other.shape and node.output().shape):
        return
    axes = [i for i, (a, b) in enumerate(zip(x.shape, repeated.shape)) if a != b]
    if len(axes) != 1 or len(x.shape) != len(repeated.shape):
        return
    (axis,) = axes
    head, heads, total = terms[slot][axis], x.shape[axis], repeated.shape[axis]
    if not heads or not total or head not in terms[1 - slot] or head not in result:
        return
    place, group = terms[1 - slot].index(head), (heads, total // heads)
    shapes = _split(other.shape, place, group), node.output().shape or ()
    steps = [_split(x.shape, axis, sizes) for sizes in ((heads, 1), group)]
    is_repeat = [tiled.node.inputs[0].shape, tiled.shape] == steps and other.shape[place] == total
    if not is_repeat or any(shape.count(None) > 1 for shape in shapes):
        return
    sizes = [
        graph.add_constant(f"{node.name}/sizes", np.array([n or -1 for n in shape], np.int32))
        for shape in shapes
    ]
    member, dtype = next(c for c in string.ascii_letters if c not in "".join(terms)), node.attr("T")
    terms[1 - slot] = terms[1 - slot].replace(head, head + member)
    groups = graph.add("Reshape", f"{node.name}/groups", [other, sizes[0]], T=dtype).output()
    equation = f"{terms[1 - slot]},{terms[slot]}->{result.replace(head, head + member)}"
    product = graph.add(
        "Einsum", f"{node.name}/grouped", [groups, x], equation=equation, N=2, T=dtype
    )
    node.become("Reshape", [product.output(), sizes[1]], T=dtype)


def _split(shape: Shape, axis: int, sizes: Shape) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
