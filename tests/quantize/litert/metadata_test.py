"""Labels and normalization, and what a file keeps of a .tflite source."""

import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import quantize
from quantize.litert import metadata_schema

COLOURS = ["red", "grün", "blue"]
# A Python that has MediaPipe, whose requirements clash with TensorFlow's.
MEDIAPIPE = os.environ.get("MEDIAPIPE_PYTHON") or (
    importlib.util.find_spec("mediapipe") and sys.executable
)
IN_MEDIAPIPE = """
import json, sys, numpy as np, mediapipe as mp
vision, found = mp.tasks.vision, []
for task, path in zip(sys.argv[1::2], sys.argv[2::2]):
    with getattr(vision, task).create_from_model_path(path) as model:
        for colour in np.uint8(np.eye(3) * 200 + 20):
            image = mp.Image(mp.ImageFormat.SRGB, np.tile(colour, (20, 20, 1)))
            if task == "ImageClassifier":
                best = model.classify(image).classifications[0]
            else:
                best = model.detect(image).detections[0]
            found.append(best.categories[0].category_name)
print(json.dumps(found))
"""


def pictures():
    rng = np.random.default_rng(0)
    return np.float32(rng.uniform(-0.8, 0.8, (96, 1, 1, 3)) + rng.uniform(-0.2, 0.2, (96, 8, 8, 3)))


def colour_scores(image):
    return tf.nn.softmax(tf.reduce_mean(image, [1, 2]) @ np.eye(3, dtype="f4") * 3)


def colour_detector(image):
    scores = colour_scores(image)
    best = tf.reduce_max(scores, 1, keepdims=True)
    return {
        "boxes": best[..., None] * np.float32([0.1, 0.1, 0.9, 0.9]),
        "scores": best,
        "classes": tf.cast(tf.argmax(scores, 1, tf.int32), tf.float32)[:, None],
        "count": tf.cast(tf.cast(best[:, 0] > 0, tf.int32), tf.float32),
    }


def entries(path):
    model = flatbuffer_utils.read_model(os.fspath(path))
    return {
        entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata
    }


def described(path):
    return metadata_schema.decode(entries(path)["TFLITE_METADATA"])["subgraphs"][0]


