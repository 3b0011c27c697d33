"""Frozen SSD graphs that end in LiteRT's custom op, or in TensorFlow's own suppression."""

import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import quantize
from tests.oracles import File, normal

v1 = tf.compat.v1
DETECTION = "TFLite_Detection_PostProcess"
IMAGES = normal(24, 4, 4, 3)
ANCHORS = np.random.default_rng(0).uniform(0.3, 0.6, (16, 4)).astype(np.float32)
OPTIONS = {
    "max_detections": 4,
    "max_classes_per_detection": 1,
    "num_classes": 3,
    "nms_score_threshold": 0.75,
    "nms_iou_threshold": 0.5,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def heads(x):
    boxes, logits = (
        tf.reshape(tf.nn.conv2d(x, normal(1, 1, 3, 4, seed=seed), 1, "SAME"), (-1, 16, 4))
        for seed in (1, 2)
    )
    return tf.identity(boxes, "boxes"), tf.sigmoid(logits / 2, "scores")


def attr_values(options):
    fields = {bool: "b", int: "i", float: "f"}
    return {key: v1.AttrValue(**{fields[type(x)]: x}) for key, x in options.items()}


def detector(options=OPTIONS, batch=1):
    with tf.Graph().as_default() as graph:
        heads(v1.placeholder(tf.float32, (batch, 4, 4, 3), "x"))
        tf.constant(ANCHORS, name="anchors")
    graph_def = graph.as_graph_def()
    inputs = ["boxes", "scores", "anchors"]
    graph_def.node.add(name="post", op=DETECTION, input=inputs, attr=attr_values(options))
    return graph_def


def prepared(model, **options):
    return quantize.prepare(model, IMAGES, effort="fast", allow_float=True, **options)


def custom_options(file):
    model = schema.ModelT.InitFromPackedBuf(file.content)
    last = model.subgraphs[0].operators[-1]
    code = model.operatorCodes[last.opcodeIndex].customCode.decode()
    return code, flexbuffers.Loads(bytes(last.customOptions))


class CustomOpTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        {},
        {"max_classes_per_detection": 2},
        {"use_regular_nms": True, "detections_per_class": 2},
    )
    def test_simulation_gives_litert_s_detections(self, **options):
        qmodel = prepared(detector(OPTIONS | options))
        file = File.export(qmodel, allow_inaccurate=False)
        code, written = custom_options(file)
        self.assertEqual(code, DETECTION)
        self.assertContainsSubset((OPTIONS | options).items(), written.items())
        self.assertEqual(
            set(file.ops) - {"RESHAPE"}, {"CONV_2D", "LOGISTIC", "DEQUANTIZE", "CUSTOM"}
        )
        agreeing = 0
        for image in IMAGES[:, None]:
            *expected, count = map(np.asarray, qmodel(image))
            *found, found_count = file(image)
            # LiteRT leaves the rows past the count unset, and orders equal scores its own way.
            rows = int(count[0]) * (OPTIONS | options)["max_classes_per_detection"]
            pairs = ((a[0, :rows], b[0, :rows]) for a, b in zip(expected, found))
            agreeing += count == found_count and all(np.allclose(*p, atol=1e-4) for p in pairs)
        self.assertGreaterEqual(agreeing, 20)

    @pytest.mark.slow
    def test_function_that_stands_for_it_in_a_saved_model(self):
        implements = v1.NameAttrList(name=DETECTION, attr=attr_values(OPTIONS))

        @tf.function(experimental_implements=str(implements))
        def stand_in(boxes, scores, anchors):
            return [tf.constant(0.0) for _ in range(4)]

        module = tf.Module()
        module.detect = tf.function(
            lambda x: stand_in(*heads(x), tf.constant(ANCHORS)),
            input_signature=[tf.TensorSpec((1, 4, 4, 3))],
        )
        tf.saved_model.save(module, self.get_temp_dir(), module.detect)
        found, expected = (File.export(prepared(m)) for m in (self.get_temp_dir(), detector()))
        self.assertEqual(custom_options(found), custom_options(expected))
        self.assertAllEqual(found(IMAGES)[3], expected(IMAGES)[3])

    @pytest.mark.slow
    def test_saved_plan_keeps_it(self):
        qmodel, path = prepared(detector()), pathlib.Path(self.get_temp_dir(), "model.keras")
        qmodel.save(path)
        self.assertEqual(
            File.export(keras.saving.load_model(path)).content, File.export(qmodel).content
        )

    def test_mistakes(self):
        with self.assertRaisesRegex(quantize.UnsupportedError, f"(?s){DETECTION}.*allow_float"):
            quantize.prepare(detector(), IMAGES)
        with self.assertRaisesRegex(quantize.ModelError, "'post'.*'max_classes_per_detection'"):
            prepared(detector({"max_detections": 4}))

    def test_an_open_batch_becomes_one_image(self):
        self.assertEqual(prepared(detector(batch=None)).program.batch_size, 1)


class SuppressionTest(tf.test.TestCase):
    def test_boxes_are_decoded_in_float(self):
        def detect(x):
            encodings, scores = heads(x)
            sizes = tf.exp(encodings[0, :, 2:] / 5) * ANCHORS[:, 2:]
            boxes = tf.concat([ANCHORS[:, :2] - sizes, ANCHORS[:, :2] + sizes], 1)
            kept = tf.image.non_max_suppression(boxes, scores[0, :, 0], 3)
            return tf.gather(boxes, kept), tf.cast(tf.size(kept)[None] + 1, tf.float32)

        qmodel = prepared(tf.function(detect, input_signature=[tf.TensorSpec((1, 4, 4, 3))]))
        self.assertIn("Exp", [node.op for node in qmodel.plan.floats])
        outputs = File.export(qmodel).interpreter().get_output_details()
        self.assertEqual([port["dtype"] for port in outputs], [np.float32] * 2)
