"""The file's interface, its format, and how it reaches the disk."""

import functools
import hashlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert import schema_py_generated as schema

import quantize
from quantize.litert import flatbuffer
from tests.oracles import File, normal, sqnr

L = keras.layers
X = normal(16, 4)
W = normal(4, 4, seed=1)


def prepare(model, data, **options):
    return quantize.prepare(model, data, effort="fast", **options)


def traced(function, **specs):
    signature = [tf.TensorSpec(*spec, name=name) for name, spec in specs.items()]
    return tf.function(function, input_signature=signature, autograph=False)


@functools.cache
def two_heads():
    keras.utils.set_random_seed(0)
    x = keras.Input((4,), name="x")
    model = keras.Model(x, [L.Dense(3, name="zebra")(x), L.Dense(2, name="ant")(x)])
    return model, prepare(model, X)


def digest():
    """Exports a model with shared ranges, an island and an open size."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 4), name="x")
    joined = L.Concatenate(name="join")([L.GRU(2, name="gru")(x), L.Flatten(name="flat")(x)])
    model = keras.Model(x, L.Dense(2, "tanh", name="head")(joined), name="net")
    qmodel = prepare(model, normal(8, 3, 4), rules={"head": "float"})
    return hashlib.sha256(File.export(qmodel, batch_size=None).content).hexdigest()


class InterfaceTest(tf.test.TestCase, parameterized.TestCase):
    def test_outputs_keep_their_order_and_names(self):
        model, qmodel = two_heads()
        file = File.export(qmodel, input_type="float32", output_type="float32")
        interpreter = file.interpreter()
        self.assertEqual([d["name"] for d in interpreter.get_output_details()], ["zebra", "ant"])
        results = interpreter.get_signature_runner("serving_default")(x=X[:1])
        self.assertAllClose([results["zebra"], results["ant"]], model(X[:1]), atol=0.05)

    @parameterized.parameters("float32", "int8", "uint8", np.uint8, tf.float32)
    def test_every_type_gives_the_same_values(self, dtype):
        _, qmodel = two_heads()
        file = File.export(qmodel, input_type=dtype, output_type=dtype)
        interpreter = file.interpreter()
        for detail in interpreter.get_input_details() + interpreter.get_output_details():
            self.assertEqual(detail["dtype"], tf.as_dtype(dtype).as_numpy_dtype)
        self.assertAllClose(file(X), File.export(qmodel)(X))

    def test_types_by_name(self):
        report = File.export(two_heads()[1], output_type={"ant": "float32"}).report
        self.assertEqual([port.dtype for port in report.outputs], ["int8", "float32"])

    @parameterized.parameters(
        ({"input_type": "flaot32"}, "flaot32.*float32"),
        ({"output_type": {"zebar": "int8"}}, "zebar.*zebra"),
        ({"output_type": "int16"}, "simulated as int8"),
        ({"batch_size": 0}, "positive integer"),
        ({"input_shapes": (4,)}, r"\(None, 4\).*\(4,\)"),
        ({"input_shapes": "1,4"}, "must be a shape"),
        ({"input_shapes": [(1, 4), (1, 4)]}, "2 shapes for 1 inputs"),
    )
    def test_mistakes_are_named(self, options, message):
        with self.assertRaisesRegex(quantize.QuantizeError, message):
            File.export(two_heads()[1], **options)

    @parameterized.parameters(None, "float32")
    def test_unusual_ends(self, dtype):
        def function(x, unused):
            y = tf.matmul(x, W)
            constants = {"table": tf.constant(W), "width": tf.shape(x)[1], "ones": tf.ones_like(x)}
            return {"x": x, "y": y, "größe": y, "peak": tf.reduce_max(y), **constants}

        model = traced(function, x=[(None, 4)], unused=[(None, 4)])
        file = File.export(prepare(model, [X, X]), input_type=dtype, output_type=dtype)
        expected = function(X[:1], None)
        self.assertEqual([port.name for port in file.report.inputs], ["x", "unused"])
        signature = file.interpreter().get_signature_list()["serving_default"]
        self.assertCountEqual(signature["outputs"], expected)
        self.assertLen({*file.graph.inputs, *file.graph.outputs}, 2 + len(expected))
        for port, actual in zip(file.report.outputs, file(X[:1], X[:1])):
            self.assertEqual(port.shape, tuple(expected[port.name].shape))
            self.assertAllClose(actual.reshape(port.shape), expected[port.name], atol=0.08)

    def test_ids_that_are_declared_float_become_integers(self):
        keras.utils.set_random_seed(0)
        layers = [L.Embedding(9, 4, mask_zero=True), L.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((3,)), *layers])
        ids = np.float32([[1, 8, 0], [5, 0, 0], [2, 3, 4]])
        file = File.export(prepare(model, ids), input_type="float32")
        self.assertEqual(file.report.inputs[0].dtype, "int32")
        self.assertGreater(sqnr(model(ids), file(ids)), 25)

    def test_state_goes_out_and_comes_back_on_one_scale(self):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1, 4), batch_size=1), L.GRU(3, stateful=True)])
        file = File.export(prepare(model, X[:, None]), input_type="float32", output_type="float32")
        (x, state), (y, following) = file.report.inputs, file.report.outputs
        self.assertEqual(following, type(state)(**{**vars(state), "name": f"{state.name}_next"}))
        step = file.interpreter().get_signature_runner()
        codes = np.full(state.shape, state.zero_point, state.dtype)
        for sample in X[:6, None, None]:
            results = step(**{x.name: sample, state.name: codes})
            codes = results[following.name]
            self.assertAllClose(results[y.name], model(sample), atol=0.04)


class FormatTest(tf.test.TestCase):
    def test_buffers_are_aligned(self):
        content = File.export(two_heads()[1]).content
        model, start = schema.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
        buffers = [model.Buffers(i).DataAsNumpy() for i in range(1, model.BuffersLength())]
        self.assertEqual({(data.ctypes.data - start) % 16 for data in buffers}, {0})

    def test_shared_weights_are_stored_once(self):
        tower = keras.Sequential([keras.Input((5, 8)), L.LSTM(16)])
        inputs = [keras.Input((5, 8)), keras.Input((5, 8))]
        model = keras.Model(inputs, L.Subtract()(list(map(tower, inputs))))
        file = File.export(prepare(model, [normal(8, 5, 8), normal(8, 5, 8, seed=1) * 3]))
        dense = [
            op for op, code in zip(file.graph.operators, file.ops) if code == "FULLY_CONNECTED"
        ]
        buffers = {file.graph.tensors[op.inputs[1]].buffer for op in dense}
        self.assertEqual(sum(file.model.buffers[i].data.size for i in buffers), (8 + 16) * 64)

    def test_op_versions_are_the_converters(self):
        x = keras.Input((8, 8, 3), batch_size=1)
        y = L.DepthwiseConv2D(3, padding="same")(L.Conv2D(4, 3, padding="same")(x))
        y = L.Concatenate()([L.MaxPooling2D()(y), L.AveragePooling2D(2)(y)])
        y = L.Conv2DTranspose(4, 2, 2, bias_initializer="ones")(
            L.Add()([y, L.Activation("sigmoid")(y)])
        )
        y = L.UpSampling2D(interpolation="bilinear")(L.ZeroPadding2D()(L.LeakyReLU()(y)))
        y = L.GlobalAveragePooling2D()(L.Activation("tanh")(L.Permute((2, 1, 3))(y)))
        model, data = keras.Model(x, L.Softmax()(y)), normal(4, 8, 8, 3)
        function = tf.function(model).get_concrete_function(tf.TensorSpec(x.shape))
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([sample[None]] for sample in data)
        theirs = File(converter.convert()).versions
        ours = File.export(
            prepare(model, data), input_type="float32", output_type="float32"
        ).versions
        common = sorted(ours.keys() & theirs.keys())
        self.assertGreater(len(common), 14)
        self.assertEqual({op: ours[op] for op in common}, {op: theirs[op] for op in common})

    def test_another_process_writes_the_same_bytes(self):
        script = "from tests.quantize.litert.export_test import digest; print(digest())"
        other = subprocess.run(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": "7"},
            cwd=pathlib.Path(__file__).parents[3],
            capture_output=True,
            check=True,
            text=True,
        )
        keras.backend.clear_session()
        self.assertEqual(other.stdout.strip(), digest())


class CheckTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model.tflite"
        self.path.write_bytes(b"earlier")

    def assert_untouched(self):
        self.assertEqual(list(self.folder.iterdir()), [self.path])
        self.assertEqual(self.path.read_bytes(), b"earlier")

    @parameterized.parameters(
        ({}, "int8", "levels from the simulation"),
        ({"zebra": "float"}, "float32", "do not give what they give in TensorFlow"),
    )
    def test_catches_wrong_weights(self, rules, dtype, message):
        qmodel, encode = prepare(two_heads()[0], X, rules=rules), flatbuffer.encode

        def corrupt(graph, *rest):
            for weights in (x for x in graph.tensors if (x.dtype, x.shape) == (dtype, (3, 4))):
                weights.data = np.roll(weights.data, 4)
            return encode(graph, *rest)

        self.enter_context(mock.patch.object(flatbuffer, "encode", corrupt))
        with self.assertRaisesRegex(quantize.ExportError, message):
            quantize.export(qmodel, self.path)
        self.assert_untouched()

    def test_needs_no_examples(self):
        def function(ids, mask, parts):
            rows = tf.gather(W[:1], ids // parts)
            return tf.where(mask[..., None], rows, 0.0)

        specs = {
            "ids": [(None, 3), "int32"],
            "mask": [(None, 3), "bool"],
            "parts": [(None, 3), "int32"],
        }
        data = [np.ones((4, 3), "int32"), X[:4, :3] > 0, np.full((4, 3), 2, "int32")]
        qmodel = prepare(traced(function, **specs), data)
        expected, qmodel.examples = File.export(qmodel).content, None
        file = File.export(qmodel)
        self.assertEqual(file.content, expected)
        self.assertGreater(sqnr(function(*data), file(*data)), 30)

    def test_refuses_a_diverged_model(self):
        qmodel = prepare(two_heads()[0], X)
        qmodel.parameters[0].assign(qmodel.parameters[0] * np.nan)
        with self.assertRaisesRegex(quantize.ExportError, "diverged"):
            quantize.export(qmodel, self.path)
        self.assert_untouched()

    @parameterized.parameters([OSError(28, "No space left on device")], [KeyboardInterrupt()])
    def test_an_earlier_file_survives_a_failed_write(self, error):
        qmodel = two_heads()[1]
        with mock.patch.object(os, "fsync", side_effect=error), self.assertRaises(type(error)):
            quantize.export(qmodel, self.path)
        self.assert_untouched()

    def test_a_source_model_is_never_replaced(self):
        model, qmodel = two_heads()[:2]
        model.save(path := self.folder / "source.keras")
        saved = path.read_bytes()
        with self.assertRaisesRegex(quantize.ExportError, "source.keras holds a model"):
            quantize.export(qmodel, path)
        self.assertEqual(path.read_bytes(), saved)

    def test_a_bad_path_is_refused_before_the_model_is_looked_at(self):
        for path, error, message in (
            (self.folder, quantize.ExportError, "is a folder"),
            (f"{self.folder}/new/", quantize.ExportError, "is a folder"),
            (self.folder / "no" / "model.tflite", FileNotFoundError, "does not exist"),
        ):
            with self.assertRaisesRegex(error, message):
                quantize.export(None, path)
        with self.assertRaisesRegex(quantize.ExportError, "own path"):
            quantize.export(None, self.path, c_array=self.path)
        denied = mock.patch.object(os, "access", return_value=False)  # Root may write anywhere.
        with denied, self.assertRaisesRegex(quantize.ExportError, "read-only"):
            quantize.export(None, self.path)
        self.assert_untouched()


@unittest.skipUnless(shutil.which("gcc") and shutil.which("g++"), "needs gcc and g++")
class CArrayTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        ("model.cc", "model_tflite", "g++", "c++11"),
        ("2 fast; é.c", "model_2_fast_tflite", "gcc", "c11"),
        ("int.h", "int_tflite", "gcc", "c11"),
        ("模型.h", "model_tflite", "g++", "c++17"),
    )
    def test_compiles_to_the_file(self, name, array, compiler, standard):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        text = '"}; */ ??/\\\n#error é'
        qmodel = prepare(traced(lambda x: {text: tf.matmul(x, W)}, x=[(None, 4)]), X)
        report = quantize.export(qmodel, folder / "model.tflite", c_array=folder / name)
        beside = (folder / name).read_bytes()
        quantize.export(qmodel, folder / name)
        self.assertEqual((folder / name).read_bytes(), beside)
        (folder / "main.c").write_text(
            f'#include <stdio.h>\n#include "{name}"\nint main(void) {{'
            f'printf("%d %.9g %d|%s|", (int)((size_t){array} % 16), {array}_input_scales[0],'
            f"{array}_output_zero_points[0], {array}_output_names[0]);"
            f"fwrite({array}, 1, {array}_len, stdout); return 0; }}",
            "utf-8",
        )
        flags = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", "-pedantic"]
        subprocess.run([compiler, *flags, "main.c", "-o", "main"], cwd=folder, check=True)
        numbers, label, content = subprocess.check_output([folder / "main"]).split(b"|", 2)
        expected = [0, report.inputs[0].scale, report.outputs[0].zero_point]
        self.assertAllEqual(np.float32(numbers.decode().split()), np.float32(expected))
        self.assertEqual(label.decode(), report.outputs[0].name)
        self.assertEqual(content, (folder / "model.tflite").read_bytes())
