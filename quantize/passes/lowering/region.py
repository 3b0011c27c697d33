"""The part of a graph between its inputs and outputs, sorted into activations and the rest."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import Graph, Node, Value, execution_order, reachable
from quantize.passes.lowering import control


def is_random(node: Node) -> bool:
    draws = ("Random", "Multinomial", "TruncatedNormal")
    return any(word in node.op for word in draws) and "GetKeyCounter" not in node.op


class Region:
    """Nodes that only training, summaries or a loss need are not part of it."""

    def __init__(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.graph = graph
        self.inputs = dict.fromkeys(inputs)
        self.outputs = dict.fromkeys(outputs)
        self._guarded = control.guarded(graph)
        needed = self._upstream(outputs, lambda value: True)
        growing = control.settle_loop_shapes(graph, needed)
        mates = collections.defaultdict(list)
        for first, second in self._sealed_edges(needed):
            mates[first].append(second)
            mates[second].append(first)

        def downstream(start: Iterable[Node], is_followed: Callable[[Node], bool]) -> set[Node]:
            def op(node: Node) -> list[Node]:
                readers = [n for n in node.consumers if n in needed and is_followed(n)]
                return readers + mates.get(node, [])

            return set(reachable(start, op))

        def reads_values(node: Node) -> bool:
            return node.op not in SHAPE_READERS

        first_readers = [node for value in inputs for node in value.consumers if node in needed]
        # A random draw differs on each call, so it must never be exported as a constant.
        draws = list(filter(is_random, needed))
        self._shaped = downstream([*first_readers, *draws], lambda node: True)
        ordered = execution_order(node for node in graph.nodes.values() if node in needed)
        self._varying: set[Node] = set()
        self.loose: set[Value] = set()  # Values whose shapes depend on the inputs' values.
        new = [*filter(reads_values, first_readers), *draws]
        while new:
            self._varying |= downstream(new, reads_values)
            varying = (node for node in ordered if node in self._varying)
            self.loose = control.loose(varying, self.inputs, growing, self.is_static)
            readers = (node for value in self.loose for node in value.consumers)
            new = [node for node in readers if node in needed and node not in self._varying]
        active = self._upstream(outputs, lambda value: not self.is_static(value))
        self.nodes = [node for node in ordered if node in active]
        self._positions = {node: i for i, node in enumerate(self.nodes)}
        # Groups of nodes between which no tensor of a fixed shape passes, so none can be cut.
        edges = [(v.node, node) for node in self.nodes for v in node.inputs if v in self.loose]
        self.clumps = control.clumps([*self._sealed_edges(self.nodes), *edges])
        # Nodes that a layer has taken, or that must stay float.
        self.taken: set[Node] = set()

    def _sealed_edges(self, nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
        for node in nodes:
            for value in node.inputs:
                if value not in self.inputs and control.is_handle(value):
                    yield value.node, node
            if self._guarded:
                yield from ((other, node) for other in node.producers if other in self._guarded)

    def _upstream(
        self, values: Iterable[Value], is_followed: Callable[[Value], bool]
    ) -> dict[Node, None]:
        def producers(values: Iterable[Value]) -> list[Node]:
            return [v.node for v in values if v not in self.inputs and is_followed(v)]

        def op(node: Node) -> list[Node]:
            # A control edge is what keeps a constant inside its loop or branch.
            return producers(node.inputs) + [n for n in node.control_inputs if n in self._guarded]

        return reachable(producers(values), op)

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
