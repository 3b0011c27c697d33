"""Ops that would leave XNNPACK are written as ones that stay in it."""

import keras
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr

L = keras.layers
X = normal(48, 12, 12, 8)


class FastFormsTest(tf.test.TestCase, parameterized.TestCase):
    def exported(self, *layers, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
        file = File.export(quantize.prepare(model, 4 * X, effort="fast", **options))
        self.assertGreater(sqnr(model(4 * X), file(4 * X)), 28)
        return file

    @parameterized.parameters(("litert", False), ("ethos-u", True))
    def test_hard_swish(self, target, is_whole):
        file = self.exported(L.Conv2D(8, 1, activation="hard_swish"), target=target)
        self.assertEqual("HARD_SWISH" in file.ops, is_whole)

    @parameterized.parameters((32, False), (2, True))
    def test_prelu(self, channels, is_whole):
        slopes = keras.initializers.RandomUniform(-0.5, 1.5, seed=0)
        layers = L.Conv2D(channels, 1), L.PReLU(slopes, shared_axes=[1, 2]), L.Conv2D(4, 1)
        self.assertEqual("PRELU" in self.exported(*layers).ops, is_whole)

    @parameterized.parameters(((7, 7), 4), ((9, 3), 4), ((1, 31), 2), ((5, 5), 1))
    def test_large_depthwise_window_is_split(self, window, count):
        file = self.exported(L.DepthwiseConv2D(window, padding="same", activation="relu"))
        self.assertEqual(file.ops.count("DEPTHWISE_CONV_2D"), count)

    def test_strided_window_stays_whole_and_says_why(self):
        with self.assertLogs("quantize.passes", "INFO") as logs:
            file = self.exported(L.DepthwiseConv2D(7, 2, "same"))
        self.assertEqual(file.ops, ["DEPTHWISE_CONV_2D"])
        self.assertRegex(logs.output[0], "declined DEPTHWISE_CONV_2D.*centred")

    def test_redundant_rectifiers_leave_the_file(self):
        file = self.exported(L.Conv2D(8, 1), L.ReLU(6.0), L.ReLU(), L.Conv2D(4, 1))
        self.assertEqual(file.ops, ["CONV_2D"] * 2)
