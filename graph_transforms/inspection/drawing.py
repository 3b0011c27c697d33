"""Graphviz drawings of graphs."""

from __future__ import annotations

from graph_transforms.graph import Graph, GraphDef

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _label(*lines: str) -> str:
    """Quotes lines so that Graphviz shows them as they are, whatever they hold."""
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in printable) + '"'


def to_dot(graph_def: GraphDef) -> str:
    """Returns a graph in the DOT language. Control edges are dashed."""
    graph = Graph(graph_def)
    ids = {node: f"n{index}" for index, node in enumerate(graph)}
    lines = ["digraph {", "  node [shape=box];"]
    for node, identifier in ids.items():
        if node.op == "Const":
            label = _label(node.name, f"Const {list(node.output_shape(0) or ())}")
            lines.append(f"  {identifier} [label={label}, color=gray];")
        else:
            lines.append(f"  {identifier} [label={_label(node.name, node.op)}];")
        for value in node.inputs:
            port = f" [label={value.index}]" if value.index else ""
            lines.append(f"  {ids[value.node]} -> {identifier}{port};")
        lines += [f"  {ids[n]} -> {identifier} [style=dashed];" for n in node.control_inputs]
    return "\n".join([*lines, "}", ""])
