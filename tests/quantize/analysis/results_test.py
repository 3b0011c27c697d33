"""Bits go where the user reads the result. Each file is judged on samples that it never saw."""

import numpy as np
import tensorflow as tf

import quantize
from quantize.analysis import error
from tests.oracles import File, normal

X, UNSEEN = normal(2000, 6), normal(500, 6, seed=1).clip(-2.5, 2.5)
DIRECTION = np.full((6, 1), 6**-0.5, "f")


def results(network, x=X, unseen=UNSEEN, **options):
    (actual,) = File.export(quantize.prepare(network, x, **options))(unseen)
    return network(tf.constant(unseen)).numpy(), actual


class ReadingTest(tf.test.TestCase):
    def test_values_over_decades_keep_their_relative_error(self):
        wanted, actual = results(lambda x: tf.exp(x @ (2 * DIRECTION) + 3))
        self.assertLess(np.median(np.abs(actual / wanted - 1)), 0.05)

    def test_small_probabilities_keep_their_order(self):
        wanted, actual = results(lambda x: tf.sigmoid(x @ (1.5 * DIRECTION) - 7))
        self.assertGreater(np.mean(np.diff(wanted, axis=0) * np.diff(actual, axis=0) > 0), 0.95)

    def test_weights_that_cancel_are_split(self):
        powers = np.float32(np.random.default_rng(5).random((1000, 1)) ** np.arange(1, 8))
        weights = np.linalg.lstsq(powers, np.sin(7 * powers[:, :1]), rcond=None)[0]
        self.assertGreater(
            error.sqnr(*results(lambda x: x @ weights, powers[200:], powers[:200])), 20
        )

    def test_a_column_beyond_16_bits_stays_float_if_allowed(self):
        def network(x):
            return tf.nn.relu(x @ normal(6, 16)) @ (normal(16, 2) * [1, 1e-3]).astype("f") + [
                900.0,
                0.1,
            ]

        wanted, actual = results(network, allow_float=True)
        self.assertGreater(min(map(error.sqnr, wanted.T, actual.T)), 20)

    def test_an_anomaly_can_pass_the_highest_normal_score(self):
        basis = np.linalg.qr(normal(16, 3))[0]
        usual = 4 * normal(1200, 3) @ basis.T + 0.1 * normal(1200, 16, seed=1)

        def score(x):
            return tf.reduce_mean(tf.square(x - x @ basis @ basis.T), -1, keepdims=True)

        _, actual = results(score, usual[200:], usual[:200] + 2 * np.eye(16, dtype="f")[3])
        self.assertGreater(np.mean(actual > 2 * np.max(score(usual))), 0.9)

    def test_a_range_ignores_what_its_reader_flattens(self):
        qmodel = quantize.prepare(lambda x: tf.tanh(x @ (50 * DIRECTION)), X, effort="fast")
        (product,) = (op for op in qmodel.plan.ops if op.kernel == "FULLY_CONNECTED")
        ends = qmodel.bounds()[qmodel.plan.range_numbers[product.outputs[0].name]]
        self.assertLess(np.abs(ends).max(), 7 * 16 ** (product.bits == 16))


class ErrorTest(tf.test.TestCase):
    def test_an_offset_hides_no_error(self):
        x, noise = normal(4000, 40), normal(4000, 40, seed=1) / 10
        for offset in (0, 1000, 1000 * normal(40), 100 * normal(4000, 1, seed=2)):
            self.assertAllClose(error.sqnr(x + offset, x + offset + noise), 20, atol=0.2)

    def test_a_small_column_counts_among_few(self):
        x = normal(4000, 2) * [1000, 1]
        self.assertAllClose(error.error_share(x, x * [1, 0]), 0.5, atol=0.01)
