"""A mask hides the same scores however its huge constant is spelled."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr


class MaskOffsetsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        (lambda x, kept: x + (kept * 1e9 - 1e9),),
        (lambda x, kept: x + (-1e4 + 1e4 * kept),),
        (lambda x, kept: x - (1e9 - kept * 1e9),),
    )
    def test_masked_softmax(self, masked):
        def network(x, kept):
            return tf.nn.softmax(masked(x, kept))

        samples = [normal(64, 8), np.float32(normal(64, 8, seed=1) > np.r_[-9, np.zeros(7)])]
        file = File.export(quantize.prepare(network, samples))
        self.assertGreater(sqnr(network(*samples), file(*samples)), 30)
        self.assertNotIn("INT16", file.types)
