"""Resolution of TensorLists and TensorArrays with constant indices to plain tensors.

A list is a value: each write gives a new one. A TensorArray's flow is read in the same way. So a
read can be answered wherever the writes before it are known, whatever else uses the list.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from graph_transforms.control_flow import edits
from graph_transforms.control_flow.stacks import Stacks
from graph_transforms.control_flow.static_values import StaticValues
from graph_transforms.graph import Graph, Node, Value, reachable

MAX_LENGTH = 100_000


@dataclasses.dataclass(frozen=True)
class _Op:
    """What an op does to a list, and the input slots of its operands."""

    action: str
    container: int | None = 0  # None if it makes a new list.
    index: int | None = None
    data: int | None = None
    size: int | None = None
    port: int = 0  # Where the list comes out.


_WRITES = {
    "TensorListReserve": _Op("resize", None, size=1),
    "EmptyTensorList": _Op("resize", None),
    "TensorListFromTensor": _Op("scatter", None, data=0),
    "TensorListScatter": _Op("scatter", None, index=1, data=0),
    "TensorListScatterV2": _Op("scatter", None, index=1, data=0, size=3),
    "TensorListScatterIntoExistingList": _Op("scatter", index=2, data=1),
    "TensorListSetItem": _Op("set", index=1, data=2),
    "TensorListPushBack": _Op("set", data=1),
    "TensorListResize": _Op("resize", size=1),
    "TensorArrayV3": _Op("resize", None, size=0, port=1),
    "TensorArrayScatterV3": _Op("scatter", 3, index=1, data=2),
    "TensorArrayWriteV3": _Op("set", 3, index=1, data=2),
    "Identity": _Op("keep"),
}
_READS = {
    "TensorListGetItem": _Op("get", index=1),
    "TensorListStack": _Op("stack"),
    "TensorListGather": _Op("stack", index=1),
    "TensorListConcat": _Op("concat"),
    "TensorListConcatV2": _Op("concat"),
    "TensorListLength": _Op("length"),
    "TensorArrayReadV3": _Op("get", 2, index=1),
    "TensorArrayGatherV3": _Op("stack", 2, index=1),
    "TensorArrayConcatV3": _Op("concat", 1),
    "TensorArraySizeV3": _Op("length", 1),
}


@dataclasses.dataclass(frozen=True)
class _Row:
    """An element that is a row of a tensor. It is unpacked only if something reads it."""

    tensor: Value
    index: int
    count: int


@dataclasses.dataclass
class _List:
    items: list[Value | _Row | None]
    source: Node

    def copy(self) -> _List:
        return _List(list(self.items), self.source)


def is_source(node: Node) -> bool:
    return node.op in _WRITES and _WRITES[node.op].container is None


def producers_past_lists(values: Sequence[Value]) -> list[Value]:
    """Returns the values themselves, or for a list, the tensors that it was made from."""
    nodes = [value.node for value in values]
    writes = reachable(filter(_is_write, nodes), lambda node: filter(_is_write, node.producers))
    operands = [*values, *(value for node in writes for value in node.inputs)]
    return [value for value in operands if value.node not in writes]


def _is_write(node: Node) -> bool:
    return node.op in _WRITES and node.op != "Identity"


def resolve_lists(graph: Graph) -> bool:
    """Replaces the reads that can be answered now, and says whether there were any."""
    return _Resolver(graph).run()


class _Resolver:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.static = StaticValues()
        self.guarded = edits.guarded_nodes(graph)
        self.stacks = Stacks(graph, self.static)
        self.answered: list[Node] = []
        self.unused: list[Node] = []

    def run(self) -> bool:
        graph = self.graph
        known: dict[Value, _List] = {}
        waiting_uses: dict[Value, int] = {}
        for node in graph.sorted_nodes():
            op = _WRITES.get(node.op) or _READS.get(node.op)
            if op is None:
                continue
            if op.container is None:
                content = _List([], node)
            elif (container := node.inputs[op.container]) in known:
                content = known[container]
                waiting_uses[container] -= 1
                # The last user may write in place, which keeps a chain of writes linear.
                if not waiting_uses[container]:
                    del known[container]
                elif node.op in _WRITES:
                    content = content.copy()
            else:
                continue
            if node.op in _READS:
                self._read(node, op, content)
            elif self._write(node, op, content.items):
                result = node.output(op.port)
                known[result], waiting_uses[result] = content, len(result.uses)
        touched = self.stacks.simplify()
        edits.bypass(graph, [*self.answered, *touched])
        edits.sweep(graph, [*self.unused, *self.stacks.unused])
        return bool(self.answered)

    def _indices(self, node: Node, op: _Op) -> list[int] | None:
        array = None if op.index is None else self.static(node.inputs[op.index])
        if array is None or not ((array >= 0) & (array < MAX_LENGTH)).all():
            return None
        return array.ravel().tolist()

    def _write(self, node: Node, op: _Op, items: list[Value | _Row | None]) -> bool:
        """Applies a write, and says whether its operands were known."""
        if op.size is not None:
            size = self.static.integer(node.inputs[op.size])
            if size is None or size > MAX_LENGTH:
                return False
            items[max(size, 0) :] = [None] * (size - len(items))
        if op.data is None:
            return True
        data = node.inputs[op.data]
        if op.index is not None:
            indices = self._indices(node, op)
        elif op.action == "set":
            indices = [len(items)]
        else:
            count = self.stacks.length(data)
            indices = None if count is None or count > MAX_LENGTH else list(range(count))
        if indices is None:
            return False
        items += [None] * (max(indices, default=-1) + 1 - len(items))
        for row, index in enumerate(indices):
            items[index] = data if op.action == "set" else _Row(data, row, len(indices))
        return True

    def _read(self, node: Node, op: _Op, content: _List) -> None:
        producers = node.producers
        if op.action == "length":
            waits = self._anchors(node)
            node.become_constant(np.array(len(content.items), np.int32))
            node.add_control_inputs(waits)
        else:
            indices = range(len(content.items)) if op.index is None else self._indices(node, op)
            if not indices or max(indices) >= len(content.items) or node.output(1).uses:
                return
            values = self._elements(node, content, indices)
            if values is None:
                return
            dtype = node.attr("element_dtype", None) or node.attr("dtype")
            if op.action == "stack":
                node.become("Pack", values, T=dtype, N=len(values), axis=0)
                self.stacks.packs.append(node)
            elif len(values) == 1:
                node.become("Identity", values, T=dtype)
            else:
                axis = self.graph.add_constant(f"{node.name}/axis", np.int32(0))
                axis.node.set_control_inputs(self._anchors(node))
                node.become("ConcatV2", [*values, axis], T=dtype, N=len(values))
            if node in self.guarded:
                node.add_control_inputs(n for n in producers if n.op not in edits.ROUTING)
        self.unused += producers
        self.answered.append(node)

    def _anchors(self, node: Node) -> list[Node]:
        inputs = node.inputs if node in self.guarded else []
        return [edits.anchor(self.graph, value) for value in inputs]

    def _elements(self, node: Node, content: _List, indices: Sequence[int]) -> list[Value] | None:
        dtype = node.attr("element_dtype", None) or node.attr("dtype")

        def value(item: Value | _Row) -> Value:
            if isinstance(item, Value):
                return item
            return self.stacks.rows(item.tensor, item.count, dtype)[item.index]

        items = [content.items[index] for index in indices]
        if None not in items:
            return [value(item) for item in items if item is not None]
        # An element that was never written reads as zeros.
        name = f"{node.name}/zeros"
        written = next((item for item in content.items if item is not None), None)
        if written is not None:
            zeros = self.graph.add("ZerosLike", name, [value(written)], T=dtype).output()
        elif (shape := self._element_shape(node, content.source)) is not None:
            zeros = self.graph.add_constant(name, np.zeros(shape, dtype.as_numpy_dtype))
            zeros.node.set_control_inputs(self._anchors(node))
        else:
            return None
        return [zeros if item is None else value(item) for item in items]

    def _element_shape(self, read: Node, source: Node) -> list[int] | None:
        if source.op == "TensorArrayV3":
            shapes = [source.attr("element_shape")]
        else:
            operands = [read.inputs[-1], *source.inputs[: source.op == "TensorListReserve"]]
            arrays = [self.static(value) for value in operands if read.op != "TensorListConcatV2"]
            shapes = [array.tolist() for array in arrays if array is not None and array.ndim == 1]
        for shape in shapes:
            if shape is not None and all(size is not None and size >= 0 for size in shape):
                return list(shape)
        return None
