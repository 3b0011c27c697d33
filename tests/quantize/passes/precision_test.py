"""Models that 8 bits would wreck come out right by default, and all others stay at 8 bits."""

import os
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests import devices, zoo
from tests.oracles import File, normal

COUNT = 256


def dense(x, units, seed=1):
    return x @ (normal(x.shape[-1], units, seed=seed) / np.float32(x.shape[-1] ** 0.5))


def mlp(x, units, seed=1):
    return dense(tf.nn.relu(dense(x, 32, seed)), units, seed + 50)


def plain(seed):
    return [normal(COUNT, 8, seed=seed)]


def heavy(seed):
    return [np.exp(2 * normal(COUNT, 8, seed=seed))]


def uniform(seed):
    return [np.random.default_rng(seed).uniform(-1, 1, (COUNT, 2)).astype("f")]


def masked(seed):
    hidden = np.float32(normal(COUNT, 8, seed=seed + 9) > 0)
    hidden[:, 0] = 0
    return [*plain(seed), hidden]


def timed(seed):
    return [*plain(seed), np.random.default_rng(seed).uniform(0, 1000, (COUNT, 1)).astype("f")]


def denoiser(x, time):
    angles = time * np.geomspace(1, 1e-4, 16, dtype="f")
    embedding = dense(tf.concat([tf.sin(angles), tf.cos(angles)], -1), 32, 6)
    return mlp(tf.nn.relu(dense(x, 32, 5)) + embedding, 8)


def offset(x):
    return mlp(x, 1) + 1000.0


def soft_argmax(x):
    return tf.reduce_sum(tf.nn.softmax(dense(x, 500)) * np.arange(500, dtype="f"), -1)


def octaves(x):
    angles = x[..., None] * np.float32(np.pi * 2.0 ** np.arange(10))
    return mlp(tf.reshape(tf.sin(angles), [-1, 20]), 3)


def experts(x):
    scores, chosen = tf.math.top_k(dense(x, 6, 3), 2)
    results = tf.gather(tf.stack([mlp(x, 8, 10 + i) for i in range(6)], 1), chosen, batch_dims=1)
    return tf.reduce_sum(results * tf.nn.softmax(scores)[..., None], 1)


def massive_activations(x):
    """One channel of the residual stream is huge in some rows, as in a trained transformer."""

    def norm(h):
        mean, variance = tf.nn.moments(h, [-1], keepdims=True)
        return (h - mean) * tf.math.rsqrt(variance + 1e-5)

    is_outlier = np.float32(np.arange(32) == 3)
    h = dense(x, 32) + tf.nn.relu(x[:, :1] - 1.0) * (200 * is_outlier)
    h += mlp(norm(h) * (1 - is_outlier), 32, 7)
    return dense(norm(h) * (1 - is_outlier), 8)


def beside_an_outlier(activation):
    """The function reads one channel that is 300 times the others, and is then dropped."""
    return lambda x: mlp(activation(dense(x, 8) * np.float32([300] + [1] * 7))[:, 1:], 3)


def decibels(wanted, actual):
    """Judges each column against its own variation."""
    wanted = np.asarray(wanted, np.float64)
    errors = np.mean((wanted - np.reshape(actual, wanted.shape)) ** 2, 0)
    return -10 * np.log10(np.mean(errors / wanted.var(0)))


def port_types(file):
    return " ".join(file.types[i] for i in (*file.graph.inputs, *file.graph.outputs))


