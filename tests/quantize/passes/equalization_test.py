"""Channels of very different sizes stay accurate at 8 bits, through gates and norms."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests import devices
from tests.oracles import File, in_float, normal, sqnr, steps_apart

L = keras.layers
SIZES = np.geomspace(0.1, 40, 32, dtype="f")
INT8 = {"rules": [quantize.Rule("", activation_bits=8)]}
IMAGES, TOKENS = normal(160, 6, 6, 4), normal(160, 8, 32)


def gated(activation, is_excited=False):
    """The first layer's channels differ 400-fold, and the last layer's weights undo that."""
    keras.utils.set_random_seed(0)
    first, last, image = L.Conv2D(32, 1), L.Conv2D(24, 1), keras.Input(IMAGES.shape[1:])
    x = L.Activation(activation)(first(image))
    if is_excited:
        gate = L.Conv2D(32, 1, activation="hard_sigmoid", bias_initializer="random_normal")
        x = x * gate(L.GlobalAveragePooling2D(keepdims=True)(x))
        gate.kernel.assign(gate.kernel / SIZES[:, None])
    model = keras.Model(image, last(x))
    first.kernel.assign(first.kernel * SIZES)
    last.kernel.assign(last.kernel / SIZES[:, None])
    return model


def post_norm():
    """Two channels of the residual stream are 40 times the others, and gamma damps them."""
    keras.utils.set_random_seed(0)
    sizes, tokens = np.float32([40] * 2 + [1] * 30), keras.Input(TOKENS.shape[1:])
    first, norm = L.Dense(32), L.LayerNormalization()
    x = first(tokens)
    model = keras.Model(tokens, L.Dense(24)(norm(x + L.Dense(32, "relu")(tokens))))
    first.kernel.assign(first.kernel * sizes)
    norm.gamma.assign(8 / sizes)
    return model


class EqualizationTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, model, x, gain, **options):
        qmodel = quantize.prepare(model, x[:128], **INT8, **options)
        self.assertAllClose(in_float(qmodel, x[128:]), model(x[128:]), atol=2e-3)
        # Training from scratch equalizes nothing.
        plain = quantize.prepare(model, x[:128], schedule=quantize.Schedule(), **INT8)
        file, before = File.export(qmodel), sqnr(model(x[128:]), plain(x[128:]))
        self.assertGreater(sqnr(model(x[128:]), file(x[128:])), before + gain)
        self.assertLess(steps_apart(file, file(x[128:]), qmodel(x[128:])), 0.5)
        return qmodel, file

    @parameterized.product(activation=("swish", "hard_swish", "gelu"), effort=("best", "fast"))
    def test_through_a_gated_activation(self, activation, effort):
        self.check(gated(activation), IMAGES, 10, effort=effort)

    def test_through_a_squeeze_excite(self):
        self.check(gated("relu", is_excited=True), IMAGES, 10)

    def test_through_a_layer_norm(self):
        self.check(post_norm(), TOKENS, 6)

    def test_bridges_run_on_the_small_targets(self):
        model, x = gated("hard_swish"), IMAGES[128:]
        _, file = self.check(model, IMAGES, 10, target="tflite-micro")
        self.assertGreater(sqnr(model(x), devices.run_on_micro(file, x)), 25)
        self.assertEmpty(
            devices.ops_left_on_cpu(self.check(model, IMAGES, 10, target="ethos-u")[1])
        )

    def test_bridged_model_trains_on_from_where_it_is(self):
        model = gated("hard_swish", is_excited=True)
        qmodel = quantize.prepare(model, IMAGES, **INT8)
        self.assertAllEqual(qmodel(IMAGES, training=True), qmodel(IMAGES))
        qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
        qmodel.fit(IMAGES, model(IMAGES), verbose=0)
        self.assertGreater(sqnr(model(IMAGES), File.export(qmodel)(IMAGES)), 24)

    def test_even_channels_get_no_bridge(self):
        model = keras.Sequential(
            [keras.Input((6, 6, 4)), L.Conv2D(8, 1, activation="swish"), L.Conv2D(4, 1)]
        )
        self.assertNotIn("DEPTHWISE_CONV_2D", File.export(quantize.prepare(model, IMAGES)).ops)
