"""Replaces float ops by TensorFlow's quint8 ops. These are not LiteRT's: see `quantize`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import affine, editing, shapes, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.registry import Context, register
from graph_transforms.transforms import convolutions, structure

Range = tuple[float, float]
Triple = list[Value]  # Eight-bit data, and the floats that its ends stand for.


@dataclasses.dataclass(frozen=True)
class _Form:
    """The eight-bit form of an op, which takes `count` float inputs, then the rest."""

    op: str
    count: int
    input_types: tuple[str, ...]
    copied: tuple[str, ...] = ()
    wide_type: str | None = None  # The attribute for its 32-bit result, if it has one.


_POOLING = ("ksize", "strides", "padding")
_ADD = _Form("QuantizedAdd", 2, ("T1", "T2"), wide_type="Toutput")
_CONCAT = _Form("QuantizedConcat", 0, ("T",), ("N",))
_FORMS = {
    "Add": _ADD,
    "AddV2": _ADD,
    "AvgPool": _Form("QuantizedAvgPool", 1, ("T",), _POOLING),
    "BiasAdd": _Form("QuantizedBiasAdd", 2, ("T1", "T2"), wide_type="out_type"),
    "Concat": _CONCAT,
    "ConcatV2": _CONCAT,
    "Conv2D": _Form(
        "QuantizedConv2D", 2, ("Tinput", "Tfilter"), ("strides", "padding"), "out_type"
    ),
    "MatMul": _Form("QuantizedMatMul", 2, ("T1", "T2"), ("transpose_a", "transpose_b"), "Toutput"),
    "MaxPool": _Form("QuantizedMaxPool", 1, ("T",), _POOLING),
    "Mul": _Form("QuantizedMul", 2, ("T1", "T2"), wide_type="Toutput"),
    "Relu": _Form("QuantizedRelu", 1, ("Tinput",)),
    "Relu6": _Form("QuantizedRelu6", 1, ("Tinput",)),
    "Reshape": _Form("QuantizedReshape", 1, ("T",), ("Tshape",)),
    "ResizeBilinear": _Form(
        "QuantizedResizeBilinear", 1, ("T",), ("align_corners", "half_pixel_centers")
    ),
}
_FAKE_QUANTS = ("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxArgs")
_LIMITS = ("Minimum", "Maximum")
_LEAST_MAX = 1e-6  # The kernels refuse a range whose ends are equal.
# Clamping to a range that holds zero gives the same before these ops as after them.
_KEEP_RANGE = ("QuantizedRelu", "QuantizedRelu6", "QuantizedMaxPool", "QuantizedReshape")


def _may_be_empty(value: Value) -> bool:
    return not shapes.element_count(value.shape)


def _broadcasts_simply(node: Node) -> bool:
    """The kernels handle a scalar, or an operand that matches the other's last axes."""
    first, second = (value.shape for value in node.inputs)
    if 1 in (shapes.element_count(first), shapes.element_count(second)):
        return True
    if first is None or second is None:
        return True
    short, long = sorted((first, second), key=len)
    while short and short[0] == 1 and len(short) > 1:
        short = short[1:]
    return short == long[len(long) - len(short) :]


def _obstacle(node: Node) -> str | None:
    if node.attr("data_format", "NHWC") != "NHWC" or node.attr("padding", "") == "EXPLICIT":
        return "the eight-bit op has no NCHW layout or explicit padding"
    if node.op == "Conv2D":
        depths = (node.inputs[0].shape or [None])[-1], (node.inputs[1].shape or [None] * 2)[-2]
        is_grouped = None not in depths and depths[0] != depths[1]
        is_square = len(set(node.attr("strides")[1:3])) == 1
        if is_grouped or not is_square or not convolutions.is_plain_convolution(node):
            return "the eight-bit op has no groups, dilation or unequal strides"
    if node.op in ("Add", "AddV2", "Mul") and not _broadcasts_simply(node):
        return "the eight-bit op cannot broadcast these shapes"
    if node.op == "ConcatV2":
        axis = node.inputs[-1].constant
        if axis is None or (axis < 0 and not node.output().shape):
            return "its axis is not known"
    return None


