"""Norms at 8 bits, and scales folded into later layers."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import quantize
from quantize.simulation.executor import Executor
from tests.oracles import File, normal, sqnr, steps_apart

L = keras.layers
BY_PRIORS = {"schedule": quantize.Schedule()}  # Nothing is folded, and norms have 16 bits.
GAMMA, BETA = 1 + 0.1 * normal(32, seed=1), 0.3 * normal(32, seed=2)


def built(function, shape=(6, 32), library=keras):
    """Returns a model whose scales are not ones, and whose biases are not zeros."""
    x = library.Input(shape)
    model = library.Model(x, function(x))
    for seed, weight in enumerate(model.weights):
        noise = normal(*weight.shape, seed=seed)
        is_scale = "gamma" in weight.name or "scale" in weight.name or "variance" in weight.name
        weight.assign(1 + 0.1 * noise if is_scale else 0.2 * noise)
    return model


def rows(spread=1.0, shape=(6, 32)):
    """Returns samples whose rows differ in size by up to `spread`."""
    sizes = spread ** -np.random.default_rng(0).random((64, *shape[:-1], 1), np.float32)
    return normal(64, *shape) * sizes


def moments(x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, BETA, GAMMA, 1e-5)


def divided(x):
    centred = x - tf.reduce_mean(x, -1, True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2, -1, True) + 1e-5) * GAMMA + BETA


def of_others(x):
    """Looks like a norm, but divides one tensor by the size of another."""
    return tf.nn.relu(x) * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-5)


def attention(x):
    y = L.LayerNormalization()(x)
    return L.MultiHeadAttention(2, 8)(y, y)


class Case(tf.test.TestCase, parameterized.TestCase):
    def exported(self, model, x, decibels=28, **options):
        qmodel = quantize.prepare(model, x, **{"effort": "fast", **options})
        file = File.export(qmodel)
        self.assertGreater(sqnr(model(x), file(x)), decibels)
        self.assertLess(steps_apart(file, file(x), qmodel(x)), 0.5)
        return file


class NormTest(Case):
    @parameterized.named_parameters(
        ("layer", lambda: built(L.LayerNormalization())),
        ("no_gamma", lambda: built(L.LayerNormalization(scale=False))),
        ("two_axes", lambda: built(L.LayerNormalization((1, 2)))),
        ("rms", lambda: built(L.RMSNormalization())),
        ("group", lambda: built(L.GroupNormalization(2))),
        ("fused", lambda: built(tf_keras.layers.LayerNormalization(), library=tf_keras)),
        ("unfused", lambda: built(tf_keras.layers.LayerNormalization(-1, 1e-9), library=tf_keras)),
        ("moments", lambda: moments),
        ("divided", lambda: divided),
    )
    def test_even_rows_need_no_16_bits(self, make):
        self.assertNotIn("INT16", self.exported(make(), rows()).types)

    def test_an_axis_that_is_not_the_last(self):
        self.exported(built(L.LayerNormalization(1)), rows())

    @parameterized.parameters((1, 1, False, 35), (10, 2, False, 26), (100, 2, True, 30))
    def test_uneven_rows_get_the_form_that_holds_them(self, spread, roots, is_wide, decibels):
        model, x = built(L.LayerNormalization(epsilon=1e-6)), rows(spread)
        self.assertEqual("INT16" in self.exported(model, x, decibels).types, is_wide)
        self.assertEqual(str(quantize.prepare(model, x, effort="fast").plan).count("RSQRT"), roots)

    def test_two_passes_are_exact_in_float_where_epsilon_matters(self):
        model, x = built(L.LayerNormalization(epsilon=0.01)), rows(1000)
        qmodel = quantize.prepare(model, x, effort="fast")
        self.assertEqual(str(qmodel.plan).count("RSQRT"), 2)
        (y,) = Executor(qmodel.program, qmodel.plan, qmodel.parameter_values()).run([x])
        self.assertAllClose(y, model(x), atol=1e-4)

    def test_a_gamma_on_one_term_alone_is_no_norm(self):
        def lopsided(x):
            mean, variance = tf.nn.moments(x, -1, keepdims=True)
            root = tf.math.rsqrt(variance + 1e-5)
            return x * (root * (3 * GAMMA)) + (BETA - mean * root)

        self.exported(lopsided, rows() + 2)

    def test_compare_pairs_no_layer_with_a_folded_norms_unscaled_values(self):
        model, x = built(lambda x: L.Dense(32)(L.LayerNormalization()(x))), rows()
        comparison = quantize.compare(model, self.exported(model, x).content, x)
        self.assertGreater(min(layer.sqnr for layer in comparison.layers), 25)

    def test_a_root_of_other_values_is_no_norm(self):
        self.exported(of_others, rows(30))

    def test_training_from_scratch_keeps_16_bits(self):
        model = built(L.LayerNormalization())
        self.assertIn("INT16", self.exported(model, rows(), schedule=quantize.Schedule()).types)


class SoftmaxTest(Case):
    X = normal(16, 300, 308)

    @staticmethod
    def mixer(size):
        return lambda x: tf.nn.softmax(x[:, :, 8:] * size) @ x[:, :, :8]

    @parameterized.parameters("fast", "best")
    def test_long_even_attention_loses_little_at_8_bits(self, effort):
        model, x = self.mixer(0.2), self.X
        wide = File.export(quantize.prepare(model, x, effort=effort, **BY_PRIORS))
        file = self.exported(model, x, sqnr(model(x), wide(x)) - 1.5, effort=effort)
        self.assertNotIn("INT16", file.types)

    def test_uneven_attention_keeps_16_bits(self):
        qmodel = quantize.prepare(self.mixer(1.0), self.X, effort="fast")
        self.assertIn("INT16", File.export(qmodel).types)


class PrologueTest(Case):
    @parameterized.parameters("fast", "best")
    def test_gamma_beta_and_biases_fold_into_attention(self, effort):
        file = self.exported(built(attention), rows(), 24, effort=effort)
        self.assertNotIn("DEPTHWISE_CONV_2D", file.ops)
        self.assertEqual(file.ops.count("ADD"), 1)  # Epsilon.

    @parameterized.parameters(None, quantize.Schedule(freeze_bn_delay=1))
    def test_folded_gamma_and_beta_still_train(self, schedule):
        model, x = built(attention), rows()
        qmodel = quantize.prepare(model, x, effort="fast")
        qmodel.schedule = schedule
        norm = [v for v in qmodel.parameters if "gamma" in v.name or "beta" in v.name]
        before = [v.numpy() for v in norm]
        qmodel.compile("adam", "mse")
        qmodel.fit(x, -model(x), epochs=2, verbose=0)
        self.assertLen(norm, 2)
        for old, new in zip(before, norm):
            self.assertGreater(np.abs(old - new).max(), 1e-3)
        file = File.export(qmodel)
        self.assertLess(steps_apart(file, file(x), qmodel(x)), 0.5)

    def test_a_pixel_scale_folds_past_padding(self):
        layers = [L.Rescaling(1 / 255), L.Normalization(), L.ZeroPadding2D(), L.Conv2D(4, 3)]
        model = keras.Sequential([keras.Input((6, 6, 3)), *layers])
        self.assertEqual(self.exported(model, np.abs(rows(1, (6, 6, 3))) * 60).ops, ["CONV_2D"])

    @parameterized.parameters((127.5, ["CONV_2D"]), (5000, ["MUL", "ADD", "CONV_2D"]))
    def test_an_inputs_shift_folds_unless_it_dwarfs_the_spread(self, mean, ops):
        layers = [L.Rescaling(1 / 127.5, -mean / 127.5), L.Conv2D(4, 3)]
        model = keras.Sequential([keras.Input((6, 6, 3)), *layers])
        x = mean + 40 * rows(1, (6, 6, 3))
        rules = [quantize.Rule("", activation_bits=8)]
        self.assertEqual(self.exported(model, x, 28 if mean < 255 else 10, rules=rules).ops, ops)

    @parameterized.named_parameters(
        ("padded", lambda y: L.Conv2D(4, 3, padding="same")(y)),
        ("dropped", lambda y: L.Dense(4)(L.Dropout(0.5)(y))),
        ("residual", lambda y: L.Dense(32)(y) + y),
        ("regrouped", lambda y: L.Dense(4)(L.Reshape((-1, 16))(y))),
    )
    def test_a_norms_scale_stays_where_folding_would_change_the_result(self, rest):
        model = built(lambda x: rest(L.LayerNormalization()(x)), (4, 4, 32))
        self.assertIn("DEPTHWISE_CONV_2D", self.exported(model, rows(1, (4, 4, 32))).ops)

    @parameterized.parameters(
        ([1, 1, 1, 1], [0, 0, 0, -200], {}),
        ([1, 1, 1, 0.03], [0, 0, 0, 0], {}),
        ([1, 1, 1, 1], [2, 2, 2, 2], {"weight_bits": 4}),
        ([1, 1, 1, 1], [2, 2, 2, 2], {"activation_bits": 16}),
    )
    def test_an_inputs_scaling_stays_where_weights_would_suffer(self, scale, shift, options):
        model = keras.Sequential([keras.Input((6, 4)), L.Rescaling(scale, shift), L.Dense(8)])
        x = (rows(1, (6, 4)) - np.float32(shift)) / np.float32(scale)
        new, old = (
            File.export(quantize.prepare(model, x, effort="fast", **plan, **options))
            for plan in ({}, BY_PRIORS)
        )
        self.assertGreater(sqnr(model(x), new(x)), sqnr(model(x), old(x)) - 0.1)

    def test_uneven_scales_stay_out_of_the_weights(self):
        model = built(lambda x: L.Dense(4)(L.LayerNormalization()(x)))
        model.layers[1].gamma.assign(np.geomspace(0.01, 10, 32))
        self.assertIn("DEPTHWISE_CONV_2D", self.exported(model, rows(), 24).ops)


class SizeTest(Case):
    def test_a_mean_of_one_value_and_reshapes_around_layers_leave_the_file(self):
        def head(x):
            x = L.Reshape((1, 1, 8))(L.GlobalAveragePooling2D()(L.Dense(8)(x)))
            return L.GlobalAveragePooling2D(keepdims=True)(x)

        file = self.exported(built(head, (4, 4, 32)), rows(1, (4, 4, 32)))
        self.assertEqual(file.ops, ["FULLY_CONNECTED", "MEAN"])

    def test_a_batch_of_one_matrix_is_a_dense_layer(self):
        table = normal(1, 10, 32, seed=1)
        file = self.exported(lambda x: tf.matmul(x, table, transpose_b=True), rows())
        self.assertEqual(file.ops, ["FULLY_CONNECTED"])

    def test_a_slight_correction_gives_no_layer_a_bias(self):
        file = self.exported(built(L.Dense(16, use_bias=False)), rows(), effort="best")
        self.assertNotIn("INT32", file.types)

    @parameterized.parameters((1.0, 1), (1e-4, 64))
    def test_a_standalone_norm_has_one_grid_unless_a_scale_stands_out(self, variance, grids):
        model = built(L.BatchNormalization(epsilon=1e-5), (2, 2, 64))
        sizes = np.float32([variance] + [1] * 63)
        model.layers[1].moving_variance.assign(sizes)
        model.layers[1].moving_mean.assign(0 * sizes)
        file = self.exported(model, rows(1, (2, 2, 64)) * np.sqrt(sizes), 18)
        self.assertEqual(max(len(t.quantization.scale) for t in file.graph.tensors), grids)
