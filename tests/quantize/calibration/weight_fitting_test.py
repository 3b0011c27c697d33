"""What samples do for files whose activations stay float: smoothing, GPTQ and bias correction."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from quantize.ir.tuning import untuned
from quantize.simulation.executor import Executor
from tests.oracles import File, normal, sqnr
from tests.quantize.passes.float_activations_test import BLOCKS, DYNAMIC, Tied, chain


def gain(model, x, **options):
    """Returns the model prepared with samples, its file, and the decibels that they gave."""
    qmodel = quantize.prepare(model, x[32:], **options)
    file, plain = File.export(qmodel), File.export(quantize.prepare(model, None, **options))
    exact = model(x[:32])
    return qmodel, file, sqnr(exact, file(x[:32])) - sqnr(exact, plain(x[:32]))


def correlated(rows, width):
    return normal(rows, 8) @ normal(8, width, seed=1) + 0.1 * normal(rows, width, seed=2)


class SmoothingTest(tf.test.TestCase, parameterized.TestCase):
    def assert_is_the_same_function(self, qmodel, model, x):
        exact = Executor(qmodel.program, qmodel.plan, untuned(qmodel.parameter_values()))
        self.assertGreater(sqnr(model(x), exact.run([x])), 80)

    def test_features_in_different_units(self):
        units = np.geomspace(1e-2, 1e3, 64, dtype="f4")
        model, x = chain((64,), layers.Dense(32)), (normal(300, 64) + 3) * units
        model.weights[0].assign(model.weights[0] / units[:, None])
        qmodel, file, _ = gain(model, x, **DYNAMIC)
        self.assertGreater(sqnr(model(x), file(x)), 40)
        self.assert_is_the_same_function(qmodel, model, x)

    def test_outlier_channels_behind_a_norm_cost_no_op(self):
        model = chain((4, 64), layers.LayerNormalization(), layers.Dense(32))
        gamma, beta, kernel, _ = model.weights
        sizes = np.where(np.arange(64) % 32, 1, 50).astype("f4")
        gamma.assign(sizes), beta.assign(2 * sizes), kernel.assign(kernel / sizes[:, None])
        x = normal(160, 4, 64)
        qmodel, file, decibels = gain(model, x, **DYNAMIC)
        self.assertGreater(decibels, 15)
        self.assertEqual(file.ops, File.export(quantize.prepare(model, None, **DYNAMIC)).ops)
        self.assert_is_the_same_function(qmodel, model, x)

    def test_a_tied_table_stays_tied(self):
        model = chain((5,), Tied(), dtype="int32")
        ids = np.random.default_rng(0).integers(512, size=(300, 5), dtype=np.int32)
        qmodel, file, decibels = gain(model, ids, **DYNAMIC)
        self.assertGreater(decibels, 3)
        self.assertLess(len(file.content), 1.5 * 512 * 64)
        self.assert_is_the_same_function(qmodel, model, ids)


class RoundingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        (DYNAMIC | BLOCKS,), (DYNAMIC | {"weight_bits": 3},), ({"activation_bits": "float"},)
    )
    def test_gptq_beats_nearest_on_new_inputs(self, options):
        model = chain((64,), layers.Dense(64, "relu"), layers.Dense(32))
        self.assertGreater(gain(model, correlated(600, 64), **options)[2], 6)

    @parameterized.parameters(1, 16)
    def test_weights_with_two_uses_are_fitted_once(self, rows):
        keras.utils.set_random_seed(0)
        x, dense = keras.Input((16, 64)), layers.Dense(256)
        model = keras.Model(x, keras.ops.concatenate([dense(-x[:, :rows]), dense(x)], 1))
        samples = correlated(1600, 64).reshape(-1, 16, 64)
        _, file, decibels = gain(model, samples, **DYNAMIC, **BLOCKS)
        self.assertGreater(decibels, 6)
        self.assertEqual(file.types.count("INT4"), 1)
