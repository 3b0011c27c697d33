"""A `tf.custom_gradient` acts in training, and leaves the file alone."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda upstream: -0.5 * upstream


@tf.custom_gradient
def spike(x):
    return tf.cast(x > 0, tf.float32), lambda upstream: upstream / (1 + tf.abs(x)) ** 2


@tf.custom_gradient
def binary(x):
    return tf.sign(x), lambda upstream: tf.where(tf.abs(x) < 1, upstream, 0.0)


@tf.custom_gradient
def mixed(x):
    return tf.tanh(x), lambda upstream: tf.reverse(upstream, [1])


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda upstream: tf.clip_by_norm(upstream, 0.1)


MODELS = {
    "reversal": lambda x, first, second: reversed_gradient(x @ first) @ second,
    "surrogate": lambda x, first, second: spike(x @ first) @ second,
    "binary_weights": lambda x, first, second: tf.tanh(x @ binary(first) / 3) @ second,
    "across_elements": lambda x, first, second: mixed(x @ first) @ second,
}


def prepared(function):
    weights = [tf.Variable(normal(8, 8, seed=i) / 2, name=f"w{i}") for i in range(2)]
    x = normal(64, 8, seed=2)
    return quantize.prepare(lambda x: function(x, *weights), x, effort="fast"), weights, x


class CustomGradientTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(MODELS.items())
    def test_the_gradient_is_the_models_own(self, function):
        qmodel, weights, x = prepared(function)
        with tf.GradientTape(persistent=True) as tape:
            results = function(x, *weights), qmodel(x, training=True)
            losses = [tf.reduce_sum(y * normal(64, 8, seed=3)) for y in results]
        by_name = {variable.name: variable for variable in qmodel.parameters}
        actual = tape.gradient(losses[1], [by_name["w0"], by_name["w1"]])
        self.assertGreater(sqnr(tape.gradient(losses[0], weights), actual), 15)
        self.assertAllClose(results[1], qmodel(x), atol=0.02 * np.ptp(results[0]))
        self.assertNotIn("FLOAT32", File.export(qmodel).types)

    def test_swish_needs_nothing(self):
        qmodel, _, _ = prepared(lambda x, first, second: tf.nn.silu(x @ first) @ second)
        self.assertEmpty(qmodel.program.training.detours)

    def test_one_that_is_not_linear_is_refused(self):
        qmodel, _, x = prepared(lambda x, first, second: clipped(x @ first) @ second)
        with self.assertRaisesRegex(quantize.ModelError, "not linear.*clipnorm"):
            qmodel(x, training=True)
