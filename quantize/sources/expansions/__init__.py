"""Rewrites ops that have no integer kernel as TensorFlow ops that do.

The float graph computes the same afterwards, so gradients and every target come for free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graph_transforms.graph import Graph, Node
from quantize.sources.expansions import (
    complex_ops,
    ctc,
    fourier,
    framing,
    linear_maps,
    pooling,
    sampling,
    scatter,
    segments,
    speech_ops,
    whole_numbers,
)
from quantize.sources.expansions.expander import Expander

# A stage may write ops that a later one expands.
_STAGES = (
    speech_ops.RULES | fourier.BY_AXIS | ctc.RULES | sampling.RULES | pooling.UNPOOLING,
    pooling.RULES | scatter.RULES | linear_maps.RULES,
    segments.RULES | complex_ops.RULES,
    complex_ops.CLEANUPS | framing.RULES | whole_numbers.RULES,
    sampling.GUARDS,
)


def expand(graph: Graph, inputs: Sequence[Node], tidy: Callable[[Graph], None]) -> None:
    """Edits a flat graph in place. `tidy` folds constants and merges duplicates."""
    if any(node.control_inputs for node in graph):  # They are in loops, which stay float.
        return
    for rules in _STAGES:
        if Expander(graph, inputs).run(rules):
            tidy(graph)