class _Quantizer:
    def __init__(self, graph: Graph, fallback: Range | None) -> None:
        self.graph = graph
        self.fallback = fallback
        self.has_loops = signatures.has_loops(graph)
        self.outside_loops = set(graph).difference(signatures.guarded_nodes(graph))
        self.triples: dict[Value, Triple] = {}

    def constant(self, name: str, array: Any, anchor: Value) -> Value:
        # Waiting for an op whose result is fed would make it run all the same.
        waits = self.has_loops and anchor.node not in self.outside_loops
        return editing.constant_beside(
            self.graph, name, np.asarray(array), anchor if waits else None
        )

    def ends(self, stem: str, ends: Range, anchor: Value) -> list[Value]:
        return [
            self.constant(stem + key, np.float32(end), anchor)
            for key, end in zip(("min", "max"), ends)
        ]

    def add(self, op: str, name: str, inputs: Sequence[Value], /, **attrs: Any) -> Triple:
        node = self.graph.add(op, name, inputs, **attrs)
        return [node.output(port) for port in range(3)]

    def limited(self, op: str, end: Value, limit: Value) -> Value:
        return self.graph.add(op, f"{end.node.name}/limited", [end, limit], T=tf.float32).output()

    def quantize(self, stem: str, value: Value, ends: Sequence[Value]) -> Triple:
        return self.add(
            "QuantizeV2", f"{stem}/quantize", [value, *ends], T=tf.quint8, mode="MIN_FIRST"
        )

    def eight_bit(self, value: Value, reader: Node) -> Triple:
        """Returns a float value in eight bits, with no round trip if it came from there."""
        source = value.node
        while source.op == "Identity" and not source.control_inputs:
            source = source.inputs[0].node
        if _is_dequantize(source):
            reader.add_control_inputs(source.control_inputs)
            return list(source.inputs)
        if value not in self.triples:
            graph, stem = self.graph, f"{reader.name}_eightbit/{value.node.name}"
            flat_shape = self.constant(f"{stem}/reshape_dims", np.array([-1], np.int32), value)
            axes = self.constant(f"{stem}/reduction_dims", np.array([0], np.int32), value)
            flat = graph.add("Reshape", f"{stem}/reshape", [value, flat_shape], T=tf.float32)
            ends = [
                graph.add(op, f"{stem}/{op.lower()}", [flat.output(), axes], T=tf.float32).output()
                for op in ("Min", "Max")
            ]
            if _may_be_empty(value):  # Its extremes are then infinite. A range holds zero anyway.
                zero = self.constant(f"{stem}/zero", np.float32(0), value)
                ends = [self.limited(op, end, zero) for op, end in zip(_LIMITS, ends)]
            self.triples[value] = self.quantize(stem, value, ends)
        return self.triples[value]

    def dequantize(self, node: Node, triple: Triple) -> None:
        producers = node.producers
        node.become("Dequantize", triple, T=tf.quint8, mode="MIN_FIRST")
        self.graph.discard(producers)

    def concat_inputs(self, node: Node) -> list[Value]:
        if node.op == "Concat":
            axis, *values = node.inputs
        else:
            *values, given = node.inputs
            index = np.asarray(given.constant).item()
            index += len(node.output().shape or ()) if index < 0 else 0
            axis = editing.derived_constant(
                self.graph, f"{node.name}/axis", np.array(index, np.int32), [given]
            )
        triples = [self.eight_bit(value, node) for value in values]
        return [axis, *(triple[part] for part in range(3) for triple in triples)]

    def convert(self, node: Node) -> None:
        form, name = _FORMS[node.op], f"{node.name}/eightbit"
        if form is _CONCAT:
            inputs = self.concat_inputs(node)
        else:
            triples = [self.eight_bit(value, node) for value in node.inputs[: form.count]]
            ends = [end for triple in triples for end in triple[1:]]
            inputs = [*(triple[0] for triple in triples), *node.inputs[form.count :], *ends]
        attrs = {key: node.attr(key) for key in form.copied}
        attrs |= dict.fromkeys(form.input_types, tf.quint8)
        if form.wide_type:
            attrs[form.wide_type] = tf.qint32
        result = self.add(form.op, name, inputs, **attrs)
        result[0].node.set_control_inputs(node.control_inputs)
        node.set_control_inputs(())
        if form.wide_type:
            if self.fallback:
                ends = self.ends(f"{name}/fallback_", self.fallback, result[0])
            else:
                ends = self.add(
                    "RequantizationRange", f"{name}/requant_range", result, Tinput=tf.qint32
                )[:2]
                if _may_be_empty(node.output()):
                    least = self.constant(f"{name}/least_max", np.float32(_LEAST_MAX), result[0])
                    ends[1] = self.limited("Maximum", ends[1], least)
            types = {"Tinput": tf.qint32, "out_type": tf.quint8}
            result = self.add("Requantize", f"{name}/requantize", [*result, *ends], **types)
        self.dequantize(node, result)

    def use_trained_range(self, node: Node) -> None:
        """Makes a fake-quant op real: by the Requantize before it, if that serves it alone."""
        x = node.inputs[0]
        given = [v.constant for v in node.inputs[1:]] or [node.attr("min"), node.attr("max")]
        if any(end is None for end in given) or node.attr("num_bits") != 8:
            return
        low, high = (np.asarray(end).item() for end in given)
        if node.attr("narrow_range"):  # 255 levels: the one below them goes unused.
            if x.constant is None or x.constant.min() < low:
                return
            low -= (high - low) / 254
        if not low <= 0 <= high or low == high:
            return
        step = (high - low) / 255
        low = round(low / step) * step
        nudged = low, low + 255 * step
        if (requantize := _private_requantize(x)) is None:
            triple = self.quantize(node.name, x, self.ends(f"{node.name}/", nudged, x))
        else:
            old, wide = requantize.producers, requantize.inputs[:3]
            requantize.set_inputs([*wide, *self.ends(f"{node.name}/", nudged, wide[0])])
            self.graph.discard(old)
            triple = list(x.node.inputs)
        self.dequantize(node, triple)

    def take_bytes(self, placeholder: Node, ends: Range) -> None:
        value, stem = placeholder.output(), f"{placeholder.name}_eightbit/"
        uses = [use for use in value.uses if use.node is not self.graph.sink]
        placeholder.set_attr("dtype", tf.quint8)
        decoder = self.graph.add("Dequantize", f"{stem}dequantize")
        decoder.specs = placeholder.specs
        self.dequantize(decoder, [value, *self.ends(stem, ends, value)])
        value.replace_uses(decoder.output(), uses)


