"""Structural comparison of two models. Node order, versions and encodings do not count."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph_transforms import attributes, graph_defs
from graph_transforms.graph import NodeDef
from graph_transforms.models import Model


def _same_arrays(first: np.ndarray, second: np.ndarray) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype == object:
        return first.tolist() == second.tolist()
    return first.tobytes() == second.tobytes()


def _same_attrs(first: Any, second: Any) -> bool:
    if first.SerializeToString(deterministic=True) == second.SerializeToString(deterministic=True):
        return True
    if not (first.HasField("tensor") and second.HasField("tensor")):
        return False
    return _same_arrays(attributes.decode(first), attributes.decode(second))


def _brief(attr: Any) -> str:
    if attr.HasField("tensor"):
        return np.array2string(attributes.decode(attr).ravel(), threshold=6)
    return " ".join(str(attr).split())[:200]


def _edges(node: NodeDef) -> list[str]:
    inputs = [graph_defs.canonical_input(text) for text in node.input]
    return [t for t in inputs if t[0] != "^"] + sorted({t for t in inputs if t[0] == "^"})


def _node_differences(first: NodeDef, second: NodeDef) -> Iterator[str]:
    pairs = {
        "op": (first.op, second.op),
        "device": (first.device, second.device),
        "inputs": (_edges(first), _edges(second)),
    }
    for what, (one, other) in pairs.items():
        if one != other:
            yield f"{what}: {one!r} against {other!r}"
    for name in sorted({*first.attr, *second.attr}):
        if name.startswith("_"):  # Notes of TensorFlow's own, such as recorded shapes.
            continue
        if name not in first.attr or name not in second.attr:
            yield f"attribute {name}: only in the {'first' if name in first.attr else 'second'}"
        elif not _same_attrs(first.attr[name], second.attr[name]):
            briefs = (_brief(node.attr[name]) for node in (first, second))
            yield f"attribute {name}: {' against '.join(briefs)}"


def _pairs(kind: str, first: dict[str, Any], second: dict[str, Any]) -> Iterator[Any]:
    """Yields a message for each name that one side lacks, and a tuple for each that both have."""
    for name in first | second:
        if name in first and name in second:
            yield name, first[name], second[name]
        else:
            yield f"{kind} {name!r} is only in the {'first' if name in first else 'second'} graph"


def _graph_differences(where: str, first: Any, second: Any) -> Iterator[str]:
    tables = [{node.name: node for node in nodes} for nodes in (first, second)]
    for side, nodes, table in zip(("first", "second"), (first, second), tables):
        if len(table) < len(nodes):
            yield f"{where} names repeat in the {side} graph"
    for pair in _pairs(where, *tables):
        if isinstance(pair, str):
            yield pair
        else:
            yield from (f"{where} {pair[0]!r}, {text}" for text in _node_differences(*pair[1:]))


def differences(first: Model, second: Model) -> Iterator[str]:
    """Yields a line for each difference in nodes, functions and saved variables."""
    yield from _graph_differences("Node", first.graph_def.node, second.graph_def.node)
    libraries = (model.graph_def.library.function for model in (first, second))
    tables = ({f.signature.name: f for f in functions} for functions in libraries)
    for pair in _pairs("Function", *tables):
        if isinstance(pair, str):
            yield pair
            continue
        name, one, other = pair
        if one.signature != other.signature or dict(one.ret) != dict(other.ret):
            yield f"Function {name!r} has other arguments or results"
        yield from _graph_differences(f"In {name}, node", one.node_def, other.node_def)
    for pair in _pairs("Variable", first.variables(), second.variables()):
        if isinstance(pair, str):
            yield pair
        elif not _same_arrays(*pair[1:]):
            yield f"Variable {pair[0]!r} has another value"
