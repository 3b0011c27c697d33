"""The Unpack before unrolled steps and the Pack after them, without the moves around them."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms.control_flow.static_values import StaticValues
from graph_transforms.graph import Graph, Node, Value


class Stacks:
    """Makes Unpack nodes on request, and lets the readers of `packs` see single steps."""

    def __init__(self, graph: Graph, static: StaticValues) -> None:
        self.graph = graph
        self.static = static
        self.packs: list[Node] = []
        self.unused: list[Node] = []  # Nodes that may have lost their last reader.
        self._unpacks: dict[tuple[Value, int], Node] = {}
        self._rows: dict[Value, list[Value]] = {}

    def length(self, tensor: Value) -> int | None:
        """Returns the size of a tensor's first axis."""
        source, axis, _ = self._origin(tensor)
        if source.node.op == "Pack" and source.node.attr("axis") == axis:
            return len(source.node.inputs)
        return (tensor.shape or [None])[0] or (source.shape[axis] if source.shape else None)

    def rows(self, tensor: Value, count: int, dtype: tf.DType) -> list[Value]:
        """Returns a tensor's rows. A Transpose or reversal before it is not needed for that."""
        if tensor not in self._rows:
            source, axis, is_reversed = self._origin(tensor)
            if source.node.op == "Pack" and source.node.attr("axis") == axis:
                rows = list(source.node.inputs)
            else:
                if (source, axis) not in self._unpacks:
                    self._unpacks[source, axis] = self.graph.add(
                        "Unpack",
                        f"{tensor.node.name}/steps",
                        [source],
                        T=dtype,
                        num=count,
                        axis=axis,
                    )
                rows = [self._unpacks[source, axis].output(index) for index in range(count)]
            self._rows[tensor] = rows[::-1] if is_reversed else rows
        return self._rows[tensor]

    def simplify(self) -> list[Node]:
        """Rewrites the readers of each Pack to read its steps. Returns the new Identity nodes."""
        identities = []
        while self.packs:
            pack = self.packs.pop()
            steps, axis, dtype = pack.inputs, pack.attr("axis"), pack.attr("T")
            for node, slot in list(pack.output().uses):
                if slot:
                    continue
                producers = node.producers
                if (moved := self._moved_axis(node, axis)) is not None:
                    order = steps[::-1] if node.op == "ReverseV2" else steps
                    node.become("Pack", order, T=dtype, N=len(steps), axis=moved)
                    self.packs.append(node)
                elif (index := self._picked_step(node, axis, len(steps))) is not None:
                    node.become("Identity", [steps[index]], T=dtype)
                    identities.append(node)
                elif self._is_plain_unpack(node, axis) and not pack.control_inputs:
                    for value in node.used_outputs:
                        value.replace_uses(steps[value.index])
                    producers.append(node)
                else:
                    continue
                node.add_control_inputs(pack.control_inputs)
                self.unused += producers
        return identities

    def _is_plain_unpack(self, node: Node, axis: int) -> bool:
        if node.op != "Unpack" or node.control_inputs or self.graph.sink in node.consumers:
            return False
        return node.attr("axis") == axis

    def _origin(self, tensor: Value) -> tuple[Value, int, bool]:
        """Returns the tensor and axis that the first axis came from, and whether it is reversed."""
        axis, is_reversed = 0, False
        while not (node := tensor.node).control_inputs:
            if node.op == "Transpose":
                order = self._integers(node.inputs[1])
                if order is None or not _moves_only(order, order[axis]):
                    break
                axis = order[axis]
            elif self._moved_axis(node, axis) is None:
                break
            is_reversed ^= node.op == "ReverseV2"
            tensor = node.inputs[0]
        return tensor, axis, is_reversed

    def _moved_axis(self, node: Node, axis: int) -> int | None:
        """Returns where a node puts an axis, if it leaves each slice along that axis as it is."""
        if node.op == "Identity":
            return axis
        if node.op == "ReverseV2":
            return axis if self._integers(node.inputs[1]) == [axis] else None
        order = self._integers(node.inputs[1]) if node.op == "Transpose" else None
        return order.index(axis) if order is not None and _moves_only(order, axis) else None

    def _picked_step(self, node: Node, axis: int, count: int) -> int | None:
        """Returns the index of the one whole step that a node picks."""
        if node.op == "GatherV2" and not node.attr("batch_dims"):
            index = self.static(node.inputs[1])
            if index is None or index.ndim or self._integers(node.inputs[2]) != [axis]:
                return None
            return int(index) if 0 <= index < count else None
        if node.op != "StridedSlice" or node.attr("new_axis_mask"):
            return None
        begin, _, strides = map(self._integers, node.inputs[1:])
        ellipsis = node.attr("ellipsis_mask")
        if not begin or not strides or node.attr("shrink_axis_mask") != 1 << axis:
            return None
        if ellipsis & ((2 << axis) - 1) or len(begin) <= axis:
            return None
        whole = node.attr("begin_mask") & node.attr("end_mask") | ellipsis | 1 << axis
        is_pick = all(whole >> position & 1 and step == 1 for position, step in enumerate(strides))
        return begin[axis] if is_pick and -count <= begin[axis] < count else None

    def _integers(self, value: Value) -> list[int] | None:
        array = self.static(value)
        return None if array is None else array.ravel().tolist()


def _moves_only(order: list[int], axis: int) -> bool:
    """Says whether a permutation keeps the order of all other axes."""
    others = [other for other in order if other != axis]
    return axis in order and min(order) >= 0 and others == sorted(others)
