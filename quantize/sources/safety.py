"""Refuses graphs that would run code, touch files, or compute from broken weights."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from graph_transforms import attributes
from graph_transforms.control_flow.functions import drop_unused_functions
from graph_transforms.graph import Graph
from quantize.errors import ModelError
from quantize.ir.program import Variable

_CUT = "Cut the graph with `inputs` and `outputs` so that it is left out"
# Op types, and why a model cannot hold them.
_REFUSED = (
    (r".*PyFunc.*", f"runs Python code. {_CUT}, or write it with TensorFlow ops."),
    (
        r"(Write|Read|Matching)Files?|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|"
        r"PrintV2|ImmutableConst|LoadAndRemapMatrix|GenerateVocabRemapping|Abort|.*Summary.*|"
        r"Debug(Identity|Nan|Numeric).*|.*Dataset.*|.*Reader.*|.*FromTextFile.*|.*Rpc.*|"
        r"Collective.*|_?(Host)?(Send|Recv)|FileSystem.*",
        f"reads or writes outside the graph. {_CUT}.",
    ),
    (
        r"Quantized[A-Z].*|QuantizeV2|Requantiz.*|QuantizeDownAndShrinkRange|Uniform.*uantize.*",
        "shows that the model is already in TensorFlow's old eight-bit ops. Give the float graph "
        "that it was made from.",
    ),
    (
        r"(Lookup|Hash|MutableHash|MutableDenseHash)Table.*",
        f"uses a lookup table, which an integer file cannot hold. {_CUT}.",
    ),
)
_PATTERNS = [(re.compile(pattern), reason) for pattern, reason in _REFUSED]


def refusal(op: str) -> str | None:
    """Returns why an op type is refused, if it is."""
    return next((reason for pattern, reason in _PATTERNS if pattern.fullmatch(op)), None)


def check_ops(graph: Graph, *, stateful: bool) -> None:
    """Checks the ops of the graph and of the functions that it calls.

    Only stateless ops can run while a graph is simplified. The others may yet prove unused, so
    they are checked afterwards, with `stateful` set.
    """
    drop_unused_functions(graph)
    functions = {function.signature.name: function for function in graph.library.function}
    inner = [node for function in functions.values() for node in function.node_def]
    for op, name in {node.op: node.name for node in [*inner, *graph]}.items():
        definition = attributes.op_def(op)
        if op in functions or (definition and definition.is_stateful and not stateful):
            continue
        if reason := refusal(op):
            raise ModelError(f"Node {name!r} ({op}) {reason}")
        if definition is None:
            raise ModelError(
                f"Node {name!r} has the op {op!r}, which this TensorFlow does not know. {_CUT}, or "
                "load the library that defines it first."
            )


def check_weights(variables: Iterable[Variable]) -> None:
    for variable in variables:
        if variable.value.dtype.kind == "f" and not np.isfinite(variable.value).all():
            raise ModelError(
                f"The weight {variable.name!r} holds NaN or infinity, so training probably "
                "diverged. Use an earlier checkpoint."
            )
