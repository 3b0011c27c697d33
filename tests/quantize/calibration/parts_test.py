import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from quantize.analysis.summaries import TENSOR_VALUES, Summariser
from quantize.calibration import clipping, gptq, regression
from quantize.calibration.patches import as_matrices, from_matrices, patches
from quantize.ir.ops import Op, QuantSpec, Tensor
from quantize.passes import logit_centring
from quantize.simulation import quantizers
from tests.oracles import normal


def summary_of(*batches):
    summariser = Summariser(sum(map(len, batches)), len(batches), 1)
    for batch in batches:
        summariser.add(Tensor("x", (None, *batch.shape[1:])), batch, len(batch))
    return summariser.result()["x"]


def correlated(rows, inputs, seed):
    mixed = normal(rows, 4, seed=seed) @ normal(4, inputs, seed=99)
    return (mixed + 0.1 * normal(rows, inputs, seed=seed + 1))[None]


class PatchesTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, kernel, x, weights, y, **attrs):
        places = np.arange(y.size // y.shape[-1])
        rows = patches(Op(kernel, (), (), attrs), x, weights.shape, y.shape, places)
        products = rows @ as_matrices(weights, len(rows))
        self.assertAllClose(from_matrices(products, y.shape), y, atol=1e-4)

    @parameterized.parameters(itertools.product(["SAME", "VALID"], [(1, 1), (2, 1), (1, 2)]))
    def test_grouped_convolution(self, padding, stride_and_rate):
        stride, rate = stride_and_rate
        x, weights = normal(2, 8, 7, 4), normal(3, 2, 2, 6, seed=1)
        halves = zip(np.split(x, 2, 3), np.split(weights, 2, 3))
        y = np.concatenate([tf.nn.conv2d(*h, stride, padding, dilations=rate) for h in halves], 3)
        attrs = {"stride_h": stride, "stride_w": stride, "padding": padding}
        self.check(
            "CONV_2D", x, weights, y, dilation_h_factor=rate, dilation_w_factor=rate, **attrs
        )

    @parameterized.parameters(("SAME", 8, 6), ("SAME", 7, 5), ("VALID", 9, 8))
    def test_transposed_convolution(self, padding, height, width):
        x, weights = normal(2, 4, 3, 5), normal(3, 4, 5, 2, seed=1)
        filters = weights.transpose(0, 1, 3, 2)
        y = tf.nn.conv2d_transpose(x, filters, [2, height, width, 2], 2, padding).numpy()
        self.check("TRANSPOSE_CONV", x, weights, y, stride_h=2, stride_w=2, padding=padding)


class RoundingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(bits=[2, 4, 8], per_channel=[True, False])
    def test_feedback_beats_nearest_on_new_inputs(self, bits, per_channel):
        weights, unseen = normal(1, 80, 6), correlated(500, 80, 5)
        moments = gptq.Moments(correlated(1000, 80, 1), 0.01)
        codes, scales = gptq.with_feedback(
            weights, None, moments, QuantSpec(bits, per_channel=per_channel)
        )
        low, high = quantizers.weight_codes(bits)
        self.assertAllInSet(codes, np.arange(low, high + 1))
        self.assertLen(np.unique(scales), 6 if per_channel else 1)
        plain = gptq.decoded(
            *gptq.nearest(weights, moments.power, QuantSpec(bits, per_channel=True))
        )
        errors = [np.std(unseen @ (w - weights)) for w in (codes * scales, plain)]
        self.assertLess(errors[0], errors[1] / 2)

    def test_a_correction_needs_support_from_held_out_rows(self):
        offset = 1 + 0.1 * normal(1, 50, 3)
        self.assertAllClose(regression.bias_correction([offset, offset])[0, 0], [1] * 3, atol=0.1)
        self.assertAllEqual(regression.bias_correction([offset, -offset])[0, 0], [0] * 3)

    def test_errors_that_the_activation_hides_count_for_little(self):
        is_active = normal(1, 400, 3) > 0
        errors = np.where(is_active, 0, 1).astype(np.float32)
        plain = regression.bias_correction([errors] * 2)
        self.assertAllLess(regression.bias_correction([errors] * 2, [is_active] * 2) / plain, 0.35)


class RangeTest(tf.test.TestCase):
    def test_a_summary_is_bounded_and_has_exact_extremes(self):
        batches = [normal(50, 100, 8, seed=seed) for seed in range(20)]
        summary = summary_of(*batches)
        self.assertLess(summary.rows.size, 1.01 * TENSOR_VALUES)
        self.assertAllEqual(summary.highs, np.max(batches, (0, 1, 2)))
        self.assertAllEqual(summary.lows, np.min(batches, (0, 1, 2)))

    def test_logits_far_below_the_top_get_no_range(self):
        values = 2 * normal(2000, 6)
        values[:, 0] = -200
        low, high = logit_centring.logit_bounds(summary_of(values))
        self.assertBetween(low, -15, -3)
        self.assertGreater(high, np.sort(values)[:, -2].max())

    def test_pixels_are_held_exactly(self):
        pixels = np.arange(3, 240, dtype=np.float32) / 255
        self.assertAllClose(clipping.lattice_bounds(pixels), (0, 1))
        self.assertIsNone(clipping.lattice_bounds(normal(100)))
