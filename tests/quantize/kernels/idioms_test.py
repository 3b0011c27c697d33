"""Ops that models use and that are composed from other kernels, against float TensorFlow."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import quantize
from tests import devices
from tests.oracles import File, normal, sqnr
from tests.quantize.inspection_helpers import scratch
from tests.quantize.kernel_cases import w

K, L = keras.ops, keras.layers
EXACT = 100
X, Y = normal(16, 6, 8), normal(16, 6, 8, seed=1)
IMAGE, SQUARE, POINTS = normal(16, 7, 8, 3), normal(16, 4, 4), normal(16, 5, 3)
IDS = np.random.default_rng(0).integers(0, 10, (16, 4)).astype(np.int32)
WIDE_IDS = IDS.astype(np.int64)
MASK = np.float32((Y > 0) & (Y[:, :1] > -0.5))
POWERS = tf.Variable(np.abs(w(8)) + 0.5)
ADJACENCY = tf.sparse.from_dense(np.maximum(w(5, 4), 0))


def guarded(x, test=tf.math.is_nan):
    return tf.where(test(x), 0.0, x)


def masked_mean(x, mask):
    return guarded(tf.reduce_sum(x * mask, 1) / tf.reduce_sum(mask, 1))


def with_missing_flags(x):
    is_missing = tf.math.is_nan(x)
    return tf.concat([tf.where(is_missing, 0.0, x), tf.cast(is_missing, tf.float32)], -1)


def dilated(heights, stride=1, padding="SAME", rate=1, op=tf.nn.dilation2d):
    return lambda x: op(x, heights, [1, stride, stride, 1], padding, "NHWC", [1, rate, rate, 1])


def bins(**options):
    return lambda x, weights=None: tf.math.bincount(x, weights, 8, 8, axis=-1, **options)


def keypoints(x):
    place = tf.argmax(tf.reshape(x, [-1, 48]), 1)
    return tf.stack([place // 8, place % 8], -1)


def searched(side):
    def search(x):
        return tf.reshape(tf.searchsorted([2, 3, 3, 7], tf.reshape(x, [-1]), side), [-1, 4])

    return search


def sparse_product(**options):
    return lambda x: tf.transpose(
        tf.sparse.sparse_dense_matmul(ADJACENCY, x, adjoint_b=True, **options)
    )


def layer(made):
    return lambda x: made(x)


PEAKED = np.float32(np.arange(48) == np.arange(16)[:, None] * 3).reshape(16, 6, 8)
# The function, its samples, and the least SQNR at W8A8.
CASES = {
    "nan_guard": (guarded, [X], 38),
    "nan_to_num": (K.nan_to_num, [X], 38),
    "nan_flags": (with_missing_flags, [X], 38),
    "nan_of_quotient": (masked_mean, [X, MASK], 30),
    "guard_after_norm": (lambda x: guarded(tf.math.l2_normalize(x, -1)), [X], 30),
    "log_add_exp": (K.logaddexp, [X, Y], 30),
    "median": (lambda x: K.median(x, 1), [X], 30),
    # No sample is within a step of the cut, where the angle jumps.
    "angle": (tf.atan2, [X + 0.1 * np.sign(X), Y], 35),
    "angle_on_axes": (tf.atan2, [MASK, np.sign(X) * MASK[::-1] + 0.0], 30),
    "angle_to_constant": (lambda x: tf.atan2(x, 2.0), [X], 35),
    "learned_power": (lambda x: (tf.abs(x) + 1) ** POWERS, [X], 30),
    "power_of_two": (lambda x, y: (tf.abs(x) + 0.5) ** tf.sigmoid(y), [X, Y], 30),
    "learned_base": (lambda x: tf.exp(POWERS) ** tf.tanh(x), [X], 30),
    "entropy": (lambda x: tf.math.xlogy(x, x), [np.maximum(X, 0)], 30),
    "xdivy": (lambda x, y: tf.math.xdivy(x, tf.abs(y) + 1), [X, Y], 30),
    "length": (lambda x: tf.math.reduce_euclidean_norm(x, -1), [X], 30),
    "log_gamma": (lambda x: tf.math.lgamma(tf.abs(x) + 1), [X], 30),
    "multi_hot": (layer(L.CategoryEncoding(10, "multi_hot")), [IDS], EXACT),
    "counts": (layer(L.CategoryEncoding(10, "count")), [IDS], 45),
    "one_hot_keras_2": (
        layer(tf_keras.layers.CategoryEncoding(10, "one_hot")),
        [IDS[:, :1]],
        EXACT,
    ),
    "integer_counts": (bins(), [IDS], EXACT),
    "integer_presence": (bins(binary_output=True), [IDS], EXACT),
    "weighted_counts": (lambda ids, weights: bins()(ids, weights), [IDS, X[:, 0, :4]], 35),
    "vocabulary": (layer(L.IntegerLookup(vocabulary=[7, 3, 5])), [WIDE_IDS - 1], EXACT),
    "vocabulary_multi_hot": (
        layer(L.IntegerLookup(vocabulary=[7, 3, 5], mask_token=0, output_mode="multi_hot")),
        [IDS],
        EXACT,
    ),
    "vocabulary_sparse": (
        layer(L.IntegerLookup(vocabulary=[3 << 40, 5 << 40, 0])),
        [WIDE_IDS << 40],
        EXACT,
    ),
    "search_left": (searched("left"), [IDS], EXACT),
    "search_right": (searched("right"), [IDS], EXACT),
    "keypoints": (keypoints, [PEAKED], EXACT),
    "hashed_ids": (lambda ids: ids % 7, [WIDE_IDS << 40], EXACT),
    "sign_of_ids": (tf.sign, [IDS - 3], EXACT),
    "dilation": (dilated(w(3, 2, 3)), [IMAGE - 3], 35),
    "dilation_strided": (dilated(w(3, 3, 3), 2), [IMAGE], 35),
    "dilation_spaced": (dilated(w(2, 2, 3), 1, "VALID", 2), [IMAGE], 35),
    "erosion_flat": (dilated(np.ones((3, 3, 3), "f"), op=tf.nn.erosion2d), [IMAGE], 35),
    "set_diagonal": (lambda x: tf.linalg.set_diag(x, w(4) + tf.zeros_like(x[:, 0])), [SQUARE], 35),
    "diagonal_matrix": (lambda x: tf.linalg.diag(x, padding_value=1.0), [SQUARE], 35),
    "cross": (tf.linalg.cross, [POINTS, POINTS[::-1]], 30),
    "slice_update": (lambda x, y: K.slice_update(x, [0, 2, 7], y[:, :2, :3]), [X, Y], 35),
    "sparse_product": (sparse_product(), [SQUARE[:, 0]], 35),
    "sparse_adjoint": (sparse_product(adjoint_a=True), [POINTS[..., 0]], 35),
    "fourier_mix": (lambda x: K.fft2((x, K.zeros_like(x)))[0], [X], 30),
    "fourier_row": (lambda x: tf.math.real(tf.signal.fft(tf.cast(x, tf.complex64))), [X], 30),
    "fill": (lambda x: tf.fill([1, 2, 3], tf.reduce_max(x)), [X[:1]], 35),
    "mask_transposed": (lambda ids: tf.transpose(ids[:, None] > 4, [0, 2, 1]), [IDS], EXACT),
    "mask_gathered": (lambda ids: tf.gather(ids > 4, [3, 0], axis=1), [IDS], EXACT),
    "masks_stacked": (lambda ids: tf.stack([ids > 4, ids < 7], 1), [IDS], EXACT),
    "masks_split": (lambda ids: tf.split(ids > 4, [1, 3], 1)[1], [IDS], EXACT),
    "relu_of_ids": (lambda ids: tf.nn.relu(ids - 3), [IDS], EXACT),
    "wide_distance": (lambda ids: tf.abs(ids - 3), [WIDE_IDS << 40], EXACT),
    "wide_columns": (lambda ids: tf.unstack(ids, axis=1)[2], [WIDE_IDS << 40], EXACT),
    "last_token": (lambda ids: tf.argmax(ids, -1), [WIDE_IDS], EXACT),
    "magnitude": (lambda x, y: tf.abs(tf.complex(x, y)), [X, Y], 35),
    "phase": (lambda x, y: tf.math.angle(tf.complex(x, y)), [Y, X + 0.1 * np.sign(X)], 35),
    "scaled_by_type": (
        lambda x: tf.image.convert_image_dtype(x, tf.float32),
        [np.uint8(IDS * 28)],
        45,
    ),
    "wide_choice": (lambda ids: tf.where(ids > 4, tf.cast(ids, tf.int64), -1), [IDS], EXACT),
}
NOT_ON_MICRO = {
    *("median", "keypoints", "hashed_ids", "wide_distance", "wide_columns", "last_token"),
    *("vocabulary", "vocabulary_multi_hot", "vocabulary_sparse"),
}


def exported(function, samples, **options):
    return File.export(quantize.prepare(function, samples, effort="fast", **options))


class IdiomTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(name=list(CASES), bits=[8, 16])
    def test_litert(self, name, bits):
        function, samples, decibels = CASES[name]
        file = exported(function, samples, activation_bits=bits)
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(sqnr(function(*map(tf.constant, samples)), file(*samples)), decibels)

    @parameterized.parameters(*sorted(CASES.keys() - NOT_ON_MICRO))
    def test_tflite_micro(self, name):
        function, samples, decibels = CASES[name]
        file = exported(function, samples, target="tflite-micro")
        actual = devices.run_on_micro(file, *samples)
        self.assertGreater(sqnr(function(*map(tf.constant, samples)), actual), decibels)

    @parameterized.parameters(*sorted(NOT_ON_MICRO))
    def test_what_tflite_micro_could_not_load_is_refused(self, name):
        with self.assertRaisesRegex(quantize.UnsupportedError, "tflite-micro"):
            quantize.prepare(*CASES[name][:2], target="tflite-micro")

    def test_a_settled_guard_writes_no_op(self):
        file = exported(lambda x: K.nan_to_num(x @ w(8, 3)), [X])
        self.assertEqual(file.ops, ["FULLY_CONNECTED"])

    def test_a_saved_model_with_a_vocabulary_trains(self):
        ids, sizes = keras.Input((4,), dtype="int64"), keras.Input((8,))
        encoded = L.IntegerLookup(vocabulary=[7, 3, 5], output_mode="multi_hot")(ids)
        model = keras.Model([ids, sizes], L.Dense(2)(L.Concatenate()([encoded, sizes])))
        model.save(path := scratch("model.keras"))
        samples = [WIDE_IDS, X[:, 0]]
        qmodel = quantize.prepare(path, samples)
        qmodel.compile(keras.optimizers.SGD(1e-4), "mse")
        qmodel.train_on_batch(samples, model(samples))
        qmodel.save(path)
        file = File.export(keras.models.load_model(path))
        self.assertGreater(sqnr(model(samples), file(*samples)), 30)

    def test_edges_as_an_input(self):
        @tf.function(input_signature=[tf.TensorSpec([1, 4, 3]), tf.TensorSpec([1, 4], tf.int32)])
        def gather_messages(messages, targets):
            return tf.math.unsorted_segment_sum(messages[0], targets[0] - 1, 9)[None]

        samples = [POINTS[:, :4], IDS]
        wanted = [gather_messages(x[None], ids[None]) for x, ids in zip(*samples)]
        self.assertGreater(sqnr(wanted, exported(gather_messages, samples)(*samples)), 35)

    @parameterized.parameters("angle", "learned_power", "nan_guard", "dilation", "nan_of_quotient")
    def test_gradients_are_finite(self, name):
        function, samples, _ = CASES[name]
        qmodel = quantize.prepare(function, samples, effort="fast")
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(qmodel(samples, training=True) ** 2)
        gradients = tape.gradient(loss, qmodel.trainable_variables)
        self.assertTrue(all(np.isfinite(g).all() for g in gradients if g is not None))

    @parameterized.parameters(
        (lambda x: guarded(tf.math.log(x), tf.math.is_inf), np.maximum(X, 0), "'Log' may give"),
        (lambda x: guarded(tf.sqrt(x) + x[:, ::-1]), X, "'Sqrt' may give"),
        (lambda x: guarded(tf.nn.softmax(tf.where(x > 2, x, -np.inf))), X, "'SelectV2' may give"),
        (lambda x: x ** np.arange(8, dtype="f"), X, "base may be negative"),
        (lambda ids: ids // 7, WIDE_IDS << 40, "cast to int32 first"),
    )
    def test_what_integers_would_get_wrong_is_refused(self, function, x, pattern):
        with self.assertRaisesRegex(quantize.UnsupportedError, pattern):
            quantize.prepare(function, x)
