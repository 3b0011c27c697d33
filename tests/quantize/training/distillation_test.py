"""Fine-tuning without labels."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr
from tests.quantize.training.learning_test import digits_model

L = keras.layers
NARROW = {"rules": [quantize.Rule("", weight_bits=3)], "effort": "fast"}


def dense(*sizes):
    return [tf.constant(normal(*shape, seed=i) / 3) for i, shape in enumerate(sizes)]


def related(count, size):
    """Returns inputs that go together, as real ones do, which lets rounding errors cancel."""
    return normal(count, 3, seed=size) @ normal(3, size) / 2


def regression():
    first, second = dense((8, 16), (16, 4))
    return quantize.prepare(lambda x: tf.nn.relu(x @ first) @ second, normal(64, 8), **NARROW)


class DistillationTest(tf.test.TestCase, parameterized.TestCase):
    def test_a_classifier_changes_fewer_predictions(self):
        model, (x, _), (x_test, _) = digits_model()
        weights, wanted = model.get_weights(), np.argmax(model(x_test), 1)
        qmodel = quantize.prepare(model, x[:256], **NARROW)

        def changed():
            return np.mean(File.export(qmodel)(x_test)[0].argmax(1) != wanted)

        before = changed()
        report = quantize.distill(qmodel, x)
        self.assertLess(changed(), 0.6 * before)
        self.assertLess(report.loss_after, 0.5 * report.loss_before)
        self.assertIn("held-out", str(report))
        self.assertAllClose(model.get_weights(), weights, atol=0, rtol=0)

    @parameterized.named_parameters(
        ("softmax", tf.nn.softmax, 1),
        ("sigmoid", tf.sigmoid, 1),
        ("log_softmax", tf.nn.log_softmax, 1),
        ("tiny_values", tf.identity, 1e-4),
    )
    def test_a_frozen_graph_with_a_baked_batch_and_an_index_output(self, head, unit):
        first, second = dense((8, 32), (32, 5))

        @tf.function(input_signature=[tf.TensorSpec([4, 8], name="x")], autograph=False)
        def model(x):
            scores = tf.nn.relu(x @ first.numpy()) @ (second.numpy() * unit)
            return tf.argmax(scores, 1, name="best"), tf.identity(head(scores), "scores")

        x, x_test = np.split(related(600, 8), [400])
        graph_def = model.get_concrete_function().graph.as_graph_def()
        qmodel = quantize.prepare(graph_def, x, outputs=["best", "scores"], **NARROW)
        wanted = np.concatenate([model(piece)[1] for piece in np.split(x_test, 50)])
        before = sqnr(wanted, tf.nest.flatten(qmodel(x_test))[1])
        quantize.distill(qmodel, (batch for batch in np.split(x, 10)), steps=150, batch_size=14)
        self.assertGreater(sqnr(wanted, tf.nest.flatten(qmodel(x_test))[1]), before + 2)

    def test_named_inputs_and_outputs_pair_up(self):
        first, second = dense((32, 6), (24, 6))

        def model(inputs):
            return {"z": tf.tanh(inputs["b"] @ first), "a": inputs["a"] @ second * 100}

        x = {"b": related(200, 32), "a": related(200, 24)}
        qmodel = quantize.prepare(model, x, **NARROW)
        before = {name: sqnr(y, qmodel(x)[name]) for name, y in model(x).items()}
        quantize.distill(qmodel, (x, np.zeros(200)), steps=150)
        for name, y in model(x).items():
            self.assertGreater(sqnr(y, qmodel(x)[name]), before[name])

    def test_a_stateful_model_learns_from_a_series_and_keeps_its_state(self):
        keras.utils.set_random_seed(0)
        cell = L.SimpleRNN(8, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(1, 1, 4)), cell, L.Dense(3)])
        x = normal(200, 1, 4)
        qmodel = quantize.prepare(model, x[:32], **NARROW)
        qmodel(x[:1])
        state = qmodel.states[0].numpy()
        report = quantize.distill(qmodel, x, steps=100, batch_size=10)
        self.assertLess(report.loss_after, 0.8 * report.loss_before)
        self.assertAllEqual(qmodel.states[0], state)

    def test_it_is_deterministic_and_never_ends_worse(self):
        qmodel, x = regression(), normal(100, 8)
        start, results = qmodel.get_weights(), []
        report = quantize.distill(qmodel, x, steps=16, learning_rate=1e9)
        self.assertEqual((report.kept_step, report.loss_after), (0, report.loss_before))
        self.assertIn("unchanged", str(report))
        self.assertAllClose(qmodel.get_weights(), start, atol=0, rtol=0)
        for _ in range(2):
            qmodel.set_weights(start)
            self.assertGreater(quantize.distill(qmodel, x, steps=50).kept_step, 0)
            results.append(qmodel.get_weights())
        self.assertAllClose(*results, atol=0, rtol=0)

    def test_bad_arguments_are_named(self):
        qmodel, x = regression(), normal(8, 8)
        for options in ({"steps": -1}, {"steps": 1.5}, {"batch_size": 0}, {"learning_rate": 0}):
            with self.assertRaisesRegex(quantize.QuantizeError, next(iter(options))):
                quantize.distill(qmodel, x, **options)
        with self.assertRaisesRegex(quantize.DataError, "at least 2 samples"):
            quantize.distill(qmodel, x[:1])
        with self.assertRaisesRegex(quantize.QuantizeError, "prepare"):
            quantize.distill(keras.Sequential(), x)

    def test_a_model_without_real_outputs_is_refused(self):
        (weights,), x = dense((8, 3)), normal(8, 8)
        qmodel = quantize.prepare(lambda x: tf.argmax(x @ weights, 1), x, effort="fast")
        with self.assertRaisesRegex(quantize.ModelError, "real numbers"):
            quantize.distill(qmodel, x)
