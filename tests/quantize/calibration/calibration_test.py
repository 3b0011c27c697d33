"""Judges `effort="best"` from the exported file, on samples that calibration has not seen."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from quantize.ir.tuning import untuned
from quantize.simulation.executor import Executor
from tests import zoo
from tests.oracles import MODELS, File, normal, sqnr


def built(shape, *stack):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *stack])


def lopsided(*middle, **options):
    """Returns a net whose hidden channels differ a hundredfold in size, but not in importance."""
    first, last = layers.Conv2D(8, 3, activation="relu", **options), layers.DepthwiseConv2D(3)
    model = built((8, 8, 3), first, *middle, last)
    sizes = np.geomspace(1, 100, 8)
    first.kernel.assign(first.kernel * sizes)
    last.kernel.assign(last.kernel / sizes[:, None])
    return model


def smooth(count, width, seed):
    return normal(count, 6, seed=seed) @ normal(6, width, seed=7) + normal(count, width) / 20


def mlp():
    return built((32,), layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(4))


def weight_bits(qmodel):
    return [step.weights.bits for step in qmodel.plan.ops if step.kernel == "FULLY_CONNECTED"]


class BestEffortTest(tf.test.TestCase, parameterized.TestCase):
    def gain(self, model, seen, unseen, **options):
        """Returns the decibels by which the best effort's file beats the fast one's."""
        files = [
            File.export(quantize.prepare(model, seen, effort=effort, **options))
            for effort in ("best", "fast")
        ]
        inputs = tf.nest.flatten(unseen)
        return np.subtract(*(sqnr(model(unseen), file(*inputs)) for file in files))

    @parameterized.parameters(True, False)
    def test_narrow_channels_are_stretched(self, per_channel):
        x = normal(200, 8, 8, 3)
        model, rules = lopsided(), [quantize.Rule("", activation_bits=8)]
        options = {"per_channel": per_channel, "rules": rules}
        # Training from scratch equalizes nothing.
        best, fast, plain = (
            sqnr(
                model(x[150:]),
                File.export(quantize.prepare(model, x[:150], **options, **more))(x[150:]),
            )
            for more in ({}, {"effort": "fast"}, {"schedule": quantize.Schedule()})
        )
        self.assertGreater(min(best, fast), plain + 10)

    def test_rewrites_keep_the_float_function(self):
        keras.utils.set_random_seed(0)
        image = keras.Input((8, 8, 3))
        x = layers.Conv2D(8, 3, padding="same", activation="relu")(image)
        y = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="relu")(x)
        x = layers.MaxPool2D()(x + layers.Conv2D(8, 1, groups=2)(y))
        x = layers.Flatten()(layers.LeakyReLU()(layers.Conv2DTranspose(4, 2, 2)(x)))
        model = keras.Model(image, layers.Dense(5, "softmax")(x))
        for weights in model.weights:
            weights.assign(weights * np.geomspace(0.2, 2, weights.shape[-1]) + 0.05)
        x = normal(96, 8, 8, 3) / 4
        qmodel = quantize.prepare(model, x[:48])
        values = qmodel.parameter_values()
        self.assertContainsSubset({"input_scale", "shift"}, {n.split("/")[-1] for n in values})
        exact = Executor(qmodel.program, qmodel.plan, untuned(values)).run([x[48:]])
        self.assertAllClose(exact[0], model(x[48:]), atol=1e-4)

    def test_four_bit_weights_are_fitted(self):
        self.assertGreater(
            self.gain(mlp(), smooth(400, 32, 1), smooth(100, 32, 2), weight_bits=4), 8
        )

    @parameterized.parameters("squeeze_excite", "transformer_block", "siamese", "text_cnn")
    def test_sixteen_samples_do_no_harm(self, name):
        keras.utils.set_random_seed(0)
        model, shapes, dtypes = zoo.ZOO[name](keras)
        seen, unseen = (zoo.samples(shapes, dtypes, n, seed=n) for n in (16, 32))
        zoo.settle(model, seen)
        seen, unseen = (x if len(x) > 1 else x[0] for x in (seen, unseen))
        self.assertGreater(self.gain(model, seen, unseen), -0.5)

    def test_a_recurrent_cell_keeps_one_fitted_copy_of_its_weights(self):
        model = built((4, 32), layers.LSTM(32))
        x = smooth(1200, 32, 1).reshape(-1, 4, 32)
        self.assertGreater(self.gain(model, x[:250], x[250:], weight_bits=4), 3)
        best, fast = (quantize.prepare(model, x[:32], effort=e) for e in ("best", "fast"))
        self.assertLess(len(File.export(best).content), 1.02 * len(File.export(fast).content))

    def test_a_stateful_model(self):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input(batch_shape=(1, 1, 32)), layers.GRU(16, stateful=True), layers.Dense(8)]
        )
        x = smooth(80, 32, 1)[:, None]
        qmodels = [quantize.prepare(model, x, weight_bits=4, effort=e) for e in ("best", "fast")]
        exact = [model(sample[None]).numpy() for sample in x[:20]]
        best, fast = (
            sqnr(exact, [runner.run([sample[None]]) for sample in x[:20]])
            for runner in (qmodel.executor() for qmodel in qmodels)
        )
        self.assertGreater(best, fast + 3)

    def test_input_values_that_do_not_matter_are_clipped(self):
        model = built((8,), layers.Dense(16, "relu"), layers.Dense(4, "softmax"))
        kernel = model.layers[0].kernel
        kernel.assign(kernel * (np.arange(8) > 0)[:, None])
        x = normal(400, 8) * np.float32([60] + [1] * 7)
        self.assertGreater(self.gain(model, x[:300], x[300:]), 12)

    def test_a_shift_of_all_logits_costs_no_range(self):
        model = built((8,), layers.Dense(5, "softmax"))
        kernel = model.layers[0].kernel
        kernel.assign(kernel + 8 * normal(8, 1))
        x = normal(400, 8)
        self.assertGreater(self.gain(model, x[:300], x[300:]), 12)

    @parameterized.parameters(0, 1, 2)
    def test_what_training_alone_reads_is_not_rescaled(self, case):
        model = [
            lambda: lopsided(layers.Dropout(0.1)),
            lambda: lopsided(layers.GaussianNoise(0.1)),
            lambda: lopsided(activity_regularizer="l2"),
        ][case]()
        names = quantize.prepare(model, normal(32, 8, 8, 3)).parameter_values()
        self.assertEqual(any(name.endswith("output_scale") for name in names), case == 0)

    def test_pruned_weights_stay_zero(self):
        model = mlp()
        kernel = model.layers[1].kernel
        is_kept = normal(*kernel.shape) > 0
        kernel.assign(kernel * is_kept)
        x = smooth(200, 32, 1)
        qmodel = quantize.prepare(model, x, weight_bits=4)
        step = [step for step in qmodel.plan.ops if step.kernel == "FULLY_CONNECTED"][1]
        weights = qmodel.executor().simulator([x]).weights(step).values.numpy()
        self.assertIn("correction", " ".join(step.inputs[1].tensors()))
        self.assertFalse(weights[~is_kept].any())

    def test_small_layers_keep_8_bits_unless_a_rule_says_otherwise(self):
        x = smooth(8, 32, 1)
        self.assertEqual(weight_bits(quantize.prepare(mlp(), x, weight_bits=4)), [4, 4, 8])
        rules = [{"pattern": "", "weight_bits": 4}]
        self.assertEqual(weight_bits(quantize.prepare(mlp(), x, rules=rules)), [4, 4, 4])

    def test_training_starts_from_the_result_and_learns_scales(self):
        model, x = mlp(), smooth(128, 32, 1)
        qmodel = quantize.prepare(model, x, weight_bits=4)
        before = qmodel.parameter_values()
        for variable in qmodel.program.variables:
            self.assertAllEqual(before[variable.tensor], variable.value)
        self.assertGreater(sqnr(File.export(qmodel)(x), qmodel(x, training=True)), 40)
        qmodel.compile("adam", "mse")
        qmodel.train_on_batch(x, model(x))
        moved = [n for n, v in qmodel.parameter_values().items() if np.any(v != before[n])]
        self.assertEqual({n.split("/")[-1] for n in moved if "tuning/" in n}, {"log_reach"})

    @parameterized.parameters(
        (normal(1, 32),),
        (normal(2, 32),),
        (normal(80, 32) * 1e-20,),
    )
    def test_poor_samples_give_a_valid_file(self, x):
        model = mlp()
        (y,) = File.export(quantize.prepare(model, x, weight_bits=4))(x)
        self.assertAllClose(y, model(x), atol=0.5)

    def test_the_result_is_repeatable(self):
        model, x = lopsided(), normal(80, 8, 8, 3)
        first, second = (File.export(quantize.prepare(model, x, weight_bits=4)) for _ in range(2))
        self.assertEqual(first.content, second.content)

    def test_a_real_classifier_changes_half_as_often(self):
        if not MODELS.exists():
            self.skipTest("needs the shared models")
        x = np.load(MODELS / "speech_commands/arm_mfcc_49x10.npz")["x"]
        options = {"inputs": ["Mfcc"], "outputs": ["labels_softmax"]}
        path = MODELS / "arm_kws/CNN_S.pb"
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
            exact = [session.run("labels_softmax:0", {"Mfcc:0": [s]}).argmax() for s in x[-1500:]]
        changed = []
        for effort in ("best", "fast"):
            file = File.export(quantize.prepare(path, x[:500], effort=effort, **options))
            changed.append(np.mean(file(x[-1500:])[0].argmax(1) != exact))
        self.assertLess(changed[0], changed[1] / 2)
