"""Plans a file whose activations stay float: dynamic range, weight-only, blockwise or float16."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, reachable
from quantize.analysis.channels import weight_users
from quantize.data import Samples
from quantize.ir.expressions import Expr, call
from quantize.ir.ops import Op, QuantSpec, Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.kernels.floats import FLOAT32
from quantize.kernels.island import UNROUNDED
from quantize.passes.compilation import Compilation
from quantize.settings import Settings

DYNAMIC = QuantSpec(8, "dynamic")
FLOAT16 = QuantSpec(16, "float")
# Layers this small stay float32, as in TensorFlow's converter, up to this share of all weights.
SMALL_LAYER = 1024
SMALL_SHARE = 1 / 64
LARGE_TERM = 2**14
_OPEN_SIZE = 64


def blank_samples(program: Program) -> Samples:
    """Stands in for data in passes that read the weights and the samples' shapes, and no more."""
    shapes = (port.shape[program.batch_size != 0 :] for port in program.inputs)
    sizes = ([1, *(_OPEN_SIZE if size is None else size for size in shape)] for shape in shapes)
    return Samples(tuple(np.zeros(size, port.dtype) for size, port in zip(sizes, program.inputs)))


def plan_weights(c: Compilation) -> Plan:
    """Returns a plan with no ranges, in which each layer says how its weights are stored."""
    graph = _unrounded(c)
    users = weight_users(graph)
    shapes = {weights: tuple(c.evaluate.once(weights).shape) for weights in users}
    terms = {op: op.expressions[0] for op in graph.ops if _has_term(op)}
    small, learned = _small(shapes), _learned(c.program, [*users, *terms.values()])
    made = {tensor.name for tensor in graph.tensors}
    layers = {
        op: [op.replace(weights=FLOAT16)]
        for op, term in terms.items()
        if term in learned and made.isdisjoint(term.tensors()) and _is_table(c.evaluate.once(term))
    }
    for weights, ops in users.items():
        specs = [_weight_spec(op, shapes[weights], c.settings, weights in small) for op in ops]
        specs = specs if weights in learned else [FLOAT32]
        # Tied weights are stored once, in the finest form that any of their layers needs.
        spec = max(specs, key=lambda spec: (spec.bits, spec.block_size is None, spec.per_channel))
        layers.update({op: [_layer(op, spec, shapes[weights], c.settings)] for op in ops})
    c.bounds = np.zeros((0, 2), np.float32)
    return graph.replaced(layers)


def _unrounded(c: Compilation) -> Plan:
    """Returns the graph with every real tensor in float, so that its islands need no edges."""
    graph = c.graph
    names = {t: dataclasses.replace(t, dtype=UNROUNDED) for t in graph.tensors if t.is_floating}
    ops = []
    for op in graph.ops:
        if op.kernel in ("TO_FLOAT", "FROM_FLOAT"):
            names[op.outputs[0]] = names[op.tensors[0]]
        else:
            ops.append(op.renamed(names).replace(activations=FLOAT32))

    def renamed(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(names.get(tensor, tensor) for tensor in tensors)

    fields = {field.name: getattr(graph, field.name) for field in dataclasses.fields(graph)}
    fields.update(ops=tuple(ops), inputs=renamed(graph.inputs), outputs=renamed(graph.outputs))
    return Plan(**fields, settings=c.settings, ranges=(), range_numbers={})


def _learned(program: Program, weights: Iterable[Expr]) -> set[Expr]:
    """Leaves out a norm's scales, and fixed tables and filters: they have no slack to give."""
    graph = Graph(program.graph_def)
    variables = (graph.value(variable.tensor).node for variable in program.variables)
    derived = {node.name for node in reachable(variables, lambda node: node.consumers)}
    names = {w: {name.partition(":")[0] for name in w.tensors()} for w in weights}
    return {w for w in names if w.op != "broadcast" and not derived.isdisjoint(names[w])}


def _has_term(op: Op) -> bool:
    return op.kernel == "ADD" and len(op.expressions) == 1 and op.outputs[0].is_floating


def _is_table(term: tf.Tensor) -> bool:
    """Says whether a learned term, such as a table of positions, should be stored as float16."""
    return np.size(term) >= LARGE_TERM and 2.0**-8 < np.abs(term).max() < 2.0**12


def _small(shapes: dict[Expr, tuple[int, ...]]) -> set[Expr]:
    sizes = {weights: math.prod(shape) for weights, shape in shapes.items()}
    order = sorted((w for w in sizes if sizes[w] < SMALL_LAYER), key=sizes.__getitem__)
    totals, limit = np.cumsum([sizes[w] for w in order]), SMALL_SHARE * sum(sizes.values())
    return {weights for weights, total in zip(order, totals) if total <= limit}


def _is_matrix(op: Op, shape: Sequence[int]) -> bool:
    """Says whether a layer's weights are a matrix that acts on the last axis."""
    if op.kernel != "CONV_2D":
        return len(shape) == 2
    return (*shape[:2], op.attrs["stride_h"], op.attrs["stride_w"], op.attrs["groups"]) == (1,) * 5


def _weight_spec(op: Op, shape: Sequence[int], settings: Settings, is_small: bool) -> QuantSpec:
    rule = settings.rule_for(*op.nodes)
    bits = rule.weight_bits or settings.weight_bits
    if bits == 16:
        return FLOAT16
    if is_small and not rule.weight_bits:
        return FLOAT32
    inputs, block_size = math.prod(shape[:-1]), rule.block_size or settings.block_size
    # The other kernels take no packed weights, and a table's rows must start on a byte.
    is_table = op.kernel == "EMBEDDING_LOOKUP"
    is_packable = op.kernel in ("CONV_2D", "FULLY_CONNECTED") or (is_table and inputs % 2 == 0)
    if bits <= 4 and (not is_packable or op.attrs.get("groups", 1) > 1):
        bits = 8
    if block_size and bits <= 4 and _is_matrix(op, shape) and inputs % block_size == 0:
        return QuantSpec(bits, per_channel=True, block_size=block_size)
    per_channel = settings.per_channel if rule.per_channel is None else rule.per_channel
    return QuantSpec(bits, per_channel=per_channel)


def _layer(op: Op, weights: QuantSpec, shape: Sequence[int], settings: Settings) -> Op:
    mode = settings.rule_for(*op.nodes).activation_bits or settings.activation_bits
    # XNNPACK has no dynamic depthwise kernel, and its float one is four times as fast as LiteRT's.
    has_kernel = op.kernel in ("FULLY_CONNECTED", "CONV_2D", "TRANSPOSE_CONV")
    is_dynamic = mode == "dynamic" and weights.mode == "static" and has_kernel
    is_dynamic = is_dynamic and op.attrs.get("groups", 1) == 1
    if op.kernel == "CONV_2D" and _is_matrix(op, shape) and (is_dynamic or weights.block_size):
        # As a dense layer it has a scale for each pixel in every runtime, and can have blocks.
        x, filters, bias = op.inputs
        inputs = (x, call("reshape", filters, shape[2:]), bias)
        op = op.replace(kernel="FULLY_CONNECTED", inputs=inputs, attrs={"keep_num_dims": True})
    return op.replace(weights=weights, activations=DYNAMIC if is_dynamic else FLOAT32)
