"""Transforms that log values at run time, and that turn logged ranges into constants."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from graph_transforms import attributes, editing, signatures
from graph_transforms.errors import GraphError
from graph_transforms.files import user_path
from graph_transforms.graph import Graph, Node
from graph_transforms.registry import Context, register

_SUFFIX = "__print__"
_NUMBER = r"\[([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\]"
_RECORD = re.compile(rf";([^;\s]+){_SUFFIX};__requant_min_max:{_NUMBER}{_NUMBER}")


def _can_log(node: Node) -> bool:
    definition = attributes.op_def(node.op)
    if definition is None or node.op in signatures.CONTROL_FLOW:
        return False
    return not any(arg.is_ref for arg in definition.output_arg)


@register
def insert_logging(
    graph: Graph,
    context: Context,
    op: Sequence[str] = (),
    prefix: Sequence[str] = (),
    show_op: bool = False,
    show_name: bool = False,
    message: str = "",
    first_n: int = -1,
    summarize: int = 1024,
) -> None:
    """Adds a Print after each node that is read and passes both filters."""
    for node in graph:
        if (op and node.op not in op) or (prefix and not node.name.startswith(tuple(prefix))):
            continue
        values = [v for v in node.used_outputs if any(n is not graph.sink for n in v.consumers)]
        if not values:
            continue
        if not _can_log(node):
            context.note(f"left {node.name}: a Print cannot stand after a {node.op}")
            continue
        types = [signatures.output_types(node)[value.index] for value in values]
        uses = [use for use in values[0].uses if use.node is not graph.sink]
        name = node.name + _SUFFIX
        text = (f";{node.op};" if show_op else "") + (f";{name};" if show_name else "") + message
        options = {"first_n": first_n, "summarize": summarize, "message": text}
        logger = graph.add("Print", name, [values[0], *values], T=types[0], U=types, **options)
        values[0].replace_uses(logger.output(), uses)


def _read_ranges(path: str) -> dict[str, list[tuple[float, float]]]:
    text = user_path(path).read_text(encoding="utf-8", errors="replace")
    ranges: dict[str, list[tuple[float, float]]] = {}
    for name, low, high in _RECORD.findall(text):
        ranges.setdefault(name, []).append((float(low), float(high)))
    if not ranges:
        raise GraphError(
            f"{path} has no ranges as UTF-8 text. Log them with insert_logging("
            'op=RequantizationRange, show_name=true, message="__requant_min_max:").'
        )
    return ranges


def _at_percentile(numbers: Sequence[float], percentile: float) -> np.ndarray:
    index = math.floor(len(numbers) * percentile / 100 + 0.5)
    return np.array(sorted(numbers)[min(index, len(numbers) - 1)], np.float32)


@register
def freeze_requantization_ranges(
    graph: Graph,
    context: Context,
    min_max_log_file: str,
    min_percentile: float = 5,
    max_percentile: float = 5,
) -> None:
    """Replaces each logged RequantizationRange by constants, leaving out the extremes."""
    if not (0 <= min_percentile <= 100 and 0 <= max_percentile <= 100):
        raise GraphError("min_percentile and max_percentile must lie between 0 and 100.")
    has_loops = signatures.has_loops(graph)
    for name, records in _read_ranges(min_max_log_file).items():
        node = graph.node(name)
        if node.op != "RequantizationRange":
            raise GraphError(f"The log names {name!r}, a {node.op}, not a RequantizationRange.")
        anchor = node.inputs[0] if has_loops else None
        lows, highs = zip(*records)
        ends = {
            "min": _at_percentile(lows, min_percentile),
            "max": _at_percentile(highs, 100 - max_percentile),
        }
        for port, (end, array) in enumerate(ends.items()):
            frozen = editing.constant_beside(graph, f"{name}/frozen_{end}", array, anchor)
            node.output(port).replace_uses(frozen)
        graph.discard([node])
