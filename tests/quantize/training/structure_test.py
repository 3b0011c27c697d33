"""Pruned zeros and clusters last through calibration and training, with no option set."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from quantize.analysis import structure
from tests.oracles import File, normal, sqnr

RANDOM = np.random.default_rng(0)
DENSE = normal(48, 24) / 7
PRUNED = np.where(np.abs(DENSE) > np.median(np.abs(DENSE)), DENSE, 0)
CLUSTERED = np.float32([-0.31, -0.1, 0.06, 0.13, 0.27])[RANDOM.integers(5, size=DENSE.shape)]
BY_CHANNEL = CLUSTERED + normal(24, seed=1) / 20


def network(kernel):
    """The first layer's channels differ in size, which invites equalization and smoothing."""
    keras.utils.set_random_seed(0)
    parts = layers.Dense(48, "relu"), layers.Dense(24), layers.BatchNormalization()
    model = keras.Sequential([keras.Input((32,)), *parts])
    model.weights[0].assign(model.weights[0] * np.geomspace(0.1, 4, 48, dtype="f4"))
    model.weights[2].assign(kernel)
    model.weights[4].assign(np.linspace(0.5, 2, 24))
    return model, normal(320, 6) @ normal(6, 32, seed=1) + normal(320, 32, seed=2) / 5


def stored_codes(file):
    (tensor,) = (t for t in file.graph.tensors if t.buffer and list(t.shape) == [24, 48])
    return file.model.buffers[tensor.buffer].data.view(np.int8).reshape(24, 48).T


class StructureTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("pruned", PRUNED, 8, 48),
        ("pruned_dynamic", PRUNED, "dynamic", 48),
        ("clustered", CLUSTERED, 8, 5),
        ("by_channel_dynamic", BY_CHANNEL, "dynamic", 5),
        ("both", CLUSTERED * (PRUNED != 0), 8, 6),
    )
    def test_structure_lasts(self, kernel, activation_bits, levels):
        model, x = network(kernel)
        qmodel = quantize.prepare(model, x, activation_bits=activation_bits)
        calibrated = File.export(qmodel)
        self.assertGreater(sqnr(model(x), calibrated(x)), 25)
        qmodel.compile(keras.optimizers.Adam(3e-3), "mse")
        qmodel.fit(x, normal(320, 24), batch_size=8, verbose=0)
        before, after = stored_codes(calibrated), stored_codes(File.export(qmodel))
        self.assertNotAllEqual(before, after)
        for codes in (before, after):
            self.assertFalse(codes[kernel == 0].any())
            self.assertLessEqual(max(len(set(channel)) for channel in codes.T), levels)

    def test_distill_keeps_zeros(self):
        model, x = network(PRUNED)
        qmodel = quantize.prepare(model, x, weight_bits=5)
        quantize.distill(qmodel, x, steps=30)
        self.assertFalse(stored_codes(File.export(qmodel))[PRUNED == 0].any())

    @parameterized.named_parameters(
        ("random", DENSE),
        ("zeros", np.zeros((48, 24), "f4")),
        ("identity", np.eye(48, dtype="f4")),
        ("half_precision", DENSE.astype("f2").astype("f4")),
        ("bytes", np.round(DENSE * 250) / 250),
    )
    def test_other_weights_have_none(self, kernel):
        self.assertFalse(structure.is_pruned(kernel) or structure.is_clustered(kernel))
