"""Files whose batch and spatial sizes the interpreter can change."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, decode, encode, normal, sqnr

L = keras.layers


class ClassToken(L.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, shape[-1]), initializer="random_normal")

    def call(self, x):
        return tf.concat([tf.tile(self.token, [tf.shape(x)[0], 1, 1]), x], 1)


class Function(L.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def attend(x):
    return L.MultiHeadAttention(2, 4)(x, x)


def u_net(x):
    down = L.MaxPooling2D(4)(L.Conv2D(4, 3, padding="same")(x))
    return L.Concatenate()([x, L.UpSampling2D(4)(down)])


def padded_stride(x):
    return L.Conv2D(4, 3, strides=2)(L.ZeroPadding2D(((0, 1), (0, 1)))(x))


def half_size(x):
    return Function(lambda x: tf.image.resize(x, tf.shape(x)[1:3] // 2, "nearest"))(x)


def rows(x):
    return Function(lambda x: tf.reshape(x, [-1, tf.shape(x)[1] * tf.shape(x)[2], 3]))(x)


def prepared(body, shape, sample, **options):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape)
    model = keras.Model(x, body(x))
    data = normal(32, *sample)
    return model, quantize.prepare(
        model, np.concatenate([data, data / 2]), effort="fast", **options
    )


def run(interpreter, *inputs):
    """Resizes an interpreter that is in use, and returns real values."""
    details = interpreter.get_input_details()
    for detail, x in zip(details, inputs):
        interpreter.resize_tensor_input(detail["index"], x.shape, strict=True)
    interpreter.allocate_tensors()
    for detail, x in zip(details, inputs):
        interpreter.set_tensor(detail["index"], encode(detail, x))
    interpreter.invoke()
    return [decode(d, interpreter.get_tensor(d["index"])) for d in interpreter.get_output_details()]


class DynamicShapesTest(tf.test.TestCase, parameterized.TestCase):
    def assert_follows(self, model, file, shapes):
        interpreter = file.interpreter()
        for shape in shapes:
            x = np.clip(normal(*shape, seed=1), -1, 1)  # Inside the calibrated ranges.
            expected, (actual,) = model(x), run(interpreter, x)
            self.assertEqual(actual.shape, tuple(expected.shape))
            self.assertGreater(sqnr(expected, actual), 18, shape)

    @parameterized.named_parameters(
        ("flatten", lambda x: L.Dense(3)(L.Flatten()(L.Conv2D(4, 3)(x))), (6, 6, 2)),
        ("transposed", lambda x: L.Conv2DTranspose(2, 3, 2)(x), (4, 4, 2)),
        ("class_token", lambda x: attend(ClassToken()(x)), (3, 8)),
        ("lstm", lambda x: L.LSTM(4)(x), (3, 2)),
        ("gru", lambda x: L.GRU(4, return_sequences=True)(x), (3, 2)),
    )
    def test_any_batch(self, body, shape):
        model, qmodel = prepared(body, shape, shape)
        file = File.export(qmodel, batch_size=None)
        (detail,) = file.interpreter().get_input_details()
        self.assertAllEqual(detail["shape_signature"], [-1, *shape])
        self.assertAllEqual(detail["shape"], [1, *shape])
        self.assertIsNone(file.report.outputs[0].shape[0])
        self.assert_follows(model, file, [(n, *shape) for n in (9, 1, 16)])
        self.assertNoCommonElements(File.export(qmodel).ops, ["SHAPE", "BROADCAST_TO", "GATHER"])

    @parameterized.named_parameters(
        ("transposed", lambda x: L.Conv2DTranspose(2, 3, 2)(L.Conv2D(3, 3, 2)(x))),
        ("bilinear", lambda x: L.UpSampling2D(2, interpolation="bilinear")(x)),
        ("dilated", lambda x: L.DepthwiseConv2D(3, padding="same", dilation_rate=2)(x)),
        ("group_norm", lambda x: L.GroupNormalization(1)(x)),
        ("padded_stride", padded_stride),
        ("half_size", half_size),
        ("rows", rows),
    )
    def test_any_image(self, body):
        model, qmodel = prepared(body, (None, None, 3), (8, 8, 3))
        file = File.export(qmodel, input_shapes=(None, None, None, 3))
        self.assert_follows(model, file, [(1, 8, 8, 3), (2, 31, 6, 3), (1, 6, 25, 3)])

    def test_sizes_that_must_be_multiples(self):
        model, qmodel = prepared(u_net, (None, None, 3), (8, 8, 3))
        file = File.export(qmodel, input_shapes=(1, None, None, 3), input_type="float32")
        self.assertEqual(file.report.outputs[0].shape, (1, None, None, 7))
        self.assert_follows(model, file, [(1, 4, 40, 3), (1, 12, 8, 3)])

    def test_attention_over_two_lengths(self):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((None, 8)), keras.Input((None, 8))]
        model = keras.Model(inputs, L.MultiHeadAttention(2, 4)(*inputs))
        qmodel = quantize.prepare(
            model, [normal(16, 4, 8), normal(16, 4, 8, seed=1)], effort="fast"
        )
        file = File.export(qmodel, input_shapes=[(None, None, 8)] * 2)
        x = [normal(2, 11, 8), normal(2, 3, 8, seed=1)]
        self.assertGreater(sqnr(model(x), run(file.interpreter(), *x)), 18)

    def test_an_island_follows_too(self):
        def body(x):
            return L.Conv2D(2, 1)(L.Conv2DTranspose(2, 3, 2, name="kept")(L.Conv2D(3, 1)(x)))

        model, qmodel = prepared(body, (None, None, 3), (4, 4, 3), rules={"kept": "float"})
        file = File.export(qmodel, input_shapes=(None, None, None, 3))
        self.assert_follows(model, file, [(1, 4, 4, 3), (3, 2, 9, 3)])

    def test_an_output_of_sizes_follows(self):
        spec = tf.TensorSpec((None, None))
        model = tf.function(lambda x: (x * 2.0, tf.shape(x), x), input_signature=[spec])
        file = File.export(quantize.prepare(model, normal(8, 3)), input_shapes=(None, None))
        _, sizes, same = run(file.interpreter(), normal(7, 20))
        self.assertAllEqual(sizes, [7, 20])
        self.assertEqual(same.shape, (7, 20))

    def test_refuses_a_table_whose_values_follow_the_size(self):
        def add_places(x):
            return x + tf.linspace(0.0, 1.0, tf.shape(x)[1])[:, None]

        _, qmodel = prepared(Function(add_places), (None, 2), (4, 2))
        with self.assertRaisesRegex(quantize.ExportError, "no corner of a longer one"):
            File.export(qmodel, input_shapes=(1, None, 2))

    @parameterized.parameters("tflite-micro", "ethos-u")
    def test_small_targets_refuse(self, target):
        _, qmodel = prepared(L.Dense(2), (3,), (3,), target=target)
        with self.assertRaisesRegex(quantize.ExportError, f"{target}.*no dynamic sizes"):
            File.export(qmodel, batch_size=None)

    def test_a_fixed_size_cannot_open(self):
        _, qmodel = prepared(L.Dense(2), (4, 3), (4, 3))
        with self.assertRaisesRegex(quantize.ExportError, r"\(None, 4, 3\).*\(1, None, 3\)"):
            File.export(qmodel, input_shapes=(1, None, 3))

    def test_says_which_batch_is_built_in(self):
        weights = normal(4, 4)
        spec = tf.TensorSpec((4, 3))
        model = tf.function(lambda x: tf.matmul(weights, x), input_signature=[spec])
        qmodel = quantize.prepare(model, normal(8, 3), effort="fast")
        self.assertIn("int8 [4, 3]", str(File.export(qmodel).report))
        for size in (None, 2):
            with self.assertRaisesRegex(quantize.ExportError, "batch size of 4 built into it"):
                File.export(qmodel, batch_size=size)