class WideningTest(tf.test.TestCase, parameterized.TestCase):
    def convert(self, network, data, **options):
        """Returns the model, its file, unseen inputs within the samples' range, and the results."""
        samples = data(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*far from float")
            qmodel = quantize.prepare(network, samples, **options)
        unseen = [x.clip(seen.min(), seen.max()) for x, seen in zip(data(1), samples)]
        file = File.export(qmodel)
        self.assertNotIn("FLOAT32", file.types)
        return qmodel, file, unseen, network(*map(tf.constant, unseen))

    @parameterized.named_parameters(
        ("timestep", denoiser, timed, "INT8 INT16 INT8"),
        ("octaves", octaves, uniform, "INT16 INT8"),
        ("fourier", lambda x: mlp(tf.sin(x @ (normal(2, 32) * 60)), 3), uniform, "INT16 INT8"),
        ("log", lambda x: mlp(tf.math.log(x + 0.02), 4), heavy, "INT16 INT8"),
        ("log_near_zero", lambda x: mlp(tf.math.log(x + 1e-3), 4), heavy, "INT16 INT8"),
        ("quotient", lambda x: x[:, :4] / (x[:, :4] + x[:, 4:]), heavy, "INT16 INT8"),
        ("log1p", lambda x: mlp(tf.math.log1p(x), 4), heavy, "INT16 INT8"),
        ("offset", offset, plain, "INT8 INT16"),
        ("offsets", lambda x: mlp(x, 3) + np.float32([500, 0, -40]), plain, "INT8 INT16"),
        ("sizes", lambda x: mlp(x, 2) * np.float32([1000, 1]), plain, "INT8 INT16"),
        ("soft_argmax", soft_argmax, plain, "INT8 INT8"),
        ("outliers", massive_activations, plain, None),
    )
    def test_wrecked_model_is_mended(self, network, data, ports):
        for effort in ("best", "fast"):
            qmodel, file, unseen, wanted = self.convert(network, data, effort=effort)
            self.assertGreater(decibels(wanted, file(*unseen)), 20, effort)
            self.assertEqual(port_types(file), ports or port_types(file))
            self.assertIn(qmodel.plan.widened[0], str(qmodel.plan).splitlines()[-1])

    @parameterized.named_parameters(
        ("hard_swish", lambda h: h * tf.nn.relu6(h + 3) / 6),
        ("elu", tf.nn.elu),
        ("softplus", tf.nn.softplus),
        ("prelu", lambda h: tf.nn.relu(h) - tf.nn.relu(-h) * np.linspace(0, 1, 8, dtype="f")),
        ("clamp", lambda h: tf.clip_by_value(h, -1.0, 1.0)),
        ("distance", lambda h: tf.math.squared_difference(tf.minimum(tf.abs(h), 2.0), 1.0)),
    )
    def test_kernel_without_16_bits_is_composed(self, activation):
        _, file, unseen, wanted = self.convert(beside_an_outlier(activation), plain, effort="fast")
        self.assertGreater(decibels(wanted, file(*unseen)), 21)

    @parameterized.named_parameters(
        ("argmax", lambda x: tf.argmax(mlp(x, 5) + 300.0, 1)),
        ("argmin", lambda x: tf.argmin(mlp(x, 5) + 300.0, 1)),
        ("threshold", lambda x: mlp(x, 5) + 300.0 > 300.2),
    )
    def test_decision_on_values_far_from_zero(self, network):
        _, file, unseen, wanted = self.convert(network, plain)
        self.assertGreater(np.mean(file(*unseen)[0] == wanted), 0.97)

    def test_only_the_cause_is_widened(self):
        qmodel, *_ = self.convert(lambda x: offset(mlp(x, 8, 3)), plain)
        widths = [step.bits for step in qmodel.plan.ops if step.kernel == "FULLY_CONNECTED"]
        self.assertEqual(widths, [8, 8, 8, 16])

    @parameterized.parameters((denoiser, timed), (offset, plain))
    def test_tflite_micro_runs_what_was_widened(self, network, data):
        _, file, unseen, wanted = self.convert(network, data, target="tflite-micro")
        self.assertGreater(decibels(wanted, devices.run_on_micro(file, *unseen)), 21)

    def test_lookup_is_mended_where_the_rest_has_16_bits(self):
        _, file, unseen, wanted = self.convert(denoiser, timed, activation_bits=16)
        self.assertGreater(decibels(wanted, file(*unseen)), 25)

    def test_widened_model_trains_and_is_saved(self):
        qmodel, _, unseen, wanted = self.convert(lambda x: mlp(tf.math.log1p(x), 4), heavy)
        qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
        qmodel.fit(unseen[0], wanted, verbose=0)
        qmodel.save(path := os.path.join(self.get_temp_dir(), "widened.keras"))
        loaded = keras.models.load_model(path)
        self.assertEqual(loaded.plan.widened, qmodel.plan.widened)
        self.assertGreater(decibels(wanted, File.export(loaded)(*unseen)), 21)

    def test_same_samples_give_the_same_file(self):
        first, second = (self.convert(massive_activations, plain)[1] for _ in range(2))
        self.assertEqual(first.content, second.content)

    def test_it_can_be_turned_off(self):
        rules = [quantize.Rule("", activation_bits=8)]
        self.assertNotIn("INT16", self.convert(offset, plain, rules=rules)[1].types)

    def test_rule_is_kept_and_named(self):
        def network(x):
            return tf.add(mlp(x, 1), 1000.0, name="shift")

        with self.assertWarnsRegex(UserWarning, "the rule 'shift' keeps at 8 bits"):
            rules = [quantize.Rule("shift", activation_bits=8)]
            qmodel = quantize.prepare(network, plain(0), rules=rules)
        self.assertNotIn("INT16", File.export(qmodel).types)

    def test_what_16_bits_cannot_hold_is_said(self):
        with self.assertWarnsRegex(
            UserWarning, r"about [\d.]+e\+06 and need more than 16 bits.*shift"
        ):
            qmodel = quantize.prepare(lambda x: mlp(x, 1) + 1e6, plain(0))
        self.assertIn("warning:", str(qmodel.plan))
        self.assertEqual(port_types(File.export(qmodel)), "INT8 INT8")

    def test_kernel_that_the_target_lacks_is_named(self):
        def network(x):
            rows = tf.reshape(x, [-1, 2, 4]) + 20.0
            return tf.matmul(rows, rows - 20.0 + np.float32([40, -40, 40, -40]), transpose_b=True)

        with self.assertWarnsRegex(UserWarning, "ethos-u has no 16-bit BATCH_MATMUL"):
            quantize.prepare(lambda x: network(x * 0.05), plain(0), target="ethos-u")

    @parameterized.parameters(
        ("mobilenet_v2", True), ("mobilenet_v3_small", True), ("subclassed", False)
    )
    def test_untrained_network_stays_at_8_bits(self, name, is_settled):
        keras.utils.set_random_seed(1)
        model, shapes, dtypes = zoo.ZOO[name](keras)
        samples = zoo.samples(shapes, dtypes, 16, 1)
        if is_settled:
            zoo.settle(model, samples)
        plan = quantize.prepare(model, samples[0], effort="fast").plan
        self.assertEqual({grid.bits for grid in plan.ranges}, {8})
        self.assertEmpty(plan.notes())

    def test_probabilities_under_one_step_stay_at_8_bits(self):
        _, file, *_ = self.convert(lambda x: tf.nn.softmax(dense(x, 1000) / 10), plain)
        self.assertNotIn("INT16", file.types)

    def test_best_effort_routes_as_well_as_the_fast_one(self):
        def chosen(x):
            scores, places = tf.math.top_k(dense(x, 8, 3) * 3, 2)
            return tf.nn.softmax(scores), places

        shares = []
        for effort in ("best", "fast"):
            _, file, unseen, wanted = self.convert(chosen, plain, effort=effort)
            shares.append(np.mean(file(*unseen)[1] == wanted[1]))
        self.assertGreater(shares[0], shares[1] - 0.015)

    def test_mixture_of_experts(self):
        _, file, unseen, wanted = self.convert(experts, plain)
        self.assertGreater(decibels(wanted, file(*unseen)), 18)

    @parameterized.parameters("litert", "tflite-micro")
    def test_log_softmax_goes_below_its_kernels_range(self, target):
        def network(x):
            return tf.nn.log_softmax(mlp(x, 10) * 15)

        _, file, unseen, wanted = self.convert(network, plain, target=target)
        self.assertNotIn("INT16", file.types)
        self.assertGreater(decibels(wanted, file(*unseen)), 27)

    @parameterized.named_parameters(
        ("maximum", lambda x, hidden: tf.maximum(x + hidden * -1e9, dense(x, 8))),
        ("floor", lambda x, hidden: tf.maximum(tf.where(hidden > 0, -1e9, x), -1.0)),
        ("minimum", lambda x, hidden: tf.reduce_min(x + hidden * 1e9, 1)),
        ("relu", lambda x, hidden: tf.nn.relu(x - hidden * 1e9)),
        ("tanh", lambda x, hidden: tf.tanh(x + hidden * 1e9)),
        ("scaled_after", lambda x, hidden: tf.nn.softmax((x * 20 - hidden * 1e9) * 0.05)),
    )
    def test_mask_that_something_drops(self, network):
        _, file, unseen, wanted = self.convert(network, masked)
        self.assertNotIn("INT16", file.types)
        self.assertGreater(decibels(wanted, file(*unseen)), 25)

    @parameterized.parameters(8, 16)
    def test_ones_of_a_mask_stay_on_a_level(self, bits):
        def network(x, kept):
            return tf.nn.softmax(x + (1.0 - tf.cast(kept, tf.float32)[:, ::-1]) * -1e4)

        samples = [normal(8, 24), np.int32(normal(8, 24, seed=1) > -1)]
        file = File.export(quantize.prepare(network, samples, activation_bits=bits))
        self.assertGreater(decibels(network(*samples), file(*samples)), 18)
        grids = [t.quantization for t in file.graph.tensors if t.name.startswith((b"Cast", b"sub"))]
        levels = np.float64([1 / grid.scale[0] for grid in grids if grid])
        self.assertAllClose(levels, np.rint(levels), atol=0.02)

    @parameterized.parameters(50, 1000)
    def test_peaked_softmax_at_16_bits_is_simulated(self, length):
        samples = normal(8, length) * 10
        file = File.export(quantize.prepare(tf.nn.softmax, samples, activation_bits=16))
        self.assertLess(file.report.mismatch, 8)

    def test_masked_output_keeps_its_scores(self):
        _, file, (x, hidden), _ = self.convert(lambda x, hidden: x - hidden * 1e9, masked)
        (actual,) = file(x, hidden)
        self.assertAllClose(actual[hidden == 0], x[hidden == 0], atol=0.2)
        self.assertLess(actual[hidden > 0].max(), x.min() - 5)

    def test_huge_values_are_no_mask(self):
        _, file, unseen, wanted = self.convert(
            lambda x: tf.nn.relu(dense(x, 4) * 1e9) * -1.0, plain
        )
        self.assertGreater(decibels(wanted, file(*unseen)), 25)
