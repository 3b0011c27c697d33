"""What a layer norm or a softmax ignores is taken out before it can widen a range."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, in_float, normal, sqnr

L = keras.layers
INT8 = {"rules": [quantize.Rule("", activation_bits=8)]}
TOKENS = normal(128, 16, 16)


def dense(units=16, **options):
    return L.Dense(units, bias_initializer=keras.initializers.RandomNormal(3, 0.5), **options)


def pre_norm(x):
    x = dense()(x) + normal(16, 16, seed=1)
    for _ in range(2):
        x = x + L.Dropout(0.1)(dense()(L.LayerNormalization()(x))) * 0.5
    return L.LayerNormalization()(x[:, 0])


def post_norm(x):
    for _ in range(2):
        x = L.LayerNormalization()(x + dense()(x))
    return x


def also_read_raw(x):
    x = dense()(x)
    return L.LayerNormalization()(x) + x


def built(function):
    keras.utils.set_random_seed(0)
    x = keras.Input(TOKENS.shape[1:])
    return keras.Model(x, function(x))


class CentringTest(tf.test.TestCase, parameterized.TestCase):
    def exported(self, model, x=TOKENS):
        qmodel = quantize.prepare(model, x, **INT8)
        self.assertAllClose(in_float(qmodel, x), model(x), atol=2e-3)
        return File.export(qmodel)

    @parameterized.named_parameters(
        ("pre_norm", pre_norm, 0),
        ("post_norm", post_norm, 2),
        ("also_read_raw", also_read_raw, 1),
        ("rectified", lambda x: L.LayerNormalization()(dense(activation="relu")(x)), 1),
        ("across_channels", lambda x: L.LayerNormalization()(dense()(x)[..., 0]), 1),
        ("over_tokens", lambda x: L.LayerNormalization(axis=1)(dense()(x)), 2),
    )
    def test_norms_keep_only_the_means_that_weights_cannot_take(self, function, means):
        model = built(function)
        file = self.exported(model)
        self.assertEqual(list(file.ops).count("MEAN"), means)
        self.assertGreater(sqnr(model(TOKENS), file(TOKENS)), 24)

    def test_sequence_length_can_stay_open(self):
        x = keras.Input((None, 16))
        y = L.LayerNormalization()(x + L.MultiHeadAttention(2, 8)(x, x))
        model = keras.Model(x, y)
        self.assertGreater(sqnr(model(TOKENS), self.exported(model)(TOKENS)), 24)

    def test_embedding_table_is_centred(self):
        table = keras.initializers.RandomNormal(10, 1, seed=0)
        layers = [L.Embedding(50, 16, table), L.LayerNormalization()]
        model = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
        ids = np.random.default_rng(0).integers(50, size=(64, 8), dtype="int32")
        self.assertGreater(sqnr(model(ids), self.exported(model, ids)(ids)), 35)

    def test_pruned_weights_keep_their_zeros(self):
        model = built(lambda x: L.LayerNormalization()(dense(name="pruned")(x)))
        kernel = model.get_layer("pruned").kernel
        kernel.assign(kernel * (normal(16, 16) > 0))
        self.assertIn("MEAN", self.exported(model).ops)

    def test_compare_allows_for_centred_rows(self):
        model = built(pre_norm)
        layers = quantize.compare(model, self.exported(model).content, TOKENS).layers
        self.assertGreater(min(layer.sqnr for layer in layers), 20)

    @parameterized.parameters(False, True)
    def test_keys_lose_what_they_have_in_common(self, is_causal):
        attention = L.MultiHeadAttention(2, 8, dropout=0.1 * is_causal)
        model = built(lambda x: attention(x, x, use_causal_mask=is_causal))
        for layer in (attention.query_dense, attention.key_dense):
            layer.kernel.assign(3 * layer.kernel)
        attention.key_dense.bias.assign(40 * normal(2, 8))
        self.assertGreater(sqnr(model(TOKENS), self.exported(model)(TOKENS)), 24)

    @parameterized.named_parameters(
        ("over_queries", lambda scores: keras.ops.softmax(scores, 1)),
        ("capped", lambda scores: keras.ops.softmax(keras.ops.tanh(scores))),
        ("filled", lambda s: keras.ops.softmax(keras.ops.where(np.tri(16) > 0, s, 0.0))),
        ("weighted", lambda scores: keras.ops.softmax(scores * np.linspace(0, 1, 16, dtype="f"))),
    )
    def test_scores_that_feel_a_shift_get_none(self, weigh):
        def attend(x):
            queries, keys = dense(4)(x) / 12, dense(4)(x)
            return weigh(keras.ops.einsum("bqd,bkd->bqk", queries, keys)) @ x

        self.exported(built(attend))
