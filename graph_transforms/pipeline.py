"""Runs a recipe of transforms on one graph view."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from graph_transforms import (
    attributes,
    collector,
    cutting,
    editing,
    recipes,
    registry,
    signatures,
    transforms,
)
from graph_transforms.errors import GraphError, suggestion
from graph_transforms.graph import Graph, GraphDef, parse_input

_LOG = logging.getLogger("graph_transforms")
# After one of these, a declared name that the graph lacked may exist.
_NAME_MAKERS = frozenset({"rename_node", "inline_partitionedcall"})


@dataclasses.dataclass(frozen=True)
class Call:
    """A step of a recipe, checked and with its parameters parsed."""

    transform: registry.Transform
    parameters: dict[str, Any]
    ignore_errors: bool


def plan(recipe: str | Iterable[str]) -> list[Call]:
    """Parses a recipe. An unknown transform, or a wrong parameter, raises a GraphError."""
    calls = []
    for name, given in recipes.parse_recipe(
        recipe if isinstance(recipe, str) else " ".join(recipe)
    ):
        if name in transforms.REFUSED:
            raise GraphError(f"{name} is not available: {transforms.REFUSED[name]}")
        if name not in registry.TRANSFORMS:
            hint = suggestion(name, registry.TRANSFORMS)
            known = f" There are: {', '.join(sorted(registry.TRANSFORMS))}."
            raise GraphError(f"There is no transform {name!r}.{hint or known}")
        transform = registry.TRANSFORMS[name]
        lenient = registry.IGNORE_ERRORS.parse(name, given.get("ignore_errors", ()))
        calls.append(Call(transform, transform.parse_parameters(given), lenient))
    return calls


@contextlib.contextmanager
def _inputs_hidden(graph: Graph, names: Sequence[str]) -> Iterator[None]:
    fed = list(dict.fromkeys(map(graph.value, names)))
    screens = []
    for value in fed:
        node = value.node
        if node.op not in attributes.PLACEHOLDERS and attributes.op_def(node.op) is not None:
            uses = [use for use in value.uses if use.node is not graph.sink]
            # Print keeps its input's type and shape, and as a stateful op it is never folded.
            dtype = signatures.output_types(node)[value.index]
            screens.append(graph.add("Print", f"{node.name}/fed", [value], T=dtype, U=[]))
            value.replace_uses(screens[-1].output(), uses)
    count = len(graph.outputs)
    graph.set_outputs([*graph.outputs, *fed])
    yield
    graph.set_outputs(graph.outputs[:count])
    for screen in screens:
        if screen in graph:
            editing.bypass(graph, screen)


def _apply(graph: Graph, call: Call, context: registry.Context) -> None:
    graph.set_outputs(map(graph.value, context.outputs))
    with _inputs_hidden(graph, context.inputs if call.transform.hides_inputs else ()):
        call.transform.function(graph, context, **call.parameters)
    for node in graph.nodes.values():
        node.specs = ()


def _present(graph: Graph, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if parse_input(name)[0] in graph.nodes)


def _check_declared(graph: Graph, names: Iterable[str]) -> None:
    for name in names:
        value = graph.value(name)
        if value.index and attributes.op_def(value.node.op) is not None:
            count = len(signatures.output_types(value.node))
            if value.index >= count:
                raise GraphError(f"There is no tensor {name!r}: that node has {count} outputs.")


@collector.paused()
def run(
    graph_def: GraphDef,
    inputs: Sequence[str],
    outputs: Sequence[str],
    calls: Sequence[Call],
    explain: Callable[[str], None] | None = None,
) -> GraphDef:
    """Applies planned calls, and returns a new GraphDef."""
    graph = Graph(graph_def)
    inputs = [cutting.follow(graph, name) for name in inputs]
    unseen = [*inputs, *outputs]
    for position in range(len(calls) + 1):
        if not any(call.transform.name in _NAME_MAKERS for call in calls[position:]):
            _check_declared(graph, unseen)
        unseen = [name for name in unseen if not _present(graph, [name])]
        if position < len(calls):
            # Until every output is known, nothing may be pruned.
            known = () if set(unseen) & set(outputs) else _present(graph, outputs)
            graph = _run_call(graph, calls[position], _present(graph, inputs), known, explain)
            inputs = [cutting.follow(graph, name) for name in inputs]
    editing.untangle_biases(graph)
    return graph.to_graph_def()


def _run_call(
    graph: Graph,
    call: Call,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    explain: Callable[[str], None] | None,
) -> Graph:
    name, count = call.transform.name, len(graph)
    indented = (lambda text: explain(f"  {text}")) if explain else None
    edited = graph.copy() if call.ignore_errors else graph
    if explain:
        explain(f"{name}:")
    try:
        _apply(edited, call, registry.Context(inputs, outputs, call.parameters, indented))
    except (ValueError, OSError) as error:
        if call.ignore_errors:
            _LOG.warning("%s failed, and ignore_errors keeps the graph as it was: %s", name, error)
            return graph
        if isinstance(error, GraphError):
            raise GraphError(f"{name}: {error}") from None
        raise
    if indented:
        indented(f"{count} nodes before, {len(edited)} after")
    return edited


def _names(names: str | Iterable[str]) -> list[str]:
    items = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in items if name.strip()]


def TransformGraph(
    input_graph_def: GraphDef,
    inputs: Iterable[str],
    outputs: Iterable[str],
    transforms: Iterable[str],
    *,
    explain: Callable[[str], None] | None = None,
) -> GraphDef:
    """Returns a new GraphDef: the given one after each transform in turn.

    Args:
      input_graph_def: the graph, which is left unchanged.
      inputs: the names of the nodes or tensors that will be fed.
      outputs: the names of those that will be fetched.
      transforms: strings such as "fold_constants" or "remove_nodes(op=Identity)".
      explain: called with a line for each thing that a rule did or declined to do.

    Raises:
      GraphError: for a wrong recipe, before any work, or naming the transform that failed.
    """
    if not isinstance(input_graph_def, GraphDef):  # type: ignore[misc]
        raise GraphError(
            f"Expected a GraphDef, not a {type(input_graph_def).__name__}. Use "
            "graph.as_graph_def(), or graph_transforms.read_graph(path)."
        )
    return run(input_graph_def, _names(inputs), _names(outputs), plan(transforms), explain)
