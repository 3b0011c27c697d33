"""Every kernel case and Keras layer, in a dynamic-range file."""

import keras
import pytest
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, sqnr
from tests.quantize import layer_cases
from tests.quantize.kernel_cases import CASES


@pytest.mark.slow
class DynamicRangeTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, model, inputs, wanted):
        file = File.export(quantize.prepare(model, inputs, activation_bits="dynamic"))
        self.assertNotIn("INT16", file.types)
        # With no integer weights, nothing is rounded at all.
        self.assertGreater(sqnr(wanted, file(*inputs)), 30 if "INT8" in file.types else 80)

    @parameterized.named_parameters((name, name) for name in CASES)
    def test_op(self, name):
        function, inputs = CASES[name].function, CASES[name].samples()
        self.check(function, inputs, function(*map(tf.constant, inputs)))

    @parameterized.named_parameters((name, name) for name in layer_cases.LAYERS)
    def test_layer(self, name):
        model, inputs = layer_cases.build(keras, name)
        # Without oneDNN, only XLA runs some layers on a CPU.
        run = tf.function(model, jit_compile="dilated" in name)
        self.check(model, inputs, run(*inputs, training=False))
