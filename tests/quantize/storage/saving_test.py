"""Saved quantized models, and runs that are stopped and resumed.

`python -m tests.quantize.storage.saving_test` writes the fixture for a new format version.
"""

import json
import pathlib
import subprocess
import sys
import zipfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from quantize import storage
from quantize.storage import encoding
from tests.oracles import File, normal, sqnr

L = keras.layers
ROOT = pathlib.Path(__file__).parents[3]
FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
X, Y = normal(16, 5, 3), normal(16, 2, seed=1)

NEW_PROCESS = """
import sys
import quantize
assert not {"tensorflow", "keras"} & set(sys.modules)
import keras, numpy as np
qmodel = keras.models.load_model("q.keras")
quantize.export(qmodel, "q.tflite")
qmodel.fit(np.load("x.npy"), np.load("y.npy"), shuffle=False, verbose=0)
np.savez("trained.npz", *qmodel.get_weights())
"""


class Scaled(L.Layer):
    """Code that a loading process does not have."""

    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "ones", constraint="non_neg")

    def call(self, x):
        return x * self.scale


def source():
    keras.utils.set_random_seed(0)
    layers = [L.Conv1D(4, 2, kernel_regularizer="l2"), L.BatchNormalization(), L.ReLU(), Scaled()]
    return keras.Sequential([keras.Input((5, 3)), *layers, L.Dropout(0.2), L.Flatten(), L.Dense(2)])


def compiled(**options):
    qmodel = quantize.prepare(source(), X, **options)
    qmodel.compile(keras.optimizers.Adam(0.01), "mse")
    return qmodel


def fit(qmodel, epochs=1):
    qmodel.fit(X, Y, epochs=epochs, shuffle=False, verbose=0)
    return qmodel


class SavingTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.get_temp_dir())
        self.path = self.folder / "q.keras"

    def test_a_new_process_exports_the_same_bytes_and_trains_on(self):
        qmodel = fit(compiled(weight_bits=4))
        qmodel.save(self.path)
        np.save(self.folder / "x.npy", X), np.save(self.folder / "y.npy", Y)
        script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{NEW_PROCESS}"
        subprocess.run([sys.executable, "-c", script], cwd=self.folder, check=True, timeout=300)
        self.assertEqual((self.folder / "q.tflite").read_bytes(), File.export(qmodel).content)
        trained = np.load(self.folder / "trained.npz")
        self.assertAllClose(list(trained.values()), fit(qmodel).get_weights(), atol=1e-6)

    def test_a_resumed_run_ends_where_an_unbroken_one_does(self):
        options = {"schedule": quantize.Schedule(quant_delay=1, freeze_bn_delay=3)}
        unbroken = fit(compiled(**options), 2)
        unbroken.save(self.path)
        unbroken.save_weights(self.folder / "q.weights.h5")
        prefix = tf.train.Checkpoint(model=unbroken).save(self.folder / "checkpoint")
        expected = fit(unbroken, 2).get_weights()

        from_weights, from_checkpoint = compiled(**options), compiled(**options)
        from_weights.load_weights(self.folder / "q.weights.h5")
        tf.train.Checkpoint(model=from_checkpoint).restore(prefix).expect_partial()
        for resumed in (keras.models.load_model(self.path), from_weights, from_checkpoint):
            self.assertAllClose(fit(resumed, 2).get_weights(), expected, rtol=0, atol=0)

    def test_keras_exports_the_simulation_but_no_tflite_file(self):
        qmodel = compiled(weight_bits=4)
        qmodel.export(self.folder / "simulation", verbose=False)
        loaded = tf.saved_model.load(self.folder / "simulation")
        self.assertAllClose(loaded.serve(X), qmodel(X))
        with self.assertRaisesRegex(ValueError, "quantize.export"):
            qmodel.export(self.folder / "q.tflite", format="litert")

    def test_structures_state_and_islands_survive(self):
        inputs = {
            "b": keras.Input((2, 3), 2, name="b"),
            "a": keras.Input((), 2, dtype="int32", name="a"),
        }
        state = L.SimpleRNN(4, stateful=True)(inputs["b"]) + L.Embedding(5, 4)(inputs["a"])
        model = keras.Model(inputs, {"y": L.Dense(2, name="kept")(state), "state": state})
        x = {"b": normal(4, 2, 3), "a": np.arange(4, dtype=np.int32)}
        qmodel = quantize.prepare(model, x, rules=[("kept", "float")], effort="fast")
        qmodel.parameters[0].trainable = False
        qmodel.save(self.path)
        loaded = storage.load(self.path)
        self.assertAllClose(loaded(x), qmodel(x), rtol=0, atol=0)
        self.assertEqual(str(loaded.plan), str(qmodel.plan))
        self.assertFalse(loaded.parameters[0].trainable)
        self.assertIsNone(loaded.examples)

    @parameterized.parameters(range(1, encoding.FORMAT + 1))
    def test_files_of_every_format_still_load(self, version):
        qmodel = keras.models.load_model(FIXTURES / f"format_{version}.keras")
        expected = np.load(FIXTURES / f"format_{version}.npy")
        file = File.export(qmodel)
        for actual in (qmodel(X), file(X)[0]):
            self.assertAllClose(actual, expected, atol=1.01 * file.output_steps[0])

    def edited(self, edit):
        with zipfile.ZipFile(FIXTURES / "format_1.keras") as old:
            config = json.loads(old.read("config.json"))
            edit(config["config"])
            with zipfile.ZipFile(self.path, "w") as new:
                for name in old.namelist():
                    new.writestr(
                        name, json.dumps(config) if name == "config.json" else old.read(name)
                    )
        return self.path

    def test_bad_files_name_their_fault(self):
        def with_python(config):
            content = encoding.from_config(config)
            content["program"].graph_def.node.add(name="run", op="EagerPyFunc")
            config.update(encoding.to_config(content))

        def replacing(old, new):
            return lambda config: config.update(content=config["content"].replace(old, new))

        for edit, message in (
            (lambda config: config.update(format=99), "format 99.*Upgrade"),
            (with_python, "runs Python code"),
            (replacing('"Settings"', '"Popen"'), "popen of a newer kind"),
            (replacing('"CONV_2D"', '"CONV_9D"'), "CONV_9D.*Upgrade"),
            (lambda config: config.update(content=config["content"][:99]), "damaged"),
        ):
            for load in (storage.load, keras.models.load_model):
                with self.assertRaisesRegex(quantize.ModelError, message):
                    load(self.edited(edit))

    def test_other_files_are_not_quantized_models(self):
        keras.Sequential([keras.Input((2,)), L.Dense(1)]).save(self.path)
        for other in (self.path, self.folder, self.folder / "missing", __file__, source()):
            self.assertIsNone(storage.load(other))
        with self.assertRaisesRegex(quantize.ModelError, "already quantized"):
            quantize.prepare(FIXTURES / "format_1.keras", X)


if __name__ == "__main__":
    fixture = quantize.prepare(source(), X)
    assert sqnr(source()(X), fixture(X)) > 30
    fixture.save(FIXTURES / f"format_{encoding.FORMAT}.keras")
    np.save(FIXTURES / f"format_{encoding.FORMAT}.npy", fixture(X))
