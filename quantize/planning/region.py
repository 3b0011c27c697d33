"""The part of a graph between its inputs and outputs, sorted into activations and the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import Graph, Node, Value, execution_order, reachable


def is_random(node: Node) -> bool:
    draws = ("Random", "Multinomial", "TruncatedNormal")
    return any(word in node.op for word in draws) and "GetKeyCounter" not in node.op


class Region:
    """Nodes that only training, summaries or a loss need are not part of it."""

    def __init__(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.graph = graph
        self.inputs = dict.fromkeys(inputs)
        self.outputs = dict.fromkeys(outputs)
        needed = self._upstream(outputs, lambda value: True)

        def downstream(is_followed: Callable[[Node], bool]) -> dict[Node, None]:
            def step(nodes: Iterable[Node]) -> list[Node]:
                return [node for node in nodes if node in needed and is_followed(node)]

            first = step(node for value in inputs for node in value.consumers)
            # A random draw differs on each call, so it must never be exported as a constant.
            return reachable([*first, *filter(is_random, needed)], lambda n: step(n.consumers))

        self._shaped = downstream(lambda node: True)
        self._varying = downstream(lambda node: node.op not in SHAPE_READERS)
        active = self._upstream(outputs, lambda value: not self.is_static(value))
        self.nodes = execution_order(node for node in graph.nodes.values() if node in active)
        self._positions = {node: i for i, node in enumerate(self.nodes)}
        # Nodes that a layer has taken, or that must stay float.
        self.taken: set[Node] = set()

    def _upstream(
        self, values: Iterable[Value], is_followed: Callable[[Value], bool]
    ) -> dict[Node, None]:
        def producers(values: Iterable[Value]) -> list[Node]:
            return [v.node for v in values if v not in self.inputs and is_followed(v)]

        return reachable(producers(values), lambda node: producers(node.inputs))

    def is_static(self, value: Value) -> bool:
        return value not in self.inputs and value.node not in self._varying

    def is_parameter(self, value: Value) -> bool:
        return value not in self.inputs and value.node not in self._shaped

    def readers(self, value: Value) -> list[Node]:
        inside = [node for node in value.consumers if node in self._positions]
        return [*inside, self.graph.sink] if value in self.outputs else inside

    def free_reader(self, value: Value) -> Node | None:
        readers = self.readers(value)
        is_free = len(readers) == 1 and readers[0] in self._positions
        return readers[0] if is_free and readers[0] not in self.taken else None

    def position(self, node: Node) -> int:
        return self._positions.get(node, -1)
