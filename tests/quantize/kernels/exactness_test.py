"""Sums that would wrap in 32 bits, and real values that become indices."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr

LEVELS = np.linspace(0.2, 1, 6, dtype=np.float32)


def bright(*shape):
    """Every value of the last sample is near the top of the range."""
    return LEVELS.reshape(-1, *[1] * len(shape)) * (1 + 0.003 * normal(len(LEVELS), *shape))


class AccumulatorTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("mean_of_image", lambda x: tf.reduce_mean(x, [1, 2]), (400, 400), 16),
        ("sum_of_prime_length", lambda x: tf.reduce_sum(x, 1), (131_071,), 16),
        ("mean_of_prime_length", lambda x: tf.reduce_mean(x, 1), (131_071,), 16),
        ("product", lambda x: tf.matmul(x, x, transpose_b=True), (1, 90_000), 8),
        ("dense", lambda x: x @ np.ones((90_000, 1), np.float32), (90_000,), 8),
        ("longer_dense", lambda x: x @ np.ones((300_000, 1), np.float32) + 9.0, (300_000,), 8),
    )
    def test_long_sum(self, function, shape, bits):
        x, rules = bright(*shape), [quantize.Rule(".", activation_bits=bits)]
        file = File.export(quantize.prepare(function, x, rules=rules, effort="fast"))
        self.assertGreater(sqnr(function(x), file(x)), 35)

    def test_open_sizes(self):
        model = keras.Sequential(
            [keras.Input((None, None, 1)), keras.layers.GlobalAveragePooling2D()]
        )
        qmodel = quantize.prepare(model, bright(8, 8, 1), activation_bits=16, effort="fast")
        file, x = File.export(qmodel, input_shapes=[(1, 400, 400, 1)]), bright(400, 400, 1)
        self.assertGreater(sqnr(model(x), file(x)), 35)


class IndexTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("floor", lambda x: tf.minimum(tf.floor(x), 8.0) * 2.0 + 1.0),
        ("clip", lambda x: tf.clip_by_value(x * 2.0 - 0.5, 0.0, 17.999)),
    )
    def test_indices_stay_exact(self, index):
        def look_up(x):
            hidden = x @ np.eye(4, dtype=np.float32)
            return tf.gather(normal(18), tf.cast(index(hidden), tf.int32))

        x = np.float32(np.random.default_rng(0).integers(11, size=(64, 4)) + 0.5)
        file = File.export(quantize.prepare(look_up, x, allow_float=True, effort="fast"))
        self.assertGreater(sqnr(look_up(x), file(x)), 35)


class ChannelsFirstTest(tf.test.TestCase):
    def test_sizes_are_derived_through_a_channels_first_layer(self):
        """Without oneDNN, TensorFlow cannot run the layer whose shape the next one reads."""

        def function(x):
            y = tf.nn.conv2d(x, normal(3, 3, 2, 4), 2, "SAME", data_format="NCHW")
            y = tf.transpose(y, [0, 2, 3, 1])
            return tf.nn.conv2d_transpose(y, normal(2, 2, 3, 4), [tf.shape(y)[0], 6, 6, 3], 2)

        x = normal(16, 2, 6, 6)
        file = File.export(quantize.prepare(function, x, effort="fast"))
        self.assertGreater(sqnr(tf.function(function, jit_compile=True)(x), file(x)), 25)
