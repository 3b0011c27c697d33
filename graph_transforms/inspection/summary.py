"""A summary of a graph: its likely inputs and outputs, its size, and the ops that it uses."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Iterator, Sequence

import tensorflow as tf

from graph_transforms import checkpoints, graph_defs, shapes
from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, GraphDef, Node
from graph_transforms.models import Model

_NEVER_OUTPUTS = frozenset({"Const", "Assign", "AssignVariableOp", "NoOp", "Placeholder"})


def _type_name(dtype: tf.DType) -> str:
    return {"float32": "float", "float64": "double", "float16": "half"}.get(dtype.name, dtype.name)


def _shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "<unknown>"
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def _describe(node: Node) -> str:
    dtype = node.attr("dtype", None)
    kind = f"{_type_name(dtype)}({dtype.as_datatype_enum})" if dtype else "None"
    return f"(name={node.name}, type={kind}, shape={_shape_text(node.attr('shape', None))})"


def _listing(plural: str, items: Sequence[str]) -> str:
    return f"Found {len(items)} {plural}: {' '.join(items)}" if items else f"No {plural} spotted."


def _count_text(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count} ({count / size:.2f}{unit})"
    return f"{count} ({count})"


def _benchmark_command(path: str, inputs: Sequence[Node], outputs: Sequence[Node]) -> str:
    sizes = [[-1 if n is None else n for n in node.attr("shape", None) or ()] for node in inputs]
    flags = {
        "graph": path,
        "input_layer": ",".join(node.name for node in inputs),
        "input_layer_type": ",".join(_type_name(n.attr("dtype", tf.float32)) for n in inputs),
        "input_layer_shape": ":".join(",".join(map(str, shape)) for shape in sizes),
        "output_layer": ",".join(node.name for node in outputs),
    }
    arguments = " ".join(f"--{key}={shlex.quote(value)}" for key, value in flags.items())
    return f"bazel run tensorflow/tools/benchmark:benchmark_model -- --show_flops {arguments}"


def summarize(model: Model, path: str) -> Iterator[str]:
    """Yields the lines of the summary. The graph may have dangling inputs and unknown ops."""
    graph_def = model.graph_def
    nodes = [Node(proto.name, proto.op, proto) for proto in graph_def.node]
    consumers = graph_defs.consumers_by_name(graph_def)
    inputs = [node for node in nodes if node.op == "Placeholder"]
    variables = [node for node in nodes if node.op in checkpoints.VARIABLE_OPS]
    outputs = [node for node in nodes if not consumers[node.name] and node.op not in _NEVER_OUTPUTS]
    yield _listing("possible inputs", [_describe(node) for node in inputs])
    yield _listing("variables", [_describe(node) for node in variables])
    yield _listing("possible outputs", [f"(name={node.name}, op={node.op})" for node in outputs])
    for name, signature in model.signatures.items():
        ends = [
            ", ".join(f"{key}={info.name}" for key, info in sorted(infos.items()))
            for infos in (signature.inputs, signature.outputs)
        ]
        yield f"Signature {name}: ({ends[0]}) -> ({ends[1]})"

    constant = sum(shapes.element_count(n.output_shape(0)) or 0 for n in nodes if n.op == "Const")
    variable = sum(shapes.element_count(node.attr("shape", None)) or 0 for node in variables)
    edges = sum(text.startswith("^") for proto in graph_def.node for text in proto.input)
    yield (
        f"Found {_count_text(constant)} const parameters, {_count_text(variable)} variable "
        f"parameters, and {edges} control_edges"
    )
    for device, count in sorted(collections.Counter(n.device for n in nodes if n.device).items()):
        yield f"{count} nodes assigned to device '{device}'"
    for name, text in graph_defs.find_invalid_inputs(graph_def):
        yield f"Invalid input {text} for node {name}"

    ops = collections.Counter(node.op for node in nodes)
    ops.update(inner.op for function in graph_def.library.function for inner in function.node_def)
    ranked = sorted(ops.items(), key=lambda item: (-item[1], item[0]))
    yield "Op types used: " + ", ".join(f"{count} {op}" for op, count in ranked)
    if model.checkpoint is None:
        yield "To use with tensorflow/tools/benchmark:benchmark_model try these arguments:"
        yield _benchmark_command(path, inputs or variables, outputs)


def structure(graph_def: GraphDef) -> Iterator[str]:
    """Yields a line for each node, in execution order, with its inputs."""
    protos = graph_defs.nodes_by_name(graph_def)
    for node in Graph(graph_def).sorted_nodes():
        line = f"{node.name} ({node.op}): [{', '.join(protos[node.name].input)}]"
        if node.op == "Const":
            line += f", value={_type_name(node.attr('dtype'))}{_shape_text(node.output_shape(0))}"
        yield line
