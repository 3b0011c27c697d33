"""Calibration keeps what the model reacts to, and says what it leaves out."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr

W = normal(8, 3, seed=1)


def traced(function):
    return tf.function(function, input_signature=[tf.TensorSpec((None, 8))], autograph=False)


def with_events(count, events, size):
    x = normal(count, 8)
    x[np.linspace(5, count - 5, events, dtype=int), 2] = size * np.linspace(0.6, 1, events)
    return x


class ScreeningTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters((8000, 3, 60), (300, 1, 60), (2000, 20, 3000))
    def test_rare_events_are_still_detected(self, count, events, size):
        model = traced(
            lambda x: tf.sigmoid(tf.matmul(x, np.eye(8, 1, -2, "f4")) * (30 / size) - 12)
        )
        x = with_events(count, events, size)
        file = File.export(quantize.prepare(model, x), allow_inaccurate=False)
        self.assertAllClose(file(x[x[:, 2] > 10])[0], np.ones((events, 1)), atol=0.02)
        self.assertLess(file(normal(20, 8, seed=2))[0].max(), 0.01)
        self.assertIn("the ranges cover", str(file.report.notes))

    def test_large_samples_do_not_hide_the_error_on_the_others(self):
        model, x = traced(lambda x: tf.matmul(x, W)), with_events(400, 4, 200)
        qmodel = quantize.prepare(model, x, rules={"": {"activation_bits": 8}}, effort="fast")
        file, usual = File.export(qmodel), normal(200, 8, seed=2)
        self.assertNear(file.report.sqnr, sqnr(model(usual), file(usual)), 3)

    def test_a_sample_whose_size_changes_no_result_is_left_out(self):
        model = traced(lambda x: tf.matmul(tf.clip_by_value(x, -1, 1), W))
        file = File.export(quantize.prepare(model, with_events(200, 2, 100), effort="fast"))
        self.assertIn("left out 2 of the samples", str(file.report.notes))
        self.assertLess(file.report.inputs[0].scale, 0.05)

    def test_a_glitch_is_left_out_with_a_warning(self):
        model = traced(lambda x: tf.matmul(x, W))
        with self.assertWarnsRegex(UserWarning, "left out 1 of the samples.*are wrong"):
            qmodel = quantize.prepare(model, with_events(200, 1, 1e5), effort="fast")
        self.assertGreater(File.export(qmodel).report.sqnr, 30)

    @parameterized.parameters([np.zeros((50, 8))], [np.ones((1, 8))], [np.tile(normal(8), (9, 1))])
    def test_constant_samples(self, x):
        with self.assertRaisesRegex(quantize.DataError, "all the same"):
            quantize.prepare(traced(tf.nn.relu), x)

    def test_a_list_for_inputs_that_only_their_names_tell_apart(self):
        inputs = {name: keras.Input((8,), name=name) for name in ("right", "left")}
        model = keras.Model(inputs, inputs["right"] - inputs["left"])
        with self.assertRaisesRegex(quantize.DataError, "Give a dict with the keys"):
            quantize.prepare(model, [normal(9, 8), normal(9, 8, seed=1)])
