"""Names the states of a stateful model, which Keras leaves without names of their own."""

from __future__ import annotations

import dataclasses
import re

from graph_transforms.graph import Node, reachable
from quantize.sources.source import Draft

_UNNAMED = re.compile(r"(.*/)?(Variable|rnn_state)(_\d+)?")
_PRODUCTS = re.compile(r".*MatMul.*|Einsum|Conv(\dD)?")
_MOVES = frozenset({"Identity", "Reshape", "ExpandDims", "Transpose", "ConcatV2", "Split"})


def name_states(draft: Draft) -> None:
    """Calls a state `h` if a kernel multiplies it, and `c` if it only goes beside such a one.

    The graph tells, so the names are the same from memory and from any file.
    """
    matches = {name: _UNNAMED.fullmatch(draft.variables[name].name) for name in draft.written}
    scopes = {name: match[1] or "" for name, match in matches.items() if match}
    hidden = {name for name in scopes if _meets_a_kernel(draft.graph.node(name))}
    recurrent = {scopes[name] for name in hidden}
    taken: list[str] = []
    for name, scope in scopes.items():
        stem = scope + ("h" if name in hidden else "c" if scope in recurrent else "state")
        numbered = f"{stem}_{taken.count(stem)}" if stem in taken else stem
        taken.append(stem)
        draft.variables[name] = dataclasses.replace(draft.variables[name], name=numbered)


def _meets_a_kernel(state: Node) -> bool:
    def readers(node: Node) -> list[Node]:
        return node.consumers if node is state or node.op in _MOVES else []

    return any(_PRODUCTS.fullmatch(node.op) for node in reachable([state], readers))
