"""Passes variables by value into the loops and branches that remain in a graph."""

from __future__ import annotations

import copy
import hashlib
from typing import Any

import tensorflow as tf

from graph_transforms.graph import Graph, Node, NodeDef

LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
CALLERS = LOOPS | BRANCHES | {"PartitionedCall", "StatefulPartitionedCall"}


def _callees(node: Any) -> list[Any]:
    attrs = [node.attr[name] for name in sorted(node.attr)]
    return [f for attr in attrs for f in (attr.func, *attr.list.func) if f.name]


class Closures:
    """Edits a graph's functions, each in a copy that belongs to one caller."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._copies: set[str] = set()

    def pass_by_value(self, node: Node, slot: int, dtype: tf.DType, shape: tf.TensorShape) -> bool:
        """Retypes a handle argument. Returns False if the callee does more than read it."""
        proto = NodeDef()
        node.write(proto)
        is_only_read = self._retype_call(proto, slot, dtype.as_datatype_enum, shape)
        for name, attr in proto.attr.items():
            node.set_attr(name, attr)
        return is_only_read

    def _retype_call(self, call: Any, slot: int, dtype: int, shape: tf.TensorShape) -> bool:
        index = slot - (call.op in BRANCHES)
        call.attr["T" if call.op in LOOPS else "Tin"].list.type[index] = dtype
        if call.op in LOOPS and (shapes := call.attr["output_shapes"].list.shape):
            shapes[index].CopyFrom(shape.as_proto())
        return all(self._retype(self._own(f), index, dtype, shape) for f in _callees(call))

    def _own(self, callee: Any) -> Any:
        if callee.name not in self._copies:
            function = self._graph.library.function.add()
            function.CopyFrom(self._functions[callee.name])
            callee.name = function.signature.name = f"{callee.name}_{len(self._copies)}"
            self._functions[callee.name] = function
            self._copies.add(callee.name)
        return self._functions[callee.name]

    def _retype(self, function: Any, index: int, dtype: int, shape: tf.TensorShape) -> bool:
        argument = function.signature.input_arg[index]
        argument.type = dtype
        handles = [argument.name]
        for handle in handles:
            for result in function.signature.output_arg:
                if function.ret[result.name] == handle:
                    result.type = dtype
            for node in list(function.node_def):
                for slot in [i for i, name in enumerate(node.input) if name == handle]:
                    if node.op in CALLERS and self._retype_call(node, slot, dtype, shape):
                        handles += [f"{node.name}:output:{slot}"] if node.op in LOOPS else []
                    elif node.op == "Identity":
                        node.attr["T"].type = dtype
                        handles.append(f"{node.name}:output:0")
                    elif not _read_by_value(function, node, dtype):
                        return False
        return True


def _read_by_value(function: Any, node: Any, dtype: int) -> bool:
    if node.op == "ReadVariableOp":
        node.op = "Identity"
        node.attr["T"].type = dtype
        old, new = f"{node.name}:value:0", f"{node.name}:output:0"
        for reader in function.node_def:
            reader.input[:] = [new if name == old else name for name in reader.input]
        function.ret.update({key: new for key, name in function.ret.items() if name == old})
    elif node.op == "ResourceGather":
        axis = function.node_def.add(name=f"{node.name}/axis", op="Const")
        axis.attr["dtype"].type = node.attr["Taxis"].type = tf.int32.as_datatype_enum
        batch_dims = node.attr["batch_dims"].i if "batch_dims" in node.attr else 0
        axis.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(batch_dims))
        node.op = "GatherV2"
        node.input.insert(2, f"{axis.name}:output:0")
        node.attr["Tparams"].type = dtype
        node.attr.pop("validate_indices", None)
    else:
        return False
    del node.attr["dtype"]
    return True


def name_functions_by_content(graph: Graph) -> None:
    """Replaces the numbered names that tracing gives, which differ from one trace to the next."""
    functions = {f.signature.name: f for f in graph.library.function}
    if not functions:
        return
    renamed: dict[str, Any] = {}

    def rename(callee: Any) -> None:
        if callee.name not in renamed:
            function = copy.deepcopy(functions[callee.name])
            for inner in function.node_def:
                for nested in _callees(inner):
                    rename(nested)
            function.signature.name = ""
            digest = hashlib.sha256(function.SerializeToString(deterministic=True))
            function.signature.name = f"function_{digest.hexdigest()[:16]}"
            renamed[callee.name] = function
        callee.name = renamed[callee.name].signature.name

    inner = (node for function in functions.values() for node in function.node_def)
    if any(node.op in functions for node in (*graph, *inner)):
        return  # Calls by op type come from files, whose names do not vary.
    for node in graph:
        proto = NodeDef()
        if node.op != "Const":
            node.write(proto)
        if callees := _callees(proto):
            for callee in callees:
                rename(callee)
            for name, attr in proto.attr.items():
                node.set_attr(name, attr)
    graph.library = type(graph.library)()
    graph.library.function.extend({f.signature.name: f for f in renamed.values()}.values())
