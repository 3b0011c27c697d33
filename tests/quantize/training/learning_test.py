"""Training through the quantizers."""

import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from sklearn import datasets

import quantize
from quantize.simulation import gradients, quantizers
from tests.oracles import File, normal, sqnr

L = keras.layers
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(model, x, y, rate, epochs):
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(100).cache().repeat(epochs)
    decay = keras.optimizers.schedules.CosineDecay(rate, len(batches))
    model.compile(keras.optimizers.Adam(decay), CROSS_ENTROPY, steps_per_execution=12)
    model.fit(batches, verbose=0, shuffle=False)


@functools.cache
def digits_model():
    """Returns a trained classifier of scikit-learn's digits, its training data and test data."""
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype(np.float32) / 16, y[order]
    keras.utils.set_random_seed(0)
    hidden = [L.Dense(units, "relu") for units in (32, 24)]
    model = keras.Sequential([keras.Input((64,)), *hidden, L.Dense(10)])
    fit(model, x[:1200], y[:1200], 2e-2, 30)
    return model, (x[:1200], y[:1200]), (x[1200:], y[1200:])


def accuracy(scores, labels):
    return np.mean(np.argmax(scores, 1) == labels)


def gradients_of(model, x, upstream, xla=False):
    """Returns the output, and the gradients of the input and of each trainable variable."""

    @tf.function(autograph=False, jit_compile=xla)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        sources = [x, *(variable.value for variable in model.trainable_variables)]
        return y, *map(tf.convert_to_tensor, tape.gradient(y, sources, upstream(y), "zero"))

    return [result.numpy() for result in run(tf.constant(x))]


def waves(y):
    return tf.reshape(tf.cos(tf.range(tf.size(y), dtype=tf.float32)), tf.shape(y))


