"""The quantizers' arithmetic, against its definition in integers and float64."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize.ir.plan import Range
from quantize.simulation import gradients, quantizers
from tests.oracles import normal

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
magnitudes = st.one_of(st.just(0.0), st.floats(-12, 9).map(lambda power: 10.0**power))
ends = st.tuples(magnitudes, st.sampled_from([-1, 1])).map(lambda pair: pair[0] * pair[1])
ranges = st.tuples(ends, ends).map(sorted)
widths = st.sampled_from([8, 16])
seeds = st.integers(0, 2**16)


def make_grid(bounds, bits):
    return quantizers.make_grid(*tf.unstack(tf.constant(bounds, tf.float32)), bits)


def codes_of(values, grid):
    return np.asarray(values, np.float64) / float(grid.scale) + float(grid.zero_point)


class GridTest(tf.test.TestCase):
    @seeded
    @given(ranges, widths)
    def test_holds_zero_and_covers_the_range(self, bounds, bits):
        grid, top = make_grid(bounds, bits), 2 ** (bits - 1)
        scale = float(grid.scale)
        self.assertGreater(np.float32(scale) ** 2, np.finfo(np.float32).tiny)
        self.assertIn(float(grid.zero_point), [0] if bits == 16 else range(-top, top))
        self.assertAllClose(codes_of([grid.low, grid.high], grid), [-top, top - 1], atol=0.02)
        self.assertLessEqual(float(grid.low), bounds[0] + 0.51 * scale)
        self.assertGreaterEqual(float(grid.high), bounds[1] - 0.51 * scale)
        self.assertEqual(float(quantizers.quantize(tf.constant(0.0), grid)), 0)

    @seeded
    @given(ranges, widths, seeds)
    def test_rounds_to_the_nearest_code_and_stays_there(self, bounds, bits, seed):
        grid, top = make_grid(bounds, bits), 2 ** (bits - 1)
        x = normal(200, seed=seed) * float(grid.high - grid.low)
        y = quantizers.quantize(tf.constant(x), grid)
        codes = codes_of(y, grid)
        self.assertAllClose(codes, np.rint(codes), atol=0.02, rtol=0)
        self.assertAllClose(codes, np.clip(codes_of(x, grid), -top, top - 1), atol=0.52, rtol=0)
        self.assertAllEqual(quantizers.quantize(y, grid), y)

    def test_fixed_grids_and_limits_hold_whatever_the_bounds(self):
        planned = [
            Range("sigmoid", 8, (1 / 256, -128)),
            Range("tanh", 16, (2.0**-15, 0)),
            Range("relu6", 8, limits=(0.0, 6.0)),
        ]
        grids = quantizers.Grids(planned, tf.constant([[-3.0, 70.0]] * 3))
        self.assertAllEqual(grids.all.scale, np.float32([1 / 256, 2.0**-15, 6 / 255]))
        self.assertAllEqual(grids.all.zero_point, [-128, 0, -128])


class ConstantTest(tf.test.TestCase):
    @seeded
    @given(st.integers(2, 8), st.booleans(), st.none() | st.floats(0.2, 1.2), magnitudes, seeds)
    def test_weights_take_the_nearest_code_of_their_width(self, bits, each, reach, size, seed):
        weights = normal(3, 7, 4, seed=seed) * np.float32([size, 0, 1, 1e-3])
        least = tf.fill([4], 1e-12)
        values, scale, _ = quantizers.quantize_weights(
            tf.constant(weights), bits, each, reach and tf.constant(reach), least
        )
        top = 2 ** (bits - 1) - 1
        largest = np.abs(weights).max((0, 1) if each else None)
        self.assertAllClose(scale, np.maximum(largest * (reach or 1) / top, 1e-12), atol=0)
        codes, exact = (np.asarray(x, np.float64) / scale.numpy() for x in (values, weights))
        self.assertAllClose(codes, np.rint(codes), atol=1e-4)
        lowest = -top - 1 if bits <= 4 else -top
        self.assertAllClose(codes, np.clip(exact, lowest, top), atol=0.5001, rtol=0)

    @seeded
    @given(st.floats(-9, 3), seeds)
    def test_bias_is_a_multiple_of_its_scale(self, power, seed):
        scale = np.float32(10.0**power)
        bias = normal(50, seed=seed) * scale * 1000
        codes = quantizers.quantize_bias(tf.constant(bias), scale).values.numpy() / scale
        self.assertAllClose(codes, np.rint(codes), atol=1e-3)
        self.assertAllClose(codes, bias / scale, atol=0.501, rtol=0)

    def test_a_constant_fills_a_grid_of_its_own(self):
        rounded = quantizers.quantize_constant(tf.constant([-20.0, 0.0, 1.0]), 8, 0.0)
        self.assertAllClose(rounded.values, [-20, 0, 1], atol=21 / 255 / 2)
        self.assertAllClose(rounded.scale, 21 / 255)


def differentiate(function, upstream, *arguments, xla=False):
    """Returns a function's result, and the gradients of its product with `upstream`."""
    inner = tf.function(function, autograph=False)

    @tf.function(autograph=False, jit_compile=xla)
    def run(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = inner(*tensors)
        return y, *tape.gradient(y, tensors, tf.constant(upstream), "zero")

    return [result.numpy() for result in run(*map(tf.constant, arguments))]


def learned(bits=8, is_rectified=False, rows=0):
    def function(x, bounds):
        grids = quantizers.Grids([Range("x", bits)], bounds[None])
        return gradients.LearnedRanges(grids).quantize(x, 0, is_rectified, rows)

    return function


class GradientTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_range_follows_the_learned_step_size_formula(self, xla):
        x, upstream, bounds = normal(500) * 2, normal(500, seed=1), np.float32([-1, 4.1])
        y, to_x, to_bounds = differentiate(learned(), upstream, x, bounds, xla=xla)
        self.assertAllClose(y, quantizers.quantize(x, make_grid(bounds, 8)), atol=1e-6)
        self.assertAllEqual(to_x, upstream * ((x > -1.01) & (x < 4.11)))
        rounding = np.sum((upstream * (y - x))[(x >= -1) & (x <= 4.1)]) / 5.1
        expected = [upstream[x < -1].sum() - rounding, upstream[x > 4.1].sum() + rounding]
        self.assertAllClose(to_bounds, expected, atol=1e-4)

    @parameterized.parameters(8, 16)
    def test_only_clipped_values_get_no_gradient(self, bits):
        x = np.float32([-np.inf, -1e9, -2.1, -2, 0, 2, 2.1, 1e9])
        _, to_x, to_bounds = differentiate(learned(bits), np.ones_like(x), x, [-2.0, 2.0])
        self.assertAllEqual(to_x, [0, 0, 0, 1, 1, 1, 0, 0])
        self.assertTrue(np.isfinite(to_bounds).all())

    def test_an_absorbed_relu_has_no_gradient_at_zero(self):
        x = np.float32([-1, -1e-6, 0, 1e-6, 2.9, 3.1])
        to_x = differentiate(learned(is_rectified=True), np.ones_like(x), x, [0.0, 3.0])[1]
        self.assertAllEqual(to_x, [0, 0, 0, 1, 1, 0])

    @parameterized.parameters((20.0, 1), (0.5, -1))
    def test_squared_error_narrows_a_wide_range_and_widens_a_narrow_one(self, end, sign):
        x, bounds = normal(2000), np.float32([-end, end])
        error = quantizers.quantize(x, make_grid(bounds, 8)).numpy() - x
        self.assertAllEqual(np.sign(differentiate(learned(), error, x, bounds)[2]), [-sign, sign])

    def test_a_sample_of_rows_stands_for_the_batch(self):
        x, upstream = (np.tile(normal(2, 50, seed=seed), [4, 1]) for seed in (0, 1))
        whole, sampled = (differentiate(learned(rows=n), upstream, x, [-1.0, 1.0]) for n in (0, 2))
        self.assertAllClose(whole, sampled, atol=1e-4)

    @parameterized.parameters((4, True), (2, False), (7, True))
    def test_weights_learn_their_scale_and_are_pulled_to_their_level(self, bits, per_channel):
        weights, upstream = normal(60, 3), normal(60, 3, seed=1)
        reach, least = np.float32([0.4, 0.6, 1.0] if per_channel else 0.3), np.zeros(3, np.float32)

        def function(weights, reach):
            rounding = gradients.learning_scale(bits)
            rounded = quantizers.quantize_weights(
                weights, bits, per_channel, reach, least, rounding
            )
            return gradients.damped([weights], [rounded])[0].values

        values, to_weights, to_reach = differentiate(function, upstream, weights, reach)
        axis = 0 if per_channel else None
        scale = np.abs(weights).max(axis) / (2 ** (bits - 1) - 1) * reach
        offset = (weights - values) / scale
        inside = np.abs(offset) <= 0.5
        self.assertFalse(inside.all())
        pull = upstream**2 * (weights - values) / np.linalg.norm(upstream * scale)
        pull *= gradients.DAMPING * (np.abs(offset) < 0.6)
        self.assertAllClose(to_weights, upstream * inside + pull, atol=5e-4)
        expected = np.sum(upstream * (values - weights * inside), axis) / reach
        self.assertAllClose(to_reach, expected, atol=1e-4)

    @parameterized.named_parameters(
        ("passing", gradients.passing), ("plain", quantizers.with_identity_gradient)
    )
    def test_rounding_passes_the_gradient_on(self, rounding):
        weights, upstream = normal(1024, 300), normal(1024, 300, seed=1)

        def function(weights):
            return quantizers.quantize_weights(weights, 8, True, None, tf.zeros(1), rounding).values

        values, to_weights = differentiate(function, upstream, weights)
        scale = np.abs(weights).max(0) / 127
        self.assertAllClose(values, np.rint(weights / scale) * scale, atol=1e-6)
        self.assertAllEqual(to_weights, upstream)
