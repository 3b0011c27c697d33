"""Weights of under 8 bits: how the runtimes round their sums, and how they go on to train."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from quantize.ir.tuning import untuned
from quantize.simulation.executor import Executor
from tests.devices import run_on_micro
from tests.oracles import File, normal, sqnr, steps_apart

L = keras.layers
NARROW = [quantize.Rule("", weight_bits=4)]
LAYERS = {
    "conv": lambda: L.Conv2D(8, 3),
    "depthwise": lambda: L.DepthwiseConv2D(3, depth_multiplier=2),
    "grouped": lambda: L.Conv2D(8, 3, groups=2),
    "dense": lambda: L.Dense(8),
}


def single(layer):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((8, 8, 4)), LAYERS[layer]()])


class NarrowWeightsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(layer=["conv", "depthwise", "dense"], target=["litert", "tflite-micro"])
    def test_the_simulation_rounds_as_the_runtime_does(self, layer, target):
        x = normal(16, 8, 8, 4)
        qmodel = quantize.prepare(single(layer), x, rules=NARROW, target=target, effort="fast")
        file = File.export(qmodel)
        results = file(x) if target == "litert" else run_on_micro(file, x)
        self.assertLess(steps_apart(file, results, qmodel(x)), 0.002)

    @parameterized.parameters(*LAYERS)
    def test_turning_the_weights_leaves_each_channels_mean(self, layer):
        model, x = single(layer), normal(128, 8, 8, 4) + 1
        qmodel = quantize.prepare(model, x, rules=NARROW)
        plain = Executor(qmodel.program, qmodel.plan, untuned(qmodel.parameter_values()))
        self.assertAllClose(plain.run([x])[0], model(x), atol=1e-4)
        before = qmodel(x).numpy()

        # A change of sign keeps each filter's size.
        kernel, (source, _) = qmodel.parameters[0], model.weights
        turned = source.numpy()
        turned[0] *= -1
        kernel.assign(turned)
        old_float = model(x).numpy()
        source.assign(turned)

        def shift(new, old):
            return np.abs(np.mean(new - old, (0, 1, 2))).mean()

        self.assertLess(shift(qmodel(x), before), 0.2 * shift(model(x), old_float))
        file = File.export(qmodel)
        self.assertLess(steps_apart(file, file(x), qmodel(x)), 0.05)

    @parameterized.parameters(1.0, 1e-4)
    def test_noisy_training_moves_weights_across_levels(self, loss_weight):
        model, x = single("dense"), normal(256, 8, 8, 4)
        qmodel = quantize.prepare(model, x, rules=NARROW)
        model.weights[0].assign_add(0.2 * normal(4, 8, seed=1))
        wanted = model(x).numpy()
        before = sqnr(wanted, qmodel(x))
        rate = keras.optimizers.schedules.CosineDecay(5e-3, 1024)
        qmodel.compile(keras.optimizers.Adam(rate, epsilon=1e-12), "mse", loss_weights=loss_weight)
        noisy = wanted + 5 * normal(*wanted.shape, seed=2)
        qmodel.fit(x, noisy, batch_size=2, epochs=8, verbose=0, shuffle=False)
        self.assertGreater(sqnr(wanted, qmodel(x)), before + 6)

    @parameterized.product(bits=[2, 4], inputs=[61, 64], activation_bits=[8, "dynamic"])
    def test_dense_weights_are_packed_and_stay_in_xnnpack(self, bits, inputs, activation_bits):
        model, x = keras.Sequential([keras.Input((inputs,)), L.Dense(64)]), normal(16, inputs)
        qmodel = quantize.prepare(
            model, x, weight_bits=bits, activation_bits=activation_bits, effort="fast"
        )
        file = File.export(qmodel)
        self.assertIn(f"INT{bits}", file.types)
        self.assertGreater(sqnr(qmodel(x), file(x)), 40)
        (*_, last) = file.interpreter()._get_ops_details()
        self.assertEqual(last["op_name"], "DELEGATE")
        self.assertEqual(list(last["outputs"]), list(file.graph.outputs))