def inverted_residual():
    keras.utils.set_random_seed(0)
    image = keras.Input((12, 12, 3))
    x = L.Conv2D(8, 1, activation="relu6")(image)
    x = L.DepthwiseConv2D(3, 2, activation="relu")(L.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = x + L.BatchNormalization()(L.Conv2D(8, 1, use_bias=False)(x))
    return keras.Model(image, L.Conv2D(4, 1, strides=2)(L.AveragePooling2D(2)(x)))


class RecoveryTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters((2, 0.03), (3, 0.015))
    def test_training_wins_back_what_quantization_cost(self, bits, allowed_gap):
        model, (x, y), (x_test, y_test) = digits_model()
        rules = [quantize.Rule("", weight_bits=bits)]
        qmodel = quantize.prepare(model, x[:256], rules=rules, effort="fast")
        before = File.export(qmodel)(x_test)[0]
        fit(qmodel, x, y, 1e-2, 40)
        after = File.export(qmodel)(x_test)[0]
        self.assertGreater(accuracy(after, y_test), accuracy(before, y_test))
        self.assertGreater(accuracy(after, y_test), accuracy(model(x_test), y_test) - allowed_gap)

    def test_training_keeps_the_tuned_result(self):
        model, (x, y), _ = digits_model()
        qmodel = quantize.prepare(model, x[:256], rules=[quantize.Rule("", weight_bits=3)])
        before = qmodel(x)
        self.assertAllEqual(qmodel(x, training=True), before)
        fit(qmodel, x, y, 1e-4, 2)
        self.assertLess(CROSS_ENTROPY(y, qmodel(x)), 1.05 * CROSS_ENTROPY(y, before))

    def test_a_range_that_clips_nothing_learns_to_narrow(self):
        x = normal(64, 8)
        model = keras.Sequential([keras.Input((8,)), L.Dense(16)])
        qmodel = quantize.prepare(model, x, effort="fast")
        number = qmodel.plan.range_numbers[qmodel.plan.outputs[0].name]
        qmodel.range_stretch.value[number].assign([3.0, 3.0])
        before = sqnr(model(x), qmodel(x))
        for variable in qmodel.parameters:
            variable.trainable = False
        qmodel.compile(keras.optimizers.Adam(0.05), "mse")
        qmodel.fit(
            tf.data.Dataset.from_tensors((x, model(x))).repeat(100), verbose=0, shuffle=False
        )
        self.assertGreater(sqnr(model(x), qmodel(x)), before + 15)

    def test_damping_calms_weights_whose_best_value_lies_between_levels(self):
        best = np.random.default_rng(0).uniform(-6, 6, (400, 1)).astype(np.float32)
        best[0] = 7  # Makes the scale 1.
        noise = tf.constant(normal(1000, *best.shape) * (np.arange(400) > 0)[:, None])

        def flips():
            @tf.function(autograph=False)
            def rounded(w):
                plain = quantizers.quantize_weights(
                    w, 4, True, None, tf.zeros(1), gradients.passing
                )
                return gradients.damped([w], [plain])[0].values

            @tf.function(autograph=False)
            def descend(w, noise):
                with tf.GradientTape() as tape:
                    tape.watch(w)
                    values = rounded(w)
                return w - 0.005 * tape.gradient(values, w, values - best + 2 * noise)

            levels = np.rint(tf.scan(descend, noise, tf.constant(best)))[500:]
            return np.count_nonzero(np.diff(levels, axis=0))

        with mock.patch.object(gradients, "DAMPING", 0.0):
            undamped = flips()
        self.assertLess(flips(), 0.7 * undamped)


class GradientTest(tf.test.TestCase, parameterized.TestCase):
    def test_gradients_approach_the_float_models(self):
        model, x = inverted_residual(), normal(16, 12, 12, 3)
        for kernel in (weight for weight in model.weights if weight.ndim == 4):
            # On their grid already, so that the two models have the same ReLUs active.
            axes = (0, 1, 3) if kernel.shape[3] == 1 else (0, 1, 2)
            scale = np.abs(kernel).max(axes, keepdims=True) / 127
            kernel.assign(np.rint(kernel / scale) * scale)
        qmodel = quantize.prepare(model, 1.1 * x, activation_bits=16, effort="fast")
        _, wanted_x, *wanted = gradients_of(model, x, waves)
        _, to_x, *actual = gradients_of(qmodel, x, waves)
        self.assertGreater(sqnr(wanted_x, to_x), 25)
        for gradient in wanted:
            alike = [other for other in actual if other.shape == gradient.shape]
            self.assertGreater(max(sqnr(gradient, other) for other in alike), 25)

    @parameterized.parameters({"weight_bits": 4}, {"activation_bits": 16})
    def test_eager_graph_and_xla_agree(self, **options):
        x = normal(8, 12, 12, 3)
        qmodel = quantize.prepare(inverted_residual(), x, effort="fast", **options)
        graph, compiled = (gradients_of(qmodel, x, waves, xla) for xla in (False, True))
        (step,) = File.export(qmodel).output_steps
        # Sums in another order may put a value that is near a boundary on its other side.
        # At 16 bits a step is only a few hundred roundings of a float32.
        most, mean = (8, 1) if "activation_bits" in options else (2.01, 0.02)
        for y in (qmodel.executor().run([x])[0], compiled[0]):
            self.assertAllClose(y, graph[0], atol=most * step, rtol=0)
            self.assertLess(np.mean(np.abs(y - graph[0])), mean * step)
        self.assertGreater(sqnr(graph[1:], compiled[1:]), 25)

    def test_what_a_relu_or_a_range_clips_gets_no_gradient(self):
        model = keras.Sequential([keras.Input((2,)), L.Dense(1, "relu", kernel_initializer="ones")])
        qmodel = quantize.prepare(model, np.float32([[2, -1], [-1, 2], [-1, -1]]), effort="fast")
        x = np.float32([[-0.5, 0], [0, 0], [0.25, 0.25], [1, 1], [-5, 1.5]])
        to_x = gradients_of(qmodel, x, tf.ones_like)[1]
        self.assertAllClose(to_x, [[0, 0], [0, 0], [1, 1], [0, 0], [0, 1]])

    def test_a_saturated_probability_still_learns(self):
        layer = L.Dense(1, "sigmoid", kernel_initializer="ones")
        model, x = keras.Sequential([keras.Input((1,)), layer]), np.float32([[-7], [7]])
        qmodel = quantize.prepare(model, 1.2 * x, effort="fast")
        self.assertAllGreater(gradients_of(qmodel, x, tf.ones_like)[1], 0)

    @parameterized.parameters({"weight_bits": 4}, {"activation_bits": 16})
    def test_gradients_stay_finite_at_the_edges(self, **options):
        kernel = normal(6, 6) * np.float32([0, 1e-20, 1, 1, 1, 1e3])
        mask = np.float32([0, 0, -1e9, 0, -1e9, 0])
        weights = [tf.Variable(value) for value in (kernel, 0 * kernel)]

        def model(x):
            y, zeros = tf.nn.relu(x @ weights[0]), x @ weights[1]
            centred = zeros - tf.reduce_mean(zeros, -1, keepdims=True)
            variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
            results = [
                tf.sqrt(y),
                tf.math.log(y + 1e-12),
                tf.exp(-y),
                tf.nn.softmax(x + mask),
                tf.tanh(zeros) * tf.sigmoid(y),
                centred * tf.math.rsqrt(variance + 1e-12),
                x / (y + 1),
            ]
            return functools.reduce(tf.add, results)

        x = normal(16, 6)
        qmodel = quantize.prepare(model, x, effort="fast", **options)
        results = gradients_of(qmodel, np.concatenate([x, 0 * x, 1e4 * x]), waves)
        for result in results:
            self.assertTrue(np.isfinite(result).all())
        self.assertTrue(results[1].any())