def _is_dequantize(node: Node) -> bool:
    if node.op != "Dequantize" or node.attr("axis") != -1:
        return False
    return node.attr("T") == tf.quint8 and node.attr("mode") == "MIN_FIRST"


def _private_requantize(x: Value) -> Node | None:
    if not _is_dequantize(x.node) or affine.sole_reader(x) is None:
        return None
    data = x.node.inputs[0]
    while affine.sole_reader(data) and data.node.op in _KEEP_RANGE:
        data = data.node.inputs[0]
    return data.node if affine.sole_reader(data) and data.node.op == "Requantize" else None


def _range(name: str, low: float | None, high: float | None) -> Range | None:
    if low is None and high is None:
        return None
    if low is None or high is None or low >= high:
        raise GraphError(f"Give both {name}_min and a greater {name}_max, or neither.")
    return low, high


@register(hides_inputs=True)
def quantize_nodes(
    graph: Graph,
    context: Context,
    input_min: float | None = None,
    input_max: float | None = None,
    fallback_min: float | None = None,
    fallback_max: float | None = None,
    ignore_op: Sequence[str] = (),
) -> None:
    """Replaces each float op that has a quint8 form by it, with conversions where needed."""
    input_range = _range("input", input_min, input_max)
    quantizer = _Quantizer(graph, _range("fallback", fallback_min, fallback_max))
    shapes.infer_where_possible(graph)
    structure.clear_recorded_shapes(graph)
    # The ops that measure a range for an earlier run of this transform must stay float.
    ends = (end.node for node in graph if node.op == "QuantizeV2" for end in node.inputs[1:])
    extremes = (end.inputs[0].node if end.op in _LIMITS else end for end in ends)
    measuring = {end.inputs[0].node for end in extremes if end.op in ("Min", "Max")}
    for node in graph.sorted_nodes():
        if node.op in ignore_op or node in measuring or node not in graph:
            continue
        if node.op == "Placeholder" and input_range and node.attr("dtype") == tf.float32:
            quantizer.take_bytes(node, input_range)
        elif node.op in _FAKE_QUANTS:
            quantizer.use_trained_range(node)
        elif node.op in _FORMS and node.attr("T") == tf.float32:
            if obstacle := _obstacle(node):
                context.note(f"left {node.name} in float: {obstacle}")
            else:
                quantizer.convert(node)