class MetadataTest(tf.test.TestCase, parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.classifier = quantize.prepare(colour_scores, pictures(), effort="fast")

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model.tflite"

    def test_labels_and_normalization_are_stored(self):
        (file := self.folder / "names.txt").write_bytes("\r\n".join(COLOURS).encode("utf-8-sig"))
        report = quantize.export(
            self.classifier, self.path, labels=file, normalization=(127.5, [1, 2, 3])
        )
        with zipfile.ZipFile(self.path) as archive:
            self.assertEqual(archive.read("labels.txt").decode().split(), COLOURS)
        (image,), (scores,) = (described(self.path)[key] for key in ("inputs", "outputs"))
        self.assertAllEqual(image["units"][0]["options"][1]["std"], [1, 2, 3])
        self.assertEqual(scores["files"][0]["name"], "labels.txt")
        self.assertEqual([port.dtype for port in report.inputs + report.outputs], ["float32"] * 2)
        self.assertIn("was calibrated from", str(report))

    def test_a_uint8_input_takes_raw_pixels(self):
        quantize.export(self.classifier, self.path, normalization=(100, 128), input_type="uint8")
        (port,) = Interpreter(os.fspath(self.path)).get_input_details()
        self.assertEqual(port["quantization"], (1 / 128, 100))

    def test_in_mediapipe(self):
        if not MEDIAPIPE:
            self.skipTest("Set MEDIAPIPE_PYTHON to a Python that has MediaPipe.")
        detector, arguments = quantize.prepare(colour_detector, pictures(), effort="fast"), []
        for task, qmodel, dtype in (
            ("ImageClassifier", self.classifier, None),
            ("ImageClassifier", self.classifier, "uint8"),
            ("ObjectDetector", detector, None),
        ):
            arguments += [task, self.folder / f"{task}_{dtype}.tflite"]
            types = {"input_type": dtype, "output_type": dtype}
            quantize.export(
                qmodel, arguments[-1], labels=COLOURS, normalization=(127.5, 127.5), **types
            )
        done = subprocess.run([MEDIAPIPE, "-c", IN_MEDIAPIPE, *arguments], capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        self.assertEqual(json.loads(done.stdout), COLOURS * 3)

    @parameterized.parameters(
        ({"labels": ["a", "b"]}, r"2 names.*\[None, 3\]"),
        ({"labels": ["a", "b\nc", "d"]}, "one line"),
        ({"labels": [0, 1, 2]}, "class names"),
        ({"labels": {"scores": COLOURS}}, "'scores'.*'output_0'"),
        ({"normalization": 127.5}, r"\(mean, std\)"),
        ({"normalization": (0, 0)}, "no std is 0"),
        ({"normalization": ([1, 2], 1)}, "3 of them"),
        ({"normalization": ([1, 2, 3], 1), "input_type": "uint8"}, "raw pixels"),
    )
    def test_mistakes(self, keywords, message):
        with self.assertRaisesRegex(quantize.QuantizeError, message):
            quantize.export(self.classifier, self.path, **keywords)
        self.assertFalse(self.path.exists())

    def float_file(self, *names):
        module, kernel = tf.Module(), np.float32(np.random.default_rng(0).normal(size=(3, 3)))
        module.classify = tf.function(lambda photo: {"scores": colour_scores(photo) @ kernel})
        module.embed = tf.function(lambda photo: {"mean": tf.reduce_mean(photo, [1, 2]) @ kernel})
        spec = tf.TensorSpec((1, 8, 8, 3))
        signatures = {name: getattr(module, name).get_concrete_function(spec) for name in names}
        tf.saved_model.save(module, self.folder / "saved", signatures)
        converter = tf.lite.TFLiteConverter.from_saved_model(
            os.fspath(self.folder / "saved"), names
        )
        (source := self.folder / "float.tflite").write_bytes(converter.convert())
        return source

    def test_a_source_file_s_names_and_metadata_are_kept(self):
        source = self.float_file("classify")
        quantize.export(self.classifier, self.path, labels=COLOURS, normalization=(127, 128))
        model = flatbuffer_utils.read_model(os.fspath(source))
        for name, stored in (
            ("TFLITE_METADATA", entries(self.path)["TFLITE_METADATA"]),
            ("own", b"7"),
        ):
            model.metadata.append(schema.MetadataT(name, len(model.buffers)))
            model.buffers.append(schema.BufferT(np.frombuffer(stored, np.uint8)))
        flatbuffer_utils.write_model(model, os.fspath(source))
        with zipfile.ZipFile(source, "a") as archive:
            archive.writestr("labels.txt", "a\nb\nc\n")

        quantize.prepare(source, pictures(), effort="fast").save(saved := self.folder / "q.keras")
        quantize.export(qmodel := keras.models.load_model(saved), self.path)
        old, new = (Interpreter(os.fspath(path)) for path in (source, self.path))
        self.assertEqual(new.get_signature_list(), old.get_signature_list())
        for details in (Interpreter.get_input_details, Interpreter.get_output_details):
            self.assertEqual(details(new)[0]["name"], details(old)[0]["name"])
        self.assertEqual(entries(self.path)["own"], b"7")
        self.assertNotIn("CONVERSION_METADATA", entries(self.path))
        self.assertEqual(zipfile.Path(self.path, "labels.txt").read_text(), "a\nb\nc\n")
        self.assertGreater(quantize.compare(source, self.path, pictures()).sqnr, 25)

        quantize.export(qmodel, self.path, labels=COLOURS)
        self.assertEqual(zipfile.Path(self.path, "labels.txt").read_text("utf-8").split(), COLOURS)
        self.assertAllEqual(
            described(self.path)["inputs"][0]["units"][0]["options"][1]["mean"], [127]
        )
        with self.assertRaisesRegex(quantize.ExportError, "is the float model"):
            quantize.export(qmodel, source)

    def test_all_signatures_are_kept(self):
        source, x = self.float_file("classify", "embed"), pictures()
        with self.assertRaisesRegex(quantize.ModelError, "dict with samples for each"):
            quantize.prepare(source, x)
        data = {"classify": x, "embed": x}
        quantize.export(quantize.prepare(source, data, effort="fast"), self.path)
        old, new = (Interpreter(os.fspath(path)) for path in (source, self.path))
        self.assertEqual(new.get_signature_list(), old.get_signature_list())
        self.assertGreater(quantize.compare(source, self.path, data, layers=False).sqnr, 25)
        quantize.export(quantize.prepare(source, x, signature="embed", effort="fast"), self.path)
        self.assertEqual([*Interpreter(os.fspath(self.path)).get_signature_list()], ["embed"])
