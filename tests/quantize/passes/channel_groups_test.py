"""Channels of very different sizes get scales in groups, through any activation."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from quantize.passes import channel_groups
from tests import devices
from tests.oracles import File, in_float, normal, sqnr, steps_apart

L = keras.layers
# Every third channel is large, so the groups must take them out of order.
SIZES = np.resize(np.float32([0.2, 0.2, 30]), 96)
INT8 = {"rules": [quantize.Rule("", activation_bits=8)]}
IMAGES = normal(96, 12, 12, 8)


def inverted_residual(activation, end=None):
    """A depthwise layer undoes the sizes, and a squeeze-excite reads its channels."""
    keras.utils.set_random_seed(0)
    image, expand = keras.Input(IMAGES.shape[1:]), L.Conv2D(96, 1, activation=activation)
    depthwise = L.DepthwiseConv2D(3, 2, bias_initializer="random_normal", name="depthwise")
    x = depthwise(L.ZeroPadding2D()(expand(image))) * normal(96, seed=1)
    gate = L.Conv2D(96, 1, activation="sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(x))
    model = keras.Model(image, (end or L.Conv2D(24, 1))(x * gate))
    expand.kernel.assign(expand.kernel * SIZES)
    depthwise.kernel.assign(depthwise.kernel * 8 / SIZES[:, None])
    return model


def feed_forward(activation):
    keras.utils.set_random_seed(0)
    first, last = L.Dense(96, activation), L.Dense(24, "relu", bias_initializer="ones")
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), first, last])
    first.kernel.assign(first.kernel * SIZES)
    last.kernel.assign(last.kernel / SIZES[:, None])
    return model


class ChannelGroupsTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, model, **options):
        x, qmodel = IMAGES[64:], quantize.prepare(model, IMAGES[:64], **INT8, **options)
        self.assertAllClose(in_float(qmodel, x), model(x), atol=1e-3)
        file = File.export(qmodel)
        self.assertLess(steps_apart(file, file(x), qmodel(x)), 0.5)
        return qmodel, file, sqnr(model(x), file(x))

    @parameterized.parameters(
        (inverted_residual, "swish", "CONCATENATION"),
        (inverted_residual, "elu", "CONCATENATION"),
        (feed_forward, "gelu", "ADD"),
        (feed_forward, "elu", "ADD"),
    )
    def test_groups_are_accurate_with_the_activation_left_whole(self, build, activation, join):
        _, file, grouped = self.check(build(activation))
        self.assertIn(join, file.ops)
        self.assertNotIn("GATHER", file.ops)
        self.assertGreater(grouped, 24)

    def test_groups_pass_an_activation_that_no_factor_can(self):
        with mock.patch.object(channel_groups, "_MOST_GROUPS", 1):
            whole = self.check(inverted_residual("elu"))[2]
        self.assertGreater(self.check(inverted_residual("elu"))[2], whole + 10)

    @parameterized.parameters(L.Identity, L.Flatten, L.Softmax)
    def test_channels_that_are_read_in_order_stay_in_it(self, end):
        self.assertNotIn("CONCATENATION", self.check(inverted_residual("swish", end()))[1].ops)

    def test_residual_may_skip_the_layers(self):
        image, expand = keras.Input(IMAGES.shape[1:]), L.Conv2D(96, 1, activation="elu")
        x, depthwise = L.Conv2D(96, 1)(image), L.DepthwiseConv2D(3, padding="same")
        model = keras.Model(image, L.Conv2D(24, 1)(depthwise(expand(x)) + x))
        expand.kernel.assign(expand.kernel * SIZES)
        depthwise.kernel.assign(depthwise.kernel * 4 / SIZES[:, None])
        self.check(model)

    def test_groups_run_on_the_small_targets(self):
        model, x = inverted_residual("swish"), IMAGES[64:72]
        file = self.check(model, target="tflite-micro")[1]
        self.assertIn("CONCATENATION", file.ops)
        self.assertGreater(sqnr(model(x), devices.run_on_micro(file, x)), 24)
        self.assertEmpty(devices.ops_left_on_cpu(self.check(model, target="ethos-u")[1]))

    def test_grouped_model_trains_saves_and_compares(self):
        model, path = inverted_residual("swish"), f"{self.get_temp_dir()}/q.keras"
        qmodel = self.check(model)[0]
        qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
        qmodel.fit(IMAGES, model(IMAGES), verbose=0)
        qmodel.save(path)
        file = File.export(keras.saving.load_model(path))
        self.assertAllEqual(file(IMAGES), File.export(qmodel)(IMAGES))
        self.assertGreater(sqnr(model(IMAGES), file(IMAGES)), 24)
        layers = quantize.compare(model, file.content, IMAGES).layers
        self.assertGreater(min(layer.sqnr for layer in layers), 15)

    def test_concatenated_layers_are_equalized(self):
        keras.utils.set_random_seed(0)
        image, wide, last = keras.Input(IMAGES.shape[1:]), L.Conv2D(8, 1), L.Conv2D(24, 1)
        both = L.Concatenate()(
            [L.Conv2D(8, 3, padding="same", activation="relu")(image), wide(image)]
        )
        model = keras.Model(image, last(both))
        wide.kernel.assign(wide.kernel * 100)
        last.kernel.assign(last.kernel / np.repeat([1, 100], 8)[:, None])
        self.assertGreater(self.check(model)[2], 28)
