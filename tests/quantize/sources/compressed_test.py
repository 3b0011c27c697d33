"""Models that tfmot has wrapped, and those after Keras's own `quantize`."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from quantize import sources
from quantize.litert.decoding import DecodedFile
from tests.oracles import File
from tests.quantize.sources.tflite_test import in_litert
from tests.quantize.sources_helpers import normal, ops, run


def decibels(wanted, got):
    return 10 * np.log10(np.var(wanted) / np.mean(np.square(wanted - got)))


def train(qmodel, x, y):
    qmodel.compile(keras.optimizers.Adam(1e-3), "mse")
    qmodel.fit(x, y, verbose=0)


class KerasQuantizedTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(("int8", False), ("int8", True), ("int4", True), ("float8", False))
    def test_float_weights_come_back(self, mode, has_lora):
        if mode == "int4" and not hasattr(layers.Layer, "_quantized_weight"):
            self.skipTest("This Keras has no way back from int4.")
        keras.utils.set_random_seed(0)
        stack = [
            layers.Embedding(20, 16),
            layers.EinsumDense("abc,dce->abde", (6, 2, 4), "relu", "de"),
            layers.Flatten(),
            layers.Dense(4),
        ]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *stack])
        for layer in stack[mode == "float8" : 2] + stack[3:]:
            layer.quantize(mode)
            if has_lora:
                layer.enable_lora(2)
                for weight in layer.trainable_weights:
                    weight.assign(normal(*weight.shape) / 9)
        ids = np.random.default_rng(0).integers(20, size=(64, 6), dtype=np.int32)
        wanted, count = model(ids).numpy(), len(model.weights)

        qmodel = quantize.prepare(model, ids, effort="fast")
        self.assertGreater(decibels(wanted, qmodel(ids)), 20 if mode == "float8" else 30)
        kernels = [v for v in qmodel.program.variables if v.name.endswith("/kernel")]
        self.assertEqual([v.trainable for v in kernels], [not has_lora] * 2)
        self.assertIsNone(qmodel.program.training.refusal)
        self.assertAllEqual(model(ids), wanted)
        self.assertLen(model.weights, count)
        self.assertIs(type(stack[-1]), layers.Dense)
        self.assertEqual(stack[-1].quantization_mode, mode)

    def test_saved_file(self):
        model, x = keras.Sequential([keras.Input((16,)), layers.Dense(4)]), normal(8, 16)
        model.quantize("int8")
        model.save(path := os.path.join(self.get_temp_dir(), "int8.keras"))
        self.assertGreater(decibels(model(x), run(sources.load(path), [x])[0]), 35)


class ClusterCodesTest(tf.test.TestCase):
    def test_clusters_have_the_same_codes_in_all_channels(self):
        random, centres = np.random.default_rng(0), np.float32([-1, -0.7, -0.2, 0.1, 0.6])
        layer, x = keras.layers.Dense(64), normal(32, 16)
        model = keras.Sequential([keras.Input((16,)), layer])
        layer.kernel.assign(random.choice(centres, (16, 64), p=[0.02, 0.24, 0.25, 0.25, 0.24]))
        file = File.export(quantize.prepare(model, x))
        weights = file.graph.tensors[file.graph.operators[0].inputs[1]]
        self.assertLen(set(file.model.buffers[weights.buffer].data), len(centres))
        self.assertGreater(decibels(model(x), file(x)[0]), 30)


@pytest.mark.slow
class TfmotTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.tfmot = pytest.importorskip("tensorflow_model_optimization")
        self.x, self.y = normal(128, 8, 8, 3), normal(128, 4)
        self.path = os.path.join(self.get_temp_dir(), "model.tflite")

    def trained(self, wrap, *callbacks):
        import tf_keras

        tf_keras.utils.set_random_seed(0)
        old = tf_keras.layers
        stack = [old.Conv2D(8, 3), old.BatchNormalization(), old.ReLU(), old.Flatten()]
        stack += [old.Dropout(0.1), old.Dense(4)]
        model = wrap(tf_keras.Sequential([tf_keras.Input((8, 8, 3)), *stack]))
        model.compile("adam", "mse")
        model.fit(self.x, self.y, verbose=0, callbacks=list(callbacks))
        return model

    def prepared(self, model):
        """Also checks that the model is unchanged, that its file loads, and that it trains."""
        wanted, weights = model(self.x).numpy(), model.get_weights()
        qmodel = quantize.prepare(model, self.x)
        for before, after in zip(weights, model.get_weights(), strict=True):
            self.assertAllEqual(before, after)
        self.assertAllEqual(model(self.x), wanted)
        self.assertAllClose(run(qmodel.program, [self.x])[0], wanted, atol=1e-5)
        self.assertLen(qmodel.program.training.detours, 1)
        model.save(saved := os.path.join(self.get_temp_dir(), "wrapped.h5"))
        self.assertAllClose(run(sources.load(saved), [self.x])[0], wanted, atol=1e-5)
        return qmodel

    def filters_after_training(self, qmodel):
        train(qmodel, self.x, self.y)
        quantize.export(qmodel, self.path, allow_inaccurate=True)
        conv = next(op for op in DecodedFile(self.path).graphs[0].operators if op.code == "CONV_2D")
        return conv.inputs[1].data.reshape(8, -1)

    def test_pruned(self):
        pruning = self.tfmot.sparsity.keras
        schedule = pruning.ConstantSparsity(0.5, 0, frequency=1)
        model = self.trained(
            lambda m: pruning.prune_low_magnitude(m, schedule), pruning.UpdatePruningStep()
        )
        self.assertGreaterEqual(
            np.mean(self.filters_after_training(self.prepared(model)) == 0), 0.5
        )

    def test_clustered(self):
        model = self.trained(lambda m: self.tfmot.clustering.keras.cluster_weights(m, 4))
        filters = self.filters_after_training(self.prepared(model))
        self.assertLessEqual(max(len(set(row)) for row in filters), 4)

    def test_trained_ranges_are_kept(self):
        model = self.trained(self.tfmot.quantization.keras.quantize_model)
        qmodel = self.prepared(model)
        self.assertIn("FakeQuantWithMinMaxVars", ops(qmodel.program))
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        files = [converter.convert()]
        for made in (qmodel, quantize.prepare(model)):
            quantize.export(
                made, self.path, input_type="float32", output_type="float32", batch_size=None
            )
            files.append(DecodedFile(self.path).content)
        theirs, *ours = (decibels(model(self.x), in_litert(file, self.x)[0]) for file in files)
        self.assertGreater(min(ours), theirs - 1)
        before = qmodel.bounds().numpy()
        train(qmodel, self.x, self.y)
        self.assertAllClose(qmodel.bounds(), before)
