"""Training through one loop, against training through every step written out."""

from unittest import mock

import keras
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import quantize
from quantize.simulation import looping
from tests.oracles import normal, sqnr


def masked(L):
    return [L.Masking(), L.Bidirectional(L.SimpleRNN(4, return_sequences=True))]


def stacked(L):
    return [L.GRU(4, return_sequences=True, activity_regularizer="l2"), L.LSTM(4)]


def dropped(L):
    return [L.SimpleRNN(4, return_sequences=True, dropout=0.5), L.SimpleRNN(4, dropout=0.5)]


def built(layers, library):
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    model = library.Sequential([library.Input((5, 3)), *layers(library.layers)])
    x = normal(8, 5, 3)
    x[::2, -2:] = 0
    return model, x


def traced(model, x, min_steps):
    """Returns a function for the outputs and gradients, and whether it has a loop."""
    qmodel = quantize.prepare(model, x, effort="fast")

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            y = qmodel(x, training=True)
            loss = tf.reduce_sum(y**2) + sum(qmodel.losses)
        return y, tape.gradient(loss, qmodel.trainable_variables)

    with mock.patch.object(looping, "MIN_STEPS", min_steps):
        functions = step.get_concrete_function().graph.as_graph_def().library.function
    return step, any("While" in node.op for f in functions for node in f.node_def)


class LoopingTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, layers, library):
        model, x = built(layers, library)
        (looped, has_loop), (written_out, has_other) = (traced(model, x, n) for n in (3, 99))
        self.assertEqual((has_loop, has_other), (True, False))
        for actual, wanted in zip(looped(), written_out()):
            self.assertGreater(sqnr(wanted, actual), 60)

    def test_same_gradients(self):
        self.check(masked, keras)

    @parameterized.parameters(keras, tf_keras)
    @pytest.mark.slow
    def test_same_gradients_when_stacked(self, library):
        self.check(stacked, library)

    @parameterized.parameters(keras, tf_keras)
    @pytest.mark.slow
    def test_dropout_acts(self, library):
        step, has_loop = traced(*built(dropped, library), 3)
        self.assertTrue(has_loop)
        self.assertLess(sqnr(step()[0], step()[0]), 15)
