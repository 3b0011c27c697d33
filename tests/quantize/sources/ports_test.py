"""The names and the order of inputs, outputs and states, and what belongs to a model."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import quantize
from quantize.sources import load
from tests.oracles import File, normal, sqnr
from tests.quantize.sources_helpers import run, spec


def names(ports):
    return [port.name for port in ports]


class Task(keras.Model):
    """Is to its preprocessor as a keras_hub task is."""

    def __init__(self, preprocessor):
        x = keras.Input((4, 4, 3), name="images")
        super().__init__(x, keras.layers.Conv2D(2, 3)(x))
        self.preprocessor = preprocessor

    def preprocess_samples(self, x):
        return self.preprocessor(x)


class PortsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(keras, tf_keras)
    def test_dicts_keep_their_declared_order(self, k):
        z, a = k.Input((4,), name="z"), k.Input((2,), name="a")
        model = k.Model({"z": z, "a": a}, {"y": k.layers.Dense(3)(z), "b": k.layers.Dense(5)(a)})
        data = {"a": normal(64, 2), "z": normal(64, 4)}
        qmodel, wanted = quantize.prepare(model, data, effort="fast"), model(data)
        file = File.export(qmodel)
        self.assertEqual(names([*file.report.inputs, *file.report.outputs]), list("zayb"))
        self.assertGreater(sqnr([wanted["y"], wanted["b"]], file(data["z"], data["a"])), 30)
        self.assertGreater(sqnr(wanted, qmodel(data)), 30)

    def test_a_functions_dicts_keep_their_order(self):
        @tf.function(input_signature=[{"z": spec(4), "a": spec(2)}])
        def function(x):
            return {"y": x["z"] * 2, "b": x["a"] + 1}

        program = load(function)
        self.assertEqual(names(program.inputs + program.outputs), list("zayb"))
        z, a = normal(3, 4), normal(3, 2)
        self.assertAllClose(run(program, [z, a]), [z * 2, a + 1])

    @parameterized.parameters((keras, False), (tf_keras, False), (tf_keras, True))
    def test_states_tell_h_from_c(self, k, is_saved):
        lstm = k.layers.LSTM(3, stateful=True, return_sequences=True, name="lstm")
        gru = k.layers.GRU(2, stateful=True, name="gru")
        model = k.Sequential([k.Input((2, 4), batch_size=1), lstm, gru])
        if is_saved:
            model.save(self.get_temp_dir())
        program = load(self.get_temp_dir() if is_saved else model, training=False)
        x = normal(1, 2, 4)
        after = run(program, [x], [state.write for state in program.states])
        model(x)
        wanted = dict(zip(["lstm/h", "lstm/c", "gru/h"], [*lstm.states, *gru.states]))
        self.assertLen(after, 3)
        for state, value in zip(program.states, after):
            self.assertAllClose(value, wanted[state.name.removeprefix(f"{model.name}/")].numpy())

    def test_a_layer_whose_name_starts_with_an_underscore(self):
        class _Square(keras.layers.Layer):
            def call(self, x):
                return x * x

        x, layer = keras.Input((4,)), _Square()
        program = load(keras.Model(x, layer(layer(x))))
        self.assertAllClose(run(program, [normal(2, 4)])[0], normal(2, 4) ** 4)

    def test_a_tasks_preprocessor_is_part_of_it(self):
        steps = keras.Sequential([keras.layers.Resizing(4, 4), keras.layers.Rescaling(1 / 255)])
        task = Task(steps)
        pixels = np.random.default_rng(0).integers(256, size=(32, 8, 8, 3), dtype=np.uint8)
        file = File.export(quantize.prepare(task, pixels, effort="fast"))
        self.assertGreater(sqnr(task(steps(pixels)), file(pixels)), 25)

    def test_text_is_refused_with_a_remedy(self):
        with self.assertRaisesRegex(quantize.ModelError, r"model.preprocessor\(texts\)"):
            quantize.prepare(Task(keras.layers.Identity()), np.array(["a cat", "a dog"]))
