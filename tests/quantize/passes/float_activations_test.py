"""Dynamic-range, weight-only, blockwise and float16 files, judged in LiteRT against TensorFlow."""

import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from tests.oracles import File, normal, sqnr

DYNAMIC = {"activation_bits": "dynamic"}
WEIGHT_ONLY = {"activation_bits": "float"}
BLOCKS = {"weight_bits": 4, "block_size": 32}


def chain(shape, *parts, dtype="float32"):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts])


def convolutional():
    return chain(
        (6, 6, 4),
        layers.Conv2D(32, 3, activation="relu", name="wide"),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.Conv2D(32, 1, activation="gelu", name="pointwise"),
        layers.Conv2DTranspose(8, 2, 2),
        layers.Flatten(),
        layers.Dense(8, name="head"),
    ), normal(40, 6, 6, 4)


def textual():
    parts = layers.Embedding(50, 64), layers.LayerNormalization(), layers.Dense(32, name="head")
    ids = np.random.default_rng(0).integers(50, size=(40, 6), dtype=np.int32)
    return chain((6,), *parts, dtype="int32"), ids


class Tied(layers.Layer):
    """As in GPT-2, a few channels in front of the output layer are far larger than the rest."""

    def build(self, shape):
        self.table = self.add_weight((512, 64))

    def call(self, ids):
        sizes = np.where(np.arange(64) % 32, 1, 30).astype("f4")
        return tf.matmul(tf.gather(self.table, ids) * sizes, self.table, transpose_b=True)


def weight_types(file):
    """Returns the types of the stored tensors with two or more axes."""
    return {
        kind
        for kind, tensor in zip(file.types, file.graph.tensors)
        if tensor.buffer and len(tensor.shape) > 1 and np.prod(tensor.shape) > 64
    }


class SchemesTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("dynamic_images", convolutional, DYNAMIC, {"INT8"}, 33),
        ("dynamic_text", textual, DYNAMIC, {"INT8"}, 38),
        ("weight_only", convolutional, WEIGHT_ONLY, {"INT8"}, 38),
        ("float16_images", convolutional, WEIGHT_ONLY | {"weight_bits": 16}, {"FLOAT16"}, 60),
        ("float16_text", textual, WEIGHT_ONLY | {"weight_bits": 16}, {"FLOAT16"}, 60),
        (
            "blocks_images",
            convolutional,
            DYNAMIC | BLOCKS,
            {"INT4", "INT8", "FLOAT16"},
            15,
        ),
        ("blocks_text", textual, DYNAMIC | BLOCKS, {"INT4", "FLOAT16"}, 18),
        ("weight_only_blocks", textual, WEIGHT_ONLY | BLOCKS, {"INT4", "FLOAT16"}, 18),
        ("four_bits", textual, DYNAMIC | {"weight_bits": 4}, {"INT4"}, 18),
        ("two_bits", textual, DYNAMIC | {"weight_bits": 2}, {"INT2"}, 1),
    )
    def test_file_is_near_float_and_equals_the_simulation(self, make, options, types, least):
        model, x = make()
        qmodel = quantize.prepare(model, None, **options)
        file = File.export(qmodel)
        (y,) = file(x)
        self.assertEqual(weight_types(file), types)
        self.assertGreater(sqnr(model(x), y), least)
        self.assertGreater(sqnr(qmodel(x), y), 45)
        self.assertNotIn("fully integer", str(file.report))
        self.assertAllClose(quantize.inspect(model, **options).bytes, len(file.content), rtol=0.25)

    def test_rules_choose_each_layers_form(self):
        model, x = convolutional()
        rules = [
            quantize.Rule("head", weight_bits=4, block_size=64),
            quantize.Rule("pointwise", weight_bits=16),
            quantize.Rule("wide", activation_bits="float"),
        ]
        file = File.export(quantize.prepare(model, x, rules=rules, **DYNAMIC))
        details = [t.quantization.details for t in file.graph.tensors if t.quantization]
        self.assertEqual([d.blockSize for d in details if d], [64])
        self.assertContainsSubset({"FLOAT16", "INT8", "INT4"}, weight_types(file))
        self.assertGreater(sqnr(model(x), file(x)), 15)

    @parameterized.parameters((DYNAMIC, 8), (DYNAMIC | BLOCKS, 4.5))
    def test_tied_table_is_stored_once(self, options, bits):
        model, ids = (
            chain((5,), Tied(), dtype="int32"),
            np.arange(200, dtype="int32").reshape(-1, 5),
        )
        file = File.export(quantize.prepare(model, ids, **options))
        self.assertLess(len(file.content), 1.5 * 512 * 64 * bits / 8)
        self.assertGreater(sqnr(model(ids), file(ids)), 5 * bits - 5)

    def test_a_table_of_positions_is_float16(self):
        places, x = tf.Variable(normal(64, 256)), normal(4, 64, 256, seed=1)
        model = tf.function(lambda x: x + places, input_signature=[tf.TensorSpec((None, 64, 256))])
        file = File.export(quantize.prepare(model, **DYNAMIC))
        self.assertEqual(weight_types(file), {"FLOAT16"})
        self.assertGreater(sqnr(model(x), file(x)), 60)

    def test_open_batch_and_length(self):
        model = chain((None,), layers.Embedding(50, 64), layers.Dense(32), dtype="int32")
        ids = np.arange(48, dtype="int32").reshape(8, 6)
        qmodel = quantize.prepare(model, ids, **DYNAMIC, **BLOCKS)
        file = File.export(qmodel, input_shapes=[(None, None)], batch_size=None)
        (y,) = (
            file.interpreter()
            .get_signature_runner()(**{file.report.inputs[0].name: ids.T})
            .values()
        )
        self.assertGreater(sqnr(qmodel(ids.T), y), 45)

    @parameterized.parameters(
        ({"weight_bits": 16}, 'needs activation_bits="float"'),
        (BLOCKS, "no full-integer kernel for block_size"),
        (DYNAMIC | {"block_size": 32}, "needs weight_bits=4"),
        (DYNAMIC | {"weight_bits": 4, "block_size": 20}, "block_size is 20"),
        (DYNAMIC | {"target": "tflite-micro"}, "needs the target 'litert'"),
        ({"rules": [("head", DYNAMIC)]}, "In the rule 'head'.*must be 8 or 16"),
        ({"activation_bits": "dinamic"}, "dynamic"),
    )
    def test_impossible_settings_are_explained(self, options, message):
        with self.assertRaisesRegex(quantize.QuantizeError, message):
            quantize.prepare(*textual(), **options)


class FloatOpsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("quotients", lambda x: x / (x[:, ::-1] * 1e-3) + tf.math.divide_no_nan(x, tf.nn.relu(x))),
        ("roots", lambda x: tf.sqrt(tf.nn.relu(x)) + tf.norm(x, axis=1, keepdims=True)),
        ("powers", lambda x: x**3 + tf.abs(x) ** 1.5 + 2.0**x + tf.pow(x, tf.round(x) ** 2)),
        ("tables", lambda x: tf.nn.softplus(40 * x) + tf.nn.selu(x) + tf.sin(x) * tf.floor(x)),
        ("broadcasts", lambda x: np.ones((3, 1), "f4") / x[:, None] + tf.atan2(x, x + 1)[:, None]),
        (
            "casts",
            lambda x: tf.cast(tf.cast(x * 1e5, tf.int32), tf.float32) + tf.cast(x > 0, "float32"),
        ),
        ("nan_guards", lambda x: tf.where(tf.math.is_nan(tf.sqrt(x)), 7.0, x)),
        ("converter_ops", lambda x: tf.abs(tf.signal.rfft(x)) + 1),
    )
    def test_float_ops_lose_nothing(self, function):
        x = normal(8, 16)
        model = tf.function(function, input_signature=[tf.TensorSpec((None, 16))])
        file = File.export(quantize.prepare(model, x, **DYNAMIC))
        self.assertAllClose(file(x)[0], function(tf.constant(x)), rtol=2e-4, atol=1e-4)
        self.assertNoCommonElements(file.types, {"INT8", "INT16"})

    def test_missing_values_are_still_filled_in(self):
        def filled(x):
            return tf.where(tf.math.is_nan(x), 7.0, x)

        file = File.export(quantize.prepare(filled, normal(8, 2), **DYNAMIC))
        self.assertAllEqual(file(np.float32([[np.nan, 1]]))[0], [[7, 1]])


class TrainingTest(tf.test.TestCase, parameterized.TestCase):
    def test_fit_save_and_compare(self):
        model, x = textual()
        qmodel = quantize.prepare(model, x, **DYNAMIC, **BLOCKS)
        y = model(x).numpy() + 0.3 * normal(32)
        qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
        losses = qmodel.fit(x, y, epochs=20, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0] / 2)
        saved, path = (os.path.join(self.get_temp_dir(), name) for name in ("q.keras", "q.tflite"))
        qmodel.save(saved)
        quantize.export(keras.models.load_model(saved), path)
        with open(path, "rb") as file:
            self.assertGreater(sqnr(qmodel(x), File(file.read())(x)), 45)
        self.assertIn("head", str(quantize.compare(model, path, x, layers=True)))
        self.assertIn("W4", str(quantize.inspect(path)))

    def test_dropout_acts_inside_a_fused_layer(self):
        model, x = chain((8,), layers.Dense(64), layers.Dropout(0.5), layers.ReLU()), normal(32, 8)
        qmodel = quantize.prepare(model, x, **DYNAMIC)
        usual, dropped = qmodel(x).numpy(), qmodel(x, training=True).numpy()
        self.assertBetween(np.mean(dropped[usual > 0] == 0), 0.4, 0.6)
        self.assertAllClose(dropped[dropped > 0], 2 * usual[dropped > 0], atol=1e-5)

    def test_distill_lowers_the_error(self):
        model, x = textual()
        qmodel = quantize.prepare(model, None, weight_bits=3, **DYNAMIC)
        before = sqnr(model(x), qmodel(x))
        quantize.distill(qmodel, x, steps=100)
        self.assertGreater(sqnr(model(x), File.export(qmodel)(x)), before + 0.5)
