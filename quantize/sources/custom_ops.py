"""Gives a meaning to LiteRT's custom op for SSD detectors, which TensorFlow does not have.

Each use becomes a call to a function that computes the same with TensorFlow's ops. That function
is never inlined: the simulation runs it, and export writes the custom op in its place.
LiteRT's other custom ops, AudioSpectrogram and Mfcc, are TensorFlow's too.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.graph import Graph, GraphDef
from quantize.errors import ModelError
from quantize.ir.program import Program

DETECTION = "TFLite_Detection_PostProcess"


@dataclasses.dataclass(frozen=True)
class _Detection:
    """Decodes boxes against their anchors, and suppresses those that overlap a better one."""

    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False

    def __call__(self, encodings: tf.Tensor, scores: tf.Tensor, anchors: tf.Tensor) -> list[Any]:
        scales = [self.y_scale, self.x_scale, self.h_scale, self.w_scale]
        shifts, logs = tf.split(tf.squeeze(encodings, 0)[:, :4] / scales, 2, 1)
        centres, halves = (
            anchors[:, :2] + shifts * anchors[:, 2:],
            tf.exp(logs) * anchors[:, 2:] / 2,
        )
        boxes = tf.concat([centres - halves, centres + halves], 1)
        scores = tf.squeeze(scores, 0)[:, -self.num_classes :]  # Without the background.
        limits = {
            "iou_threshold": self.nms_iou_threshold,
            # LiteRT keeps a score that equals the threshold, and TensorFlow does not.
            "score_threshold": np.nextafter(self.nms_score_threshold, -1, dtype=np.float32),
        }
        suppress = self._by_class if self.use_regular_nms else self._by_best_class
        *found, count = suppress(boxes, scores, limits)
        rows = self.max_detections * self.max_classes_per_detection
        results = [tf.cast(count, tf.float32)[None]]
        for x, shape in zip(reversed(found), ([1, rows], [1, rows], [1, rows, 4])):
            flat = tf.reshape(tf.cast(x, tf.float32), [-1])
            results.insert(
                0, tf.reshape(tf.pad(flat, [[0, np.prod(shape) - tf.size(flat)]]), shape)
            )
        return list(map(tf.stop_gradient, results))

    def _by_class(self, boxes: tf.Tensor, scores: tf.Tensor, limits: Any) -> list[tf.Tensor]:
        counts = self.detections_per_class, self.max_detections
        boxes, scores, classes, count = tf.image.combined_non_max_suppression(
            boxes[None, :, None], scores[None], *counts, clip_boxes=False, **limits
        )
        return [boxes, classes, scores, count[0]]

    def _by_best_class(self, boxes: tf.Tensor, scores: tf.Tensor, limits: Any) -> list[tf.Tensor]:
        width = min(self.max_classes_per_detection, self.num_classes)
        scores, classes = tf.math.top_k(scores, width)
        kept = tf.image.non_max_suppression(boxes, scores[:, 0], self.max_detections, **limits)
        # Each kept box has a row for each of its best classes.
        spare = [[0, 0], [0, self.max_classes_per_detection - width], [0, 0]]
        found = tf.repeat(boxes[:, None], width, 1), classes[..., None], scores[..., None]
        return [*(tf.pad(tf.gather(x, kept), spare) for x in found), tf.size(kept)]

    def function_def(self) -> Any:
        specs = map(tf.TensorSpec, ([1, None, None], [1, None, None], [None, 4]))
        traced = tf.function(self.__call__, autograph=False).get_concrete_function(*specs)
        function = type(traced.function_def)()
        function.CopyFrom(traced.function_def)
        # TensorFlow keeps functions by name for the whole process.
        function.signature.name = f"{DETECTION}_{zlib.crc32(repr(self).encode()):08x}"
        function.ClearField("attr")
        function.ClearField("arg_attr")
        shapes = [result.shape for result in traced.outputs]
        function.attr[signatures.RESULT_SHAPES].CopyFrom(attributes.encode(shapes))
        implemented = function.attr["_implements"].func
        implemented.name = DETECTION
        for option, value in dataclasses.asdict(self).items():
            implemented.attr[option].CopyFrom(attributes.encode(value))
        return function


def _read_options(node: str, attrs: Mapping[str, Any]) -> _Detection:
    options = {}
    for field in dataclasses.fields(_Detection):
        if field.name in attrs:
            kind = {"int": int, "float": float, "bool": bool}[str(field.type)]
            options[field.name] = value = kind(attributes.decode(attrs[field.name]))
            if kind is int and value < 1:
                raise ModelError(f"Node {node!r} has {field.name}={value}. It must be at least 1.")
        elif field.default is dataclasses.MISSING:
            raise ModelError(f"Node {node!r} ({DETECTION}) needs the attribute {field.name!r}.")
    return _Detection(**options)


def define(graph_def: GraphDef) -> None:
    """Edits a graph in place. It takes toco's bare node, and TF2's function that stands for one."""
    definitions: dict[str, Any] = {}

    def call(node: Any, attrs: Mapping[str, Any]) -> Any:
        if sum(not name.startswith("^") for name in node.input) != 3:
            raise ModelError(
                f"Node {node.name!r} ({DETECTION}) must read boxes, scores and anchors."
            )
        function = _read_options(node.name, attrs).function_def()
        node.op = function.signature.name
        node.ClearField("attr")
        return definitions.setdefault(node.op, function)

    for node in graph_def.node:
        if node.op == DETECTION:
            call(node, node.attr)
    for stand_in in graph_def.library.function:
        implemented = stand_in.attr["_implements"].func if "_implements" in stand_in.attr else None
        if implemented and implemented.name == DETECTION and not signatures.is_opaque(stand_in):
            stand_in.ClearField("node_def")  # Its body only gives zeros.
            arguments = [argument.name for argument in stand_in.signature.input_arg]
            function = call(stand_in.node_def.add(name="detect", input=arguments), implemented.attr)
            for outer, inner in zip(stand_in.signature.output_arg, function.signature.output_arg):
                stand_in.ret[outer.name] = f"detect:{inner.name}:0"
    graph_def.library.function.extend(definitions.values())


def counted_outputs(program: Program) -> dict[int, tuple[int, int]]:
    """Returns the outputs in which LiteRT leaves the rows past the count of detections unset.

    Each maps to the position of the output with that count, and to the rows of one detection.
    """
    functions = {f.signature.name: f for f in program.graph_def.library.function}
    if not any(map(signatures.is_opaque, functions.values())):
        return {}
    values = Graph(program.graph_def, [port.tensor for port in program.outputs]).outputs
    values = [y.node.inputs[y.index] if y.node.op.startswith("Identity") else y for y in values]
    counted = {}
    for position, y in enumerate(values):
        if y.node.op.startswith(DETECTION) and y.index < 3 and y.node.output(3) in values:
            options = functions[y.node.op].attr["_implements"].func.attr
            rows = options["max_classes_per_detection"].i
            counted[position] = values.index(y.node.output(3)), rows
    return counted
