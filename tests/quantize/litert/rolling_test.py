"""Recurrent layers as loops: against float TensorFlow, and against the steps written out."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType

import quantize
from tests import runtimes
from tests.oracles import MODELS, File, normal, sqnr
from tests.quantize.memory.support import on_builds

REFERENCE = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}


class NormalizedCell(keras.layers.Layer):
    """Its output is not its state."""

    state_size, output_size = 6, 2

    def build(self, shape):
        self.mix, self.head = keras.layers.Dense(6), keras.layers.Dense(2)
        self.norm = keras.layers.LayerNormalization()
        self.call(keras.ops.zeros((1, shape[-1])), [keras.ops.zeros((1, 6))])

    def call(self, x, states):
        state = keras.ops.tanh(self.norm(self.mix(keras.ops.concatenate([x, *states], -1))))
        return self.head(state), [state]


def decoded(L, x):
    _, *states = L.LSTM(6, return_state=True)(x)
    return L.LSTM(6, return_sequences=True)(x, initial_state=states)


def by_hand(L, x):
    mix, state = L.Dense(6, "tanh"), L.Dense(6)(x[:, 0])
    for step in range(1, x.shape[1]):
        state = mix(L.Concatenate()([x[:, step], state]))
    return state


NETWORKS = {
    "lstm": lambda L, x: L.LSTM(6)(x),
    "gru": lambda L, x: L.GRU(6, return_sequences=True)(x),
    "masked": lambda L, x: L.LSTM(6, go_backwards=True)(L.Masking()(x)),
    "both_ways": lambda L, x: L.Bidirectional(L.GRU(6, return_sequences=True))(L.Masking()(x)),
    "stacked": lambda L, x: L.Bidirectional(L.LSTM(6))(L.GRU(6, return_sequences=True)(x)),
    "dropout": lambda L, x: L.LSTM(6, dropout=0.1, recurrent_dropout=0.1)(x),
    "unrolled": lambda L, x: L.GRU(6, unroll=True)(x),
    "simple": lambda L, x: L.SimpleRNN(6, "relu")(x),
    "decoder": decoded,
    "custom": lambda L, x: L.RNN(NormalizedCell(), return_sequences=True)(x),
    "by_hand": by_hand,
}


def prepared(network, steps, library=keras, features=3, **options):
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    inputs = library.Input((steps, features))
    model = library.Model(inputs, library.layers.Dense(3)(network(library.layers, inputs)))
    x = normal(16, steps, features)
    x[::2, -2:] = 0
    options = {"target": "tflite-micro", "effort": "fast", **options}
    return model, x, quantize.prepare(model, x, **options)


def count_ops(file):
    return sum(file.report.ops.values())


class RollingTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, name, library):
        model, x, qmodel = prepared(NETWORKS[name], 7, library)
        file, shorter = File.export(qmodel), File.export(prepared(NETWORKS[name], 5, library)[2])
        self.assertIn("WHILE", file.ops)
        self.assertEqual(count_ops(file), count_ops(shorter))
        self.assertGreater(sqnr(model(x), file(x)), 25)
        self.assertGreater(sqnr(qmodel(x), file(x)), 38)
        for build in filter(runtimes.is_available, runtimes.BUILDS):
            self.assertGreater(sqnr(file(x), runtimes.run_on(build, file, x)), 38, build)

    def test_does_not_grow(self):
        self.check("lstm", keras)

    @parameterized.parameters(
        *((name, keras) for name in NETWORKS if name != "lstm"),
        *((name, tf_keras) for name in NETWORKS if name != "custom"),
    )
    @pytest.mark.slow
    def test_no_form_grows(self, name, library):
        self.check(name, library)

    @parameterized.parameters(8, 16)
    @pytest.mark.slow
    def test_litert_loop_gives_the_written_out_results(self, bits):
        def network(L, x):
            return L.SimpleRNN(6, return_sequences=True, go_backwards=True)(x)

        _, x, qmodel = prepared(network, 16, target="litert", activation_bits=bits)
        file, written_out = File.export(qmodel), File.export(qmodel, batch_size=None)
        self.assertIn("WHILE", file.ops)
        self.assertNotIn("WHILE", written_out.ops)
        self.assertAllEqual(file(x, **REFERENCE), written_out(x, **REFERENCE))
        for wheel in filter(runtimes.is_available, runtimes.WHEELS):
            self.assertGreater(sqnr(file(x), runtimes.run_on(wheel, file, x)), 38, wheel)

    @parameterized.parameters("litert", "ethos-u")
    def test_short_loops_are_written_out(self, target):
        qmodel = prepared(NETWORKS["simple"], 4, target=target)[2]
        self.assertNotIn("WHILE", File.export(qmodel).ops)

    def test_a_repeated_block_is_no_recurrence(self):
        def network(L, x):
            block = L.Dense(3, "relu")
            return block(block(block(block(x))))

        self.assertEqual({op.bits for op in prepared(network, 4)[2].plan.ops}, {8})

    @parameterized.parameters("LSTM", "GRU")
    @pytest.mark.slow
    def test_fits_a_small_device(self, layer):
        runtimes.available(self, runtimes.BUILDS)
        model, _, qmodel = prepared(lambda L, x: getattr(L, layer)(40)(x), 80, features=10)
        file = File.export(qmodel)
        self.assertLess(len(file.content) - model.count_params(), 12 * 1024)
        _, arenas = on_builds(file.content, [np.zeros((1, 80, 10), np.int8)], runs=1)
        self.assertLess(max(arenas), 20 * 1024)

    @parameterized.parameters(("Basic_LSTM_S", 1), ("GRU_S", 2))
    @pytest.mark.slow
    def test_keyword_models(self, name, stride):
        if not MODELS.exists():
            self.skipTest("There are no shared models.")
        clips = np.load(MODELS / "speech_commands/arm_mfcc_49x10.npz")
        x, labels = clips["x"][:400, ::stride], clips["y"][:400]
        ends = {"inputs": ["Mfcc"], "outputs": ["labels_softmax"], "input_shapes": [x[:1].shape]}
        path = MODELS / f"arm_kws/{name}.pb"
        file = File.export(quantize.prepare(path, x[:100], target="tflite-micro", **ends))
        self.assertLess(count_ops(file), 60)
        self.assertGreater(np.mean(file(x)[0].argmax(1) == labels), 0.8)
