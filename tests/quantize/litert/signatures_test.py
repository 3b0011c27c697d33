"""Several entry points in one file."""

import os

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, decode, encode, normal, sqnr

NAMES = ["encode", "decode"]


class Autoencoder(tf.Module):
    def __init__(self, batches=(None, None)):
        self.inner = keras.layers.Dense(
            96, "relu", kernel_initializer=keras.initializers.HeNormal(0)
        )
        self.inner.build((None, 128))
        self.back = tf.Variable(normal(96, 128) / 10)
        self.encode = tf.function(
            lambda x: {"code": self.inner(x)}, input_signature=[tf.TensorSpec((batches[0], 128))]
        )
        self.decode = tf.function(
            lambda code, gain: {"again": self.inner(code @ self.back) * gain},
            input_signature=[tf.TensorSpec((batches[1], 96)), tf.TensorSpec((batches[1], 1))],
        )


def samples(seed=0, counts=(64, 48)):
    code, gain = normal(counts[1], 96, seed=seed), 1 + normal(counts[1], 1, seed=seed) / 8
    return {
        "encode": {"x": normal(counts[0], 128, seed=seed)},
        "decode": {"code": code, "gain": gain},
    }


def call(file, name, **inputs):
    """Runs one signature on real values."""
    runner = file.interpreter().get_signature_runner(name)
    ins, outs = runner.get_input_details(), runner.get_output_details()
    results = runner(**{key: encode(ins[key], x) for key, x in inputs.items()})
    return {key: decode(outs[key], y) for key, y in results.items()}


class SignaturesTest(tf.test.TestCase, parameterized.TestCase):
    def assertComputes(self, file, module, rows=1):
        for name, inputs in samples(1, (rows, rows)).items():
            self.assertGreater(
                sqnr(getattr(module, name)(**inputs), call(file, name, **inputs)), 22
            )

    @parameterized.parameters("module", "saved", "loaded")
    def test_each_runs_and_the_weights_are_stored_once(self, form):
        module = model = Autoencoder()
        if form != "module":
            model = self.get_temp_dir()
            module.weights = [variable.value for variable in module.inner.weights]
            tf.saved_model.save(module, model, {name: getattr(module, name) for name in NAMES})
            model = tf.saved_model.load(model) if form == "loaded" else model
        qmodel = quantize.prepare(model, samples(), signature=NAMES)
        file = File.export(qmodel)
        self.assertComputes(file, module)
        self.assertLen(qmodel.program.variables, 3)
        self.assertLess(len(file.content), 2.7 * 96 * 128)

    def test_batch_sizes_may_differ_or_stay_open(self):
        module = Autoencoder((1, None))
        self.assertComputes(
            File.export(quantize.prepare(module, samples(), signature=NAMES)), module
        )
        module = Autoencoder()
        qmodel = quantize.prepare(module, samples(), signature=NAMES, effort="fast")
        self.assertComputes(File.export(qmodel, batch_size=None), module, rows=5)

    def test_they_train_save_and_compare_together(self):
        module, data = Autoencoder(), samples(counts=(32, 32))
        qmodel = quantize.prepare(module, data, signature=NAMES, effort="fast")
        zeros = np.zeros((32, 96), np.float32)
        qmodel.compile("adam", "mse")
        labels = {"encode": {"code": zeros}, "decode": {"again": zeros}}
        losses = qmodel.fit(data, labels, epochs=4, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0])
        path = os.path.join(self.get_temp_dir(), "both.keras")
        qmodel.save(path)
        file = File.export(keras.models.load_model(path))
        first = tf.nest.map_structure(lambda x: x[:1], data)
        for name in NAMES:
            self.assertGreater(sqnr(qmodel(first)[name], call(file, name, **first[name])), 35)
        quantize.distill(qmodel, data, steps=2)
        comparison = quantize.compare(module, file.content, data, signature=NAMES)
        self.assertIn("decode/again", str(comparison))

    def test_mistakes_are_explained(self):
        module = Autoencoder()
        with self.assertRaisesRegex(quantize.QuantizeError, "dict with the samples for each"):
            quantize.prepare(module, normal(8, 128), signature=NAMES)
        with self.assertRaisesRegex(quantize.DataError, "In the signature 'encode'"):
            quantize.prepare(module, samples() | {"encode": normal(8, 5)}, signature=NAMES)
        with self.assertRaisesRegex(quantize.QuantizeError, "export a file for each"):
            quantize.prepare(module, samples(), signature=NAMES, target="tflite-micro")
        total = tf.Variable(0.0)
        module.count = tf.function(lambda x: x * total.assign_add(1.0))
        with self.assertRaisesRegex(quantize.ModelError, "share no state"):
            quantize.prepare(module, {"count": normal(8, 2)}, signature=["count"])
