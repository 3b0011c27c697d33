"""Runs a file's operators as TensorFlow ops, each through its row of the kernel table."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from graph_transforms.graph import GraphDef, reachable
from graph_transforms.importing import first_line
from quantize.errors import ModelError
from quantize.kernels import KERNELS
from quantize.kernels.table import ACTIVATIONS, kernels_where
from quantize.litert.decoding import attrs_of
from quantize.litert.operators import ABSENT, FileGraph, FileTensor, Operator
from quantize.sources.tflite.builtins import BUILTINS, grouped_conv
from quantize.sources.tflite.constants import is_activation
from quantize.sources.tracing import node_name

Producers = Mapping[FileTensor, Operator]

_ACTIVATIONS: dict[str | None, Callable[..., Any]] = {None: lambda x: x, "TANH": tf.tanh}
_ACTIVATIONS.update(ACTIVATIONS.items())
ELEMENTWISE = kernels_where(lambda kernel: kernel.elementwise) | {
    *("DIV", "POW", "NEG", "SQUARE", "SQRT", "IDENTITY")
}
RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes)
_VARIABLE_OPS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tf.errors.OpError)


def layer_name(tensor: FileTensor) -> str:
    """The converter joins the names of all that it fused. The first is that of the result."""
    return node_name(re.sub(r":\d+$", "", tensor.name.partition(";")[0]).strip("/"))


def needed(
    operators: Sequence[Operator], inputs: Sequence[FileTensor], outputs: Sequence[FileTensor]
) -> list[Operator]:
    """Returns the operators between inputs and outputs, and those that only have an effect."""
    producers = {y: op for op in operators for y in op.outputs if y not in inputs}
    roots = [producers[y] for y in outputs if y in producers]
    roots += [op for op in operators if not op.outputs]
    found = reachable(roots, lambda op: [producers[x] for x in op.inputs if x in producers])
    return [op for op in operators if op in found]


class Translator:
    """Runs the graphs of one file, eagerly or in a trace."""

    def __init__(self) -> None:
        self._variables: dict[str, tf.Variable] = {}
        self._running: list[FileGraph] = []

    def run(self, graph: FileGraph, inputs: Sequence[Any]) -> list[tf.Tensor]:
        if graph in self._running:
            raise ValueError("its subgraph calls itself")
        values = _Values(zip(graph.inputs, inputs, strict=True))
        self._running.append(graph)
        for op in needed(graph.operators, graph.inputs, graph.outputs):
            name = layer_name(op.outputs[0]) if op.outputs else op.code
            scope = op.code.lower() if op.calls else name  # A subgraph's tensors have full names.
            try:
                with tf.name_scope(scope):
                    results = tf.nest.flatten(self._apply(op, [values[x] for x in op.inputs]))
            except ModelError:
                raise
            except _FAULTS as error:
                raise ModelError(
                    f"The operator {op.code} at {name!r} cannot be read: "
                    f"{first_line(error).rstrip('.')}. If the file runs in LiteRT, give the model "
                    "that it was converted from; if not, it is damaged."
                ) from error
            values.update((y, v) for y, v in zip(op.outputs, results) if y not in graph.inputs)
        self._running.pop()
        return [values[y] for y in graph.outputs]

    def _apply(self, op: Operator, operands: list[Any]) -> Any:
        if op.calls or op.code in _VARIABLE_OPS:
            return self._control(op, operands)
        options = op.tables[1].customOptions if op.tables else None
        custom = b"" if options is None else bytes(options)
        if op.code.startswith("Flex"):
            return _tensorflow_op(custom, operands, len(op.outputs))
        attrs = _default_attrs(op.code) | op.attrs
        if op.code in BUILTINS:
            compute = BUILTINS[op.code]
        elif op.code in KERNELS and hasattr(schema.BuiltinOperator, op.code):
            compute, operands = _row(op, operands, attrs)
        else:
            names = list(map(layer_name, self._running[-1].tensors))
            sources = [
                layer_name(x) if names.count(layer_name(x)) == 1 else x.name
                for x in filter(is_activation, op.inputs)
            ]
            raise ModelError(
                f"The operator {op.code} at {layer_name(op.outputs[0])!r} has no TensorFlow form "
                f"here. End the model before it with outputs={sources}, or give the model that "
                "the file was converted from."
            )
        activate = _ACTIVATIONS[op.activation]
        extras = {"dtype": op.outputs[0].dtype, "activate": activate, "custom": custom}
        parameters = inspect.signature(compute).parameters
        keywords = {key: value for key, value in (attrs | extras).items() if key in parameters}
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            keywords |= attrs
        result = compute(*operands, **keywords)
        return result if "activate" in keywords else activate(result)

    def _control(self, op: Operator, operands: list[Any]) -> Any:
        """Runs an operator that calls a subgraph or uses a variable, whose handle is its name."""
        if op.code == "WHILE":
            return self._loop(op.calls["cond"], op.calls["body"], operands)
        if op.code == "IF":
            return tf.cond(
                tf.reshape(operands[0], []),
                lambda: self.run(op.calls["then"], operands[1:]),
                lambda: self.run(op.calls["else"], operands[1:]),
            )
        if op.code == "VAR_HANDLE":
            return op.attrs["shared_name"].decode()
        if op.code == "READ_VARIABLE":
            return self._variables[operands[0]].read_value()
        if op.code == "ASSIGN_VARIABLE":
            name, value = operands
            if name in self._variables:
                return self._variables[name].assign(value)
            with tf.name_scope(""):
                self._variables[name] = tf.Variable(value, False, name=node_name(name))
        elif op.code != "CALL_ONCE":
            raise ValueError("it calls a subgraph")
        return ()

    def _loop(self, condition: FileGraph, body: FileGraph, operands: list[Any]) -> Any:
        shapes = [
            tf.TensorShape(x.signature if tf.is_tensor(value) else None)
            for x, value in zip(body.inputs, operands)
        ]

        def step(*state: Any) -> list[Any]:
            pairs = zip(self.run(body, state), shapes)
            return [tf.ensure_shape(y, shape) if tf.is_tensor(y) else y for y, shape in pairs]

        def goes_on(*state: Any) -> tf.Tensor:
            return tf.reshape(self.run(condition, state)[0], [])

        return tf.while_loop(goes_on, step, operands, shapes)

    def initialize(self, graph: FileGraph) -> None:
        """Makes the variables of a streaming model, with the values that it starts from."""
        for op in graph.operators:
            if op.code == "CALL_ONCE":
                self.run(op.calls["init"], ())


class _Values(dict[FileTensor, Any]):
    def __missing__(self, tensor: FileTensor) -> Any:
        if tensor is ABSENT or (tensor.data is None and tensor.table and tensor.table.isVariable):
            return None
        if tensor.data is None:
            raise ModelError(
                f"Nothing computes the tensor {tensor.name!r}. If `inputs` were given, add it to "
                "them; otherwise the file is damaged."
            )
        self[tensor] = tf.constant(tensor.data, name="constant")
        return self[tensor]


def _default_attrs(code: str) -> dict[str, Any]:
    """A file may leave out an options table whose fields all have their defaults."""
    name = KERNELS[code].options if code in KERNELS else None
    attrs = attrs_of(name and getattr(schema, f"{name}OptionsT")())
    attrs.pop("fused_activation_function", None)
    return attrs


def _row(op: Operator, operands: list[Any], attrs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Returns a row's arithmetic and its operands, undoing what the writer does to them."""
    kernel = KERNELS[op.code]
    if kernel.order or kernel.weights:
        order = kernel.order or range(3)
        operands = [(*operands, None)[i] for i in np.argsort(order)]
    if not kernel.weights:
        return kernel.compute, operands
    weights, bias = operands[1:3]
    weights = tf.transpose(weights, np.argsort(kernel.weights.permutation), name="weights")
    bias = tf.zeros(weights.shape[-1], name="bias") if bias is None else bias
    operands[1:3], depth = [weights, bias], op.inputs[0].shape[-1]
    attrs.update(groups=1, depth_multiplier=weights.shape[-1] // depth)
    is_grouped = op.code == "CONV_2D" and weights.shape[2] != depth
    if op.code == "DEPTHWISE_CONV_2D":  # TensorFlow's has one stride, and none if it is dilated.
        is_dilated = attrs["dilation_h_factor"] * attrs["dilation_w_factor"] > 1
        is_grouped = attrs["stride_h"] != attrs["stride_w"] or (
            is_dilated and attrs["stride_h"] > 1
        )
    return grouped_conv if is_grouped else kernel.compute, operands


def _tensorflow_op(options: bytes, operands: Sequence[tf.Tensor], count: int) -> Any:
    """A Flex operator holds the TensorFlow node that it stands for."""
    graph_def = GraphDef()
    node = graph_def.node.add()
    node.ParseFromString(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes)
    node.name = node.op
    node.input[:] = names = [f"input_{slot}" for slot in range(len(operands))]
    for name, operand in zip(names, operands):
        graph_def.node.add(name=name, op="Placeholder").attr[
            "dtype"
        ].type = operand.dtype.as_datatype_enum
    results = [f"{node.name}:{index}" for index in range(count)]
    return tf.graph_util.import_graph_def(
        graph_def, dict(zip(names, operands)), results, name="flex"
    )
