"""A Program with its detours taken computes what the source does in training."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

from quantize.sources import load
from tests.quantize.sources_helpers import (
    function_of,
    inference_ops,
    normal,
    randomize,
    run,
    spec,
    values_of,
)

BOTH = parameterized.named_parameters(("keras3", keras), ("keras2", tf_keras))
L = keras.layers


def statistics(model):
    return [weight.numpy() for weight in model.weights if "moving" in weight.name]


class TrainingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("dropout", lambda: [L.Dense(4), L.Dropout(0.5), L.Dense(2)]),
        ("first_and_last", lambda: [L.GaussianNoise(1.0), L.Dense(4), L.Dropout(0.5)]),
        ("in_a_row", lambda: [L.SpatialDropout1D(0.5), L.GaussianDropout(0.3), L.Dense(2)]),
        ("recurrent", lambda: [L.LSTM(3, dropout=0.3, recurrent_dropout=0.3), L.Dense(2)]),
        (
            "augmentation",
            lambda: [L.Reshape((4, 4, 1)), L.RandomFlip(), L.RandomCrop(3, 3), L.Conv2D(2, 2)],
        ),
    )
    def test_masks_are_those_of_keras_step_after_step(self, layers):
        model = randomize(keras.Sequential([keras.Input((4, 4)), *layers()]))
        program, x = load(model), normal(6, 4, 4)
        self.assertIsNone(program.training.refusal)
        self.assertEmpty([op for op in inference_ops(program) if "Random" in op])
        updates, values = program.training.updates, values_of(program)
        step = function_of(program, training=True)
        for _ in range(2):
            y, *seeds = step(
                [tf.constant(x)], values, (program.outputs[0].tensor, *updates.values())
            )
            values |= dict(zip(updates, seeds))
            self.assertAllClose(y, model(x, training=True), atol=1e-5)
        self.assertAllClose(run(program, [x])[0], model(x, training=False), atol=1e-5)

    def test_keras_2_dropout_in_attention_and_recurrence(self):
        x = tf_keras.Input((3, 4))
        y = tf_keras.layers.MultiHeadAttention(1, 4, dropout=0.5)(x, x)
        model = tf_keras.Model(x, tf_keras.layers.GRU(2, dropout=0.5, recurrent_dropout=0.5)(y))
        program, x = load(model), normal(6, 3, 4)
        self.assertIsNone(program.training.refusal)
        self.assertAllClose(run(program, [x])[0], model(x), atol=1e-5)
        self.assertNotAllClose(run(program, [x], training=True)[0], model(x), atol=1e-3)

    def test_one_layer_on_two_dropouts_of_one_tensor(self):
        x, head = keras.Input((8,)), L.Dense(2)
        model = keras.Model(x, head(L.Dropout(0.5)(x)) + head(L.Dropout(0.5)(x)))
        program, x = load(model), normal(4, 8)
        self.assertAllClose(run(program, [x])[0], model(x))
        self.assertAllClose(run(program, [x], training=True)[0], model(x, training=True))

    def test_branch_that_inference_scales(self):
        first, second = tf.Variable(normal(3, 3)), tf.Variable(normal(3, 2))
        generator = tf.random.Generator.from_seed(1)

        def model(x, training=False):
            keep = tf.round(generator.uniform([tf.shape(x)[0], 1])) if training else 0.5
            return (x + keep * (x @ first)) @ second

        program, x = load(model, data_specs=spec(3)), normal(16, 3)
        self.assertAllClose(run(program, [x])[0], model(x))
        fetches = [program.outputs[0].tensor, *program.training.updates.values()]
        y, state = run(program, [x], fetches, training=True)
        self.assertAllClose(y, model(x, training=True))
        self.assertAllEqual(state, generator.state)

    @parameterized.product(k=(keras, tf_keras), axis=(-1, 1))
    def test_batch_norm_is_frozen_until_made_live(self, k, axis):
        tower = k.Sequential(
            [
                k.layers.Conv2D(3, 2),
                k.layers.BatchNormalization(axis, momentum=0.7),
                k.layers.Flatten(),
                k.layers.BatchNormalization(scale=False),
                k.layers.BatchNormalization(trainable=False),
            ]
        )
        inputs = [k.Input((3, 3, 2)), k.Input((3, 3, 2))]
        model = randomize(k.Model(inputs, tower(inputs[0]) * tower(inputs[1])))
        data = [normal(5, 3, 3, 2), normal(5, 3, 3, 2, seed=1)]
        program = load(model)
        self.assertEmpty(program.training.detours)
        self.assertEmpty(program.training.updates)
        self.assertAllClose(run(program, data, training=True)[0], model(data), atol=1e-4)

        values = values_of(program)
        kernel = next(v.tensor for v in program.variables if v.value.ndim == 4)
        fetches = (program.outputs[0].tensor, *program.training.norm_updates.values())
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(values[kernel])
            live = function_of(program, live_norms=True)
            y, *updated = live(list(map(tf.constant, data)), values, fetches)
            expected = model(data, training=True)
            losses = [tf.reduce_sum(tf.sin(result)) for result in (y, expected)]
        self.assertAllClose(y, expected, atol=1e-4)
        gradient = tape.gradient(losses[1], model.trainable_weights[0])
        self.assertAllClose(tape.gradient(losses[0], values[kernel]), gradient, atol=1e-3)
        self.assertLen(updated, 4)
        for value in updated:
            gaps = [np.abs(value - s).max() for s in statistics(model) if s.shape == value.shape]
            self.assertLess(min(gaps), 1e-5)

    @BOTH
    def test_losses_and_an_unchanged_source(self, k):
        class Penalized(k.layers.Layer):
            def call(self, x):
                self.add_loss(tf.reduce_mean(x**2))
                return x

        dense = k.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        layers = [dense, Penalized(), k.layers.BatchNormalization(), k.layers.Dropout(0.5, seed=3)]
        model, x = k.Sequential([k.Input((3,)), *layers]), normal(5, 3)
        model(x)
        losses, variables = np.array(model.losses), [v.numpy() for v in model.variables]
        program = load(model)
        self.assertAllEqual(np.array(model.losses), losses)
        for variable, before in zip(model.variables, variables):
            self.assertAllEqual(variable.numpy(), before)
        self.assertAllClose(sum(run(program, [x], program.training.losses)), losses.sum())
        self.assertEqual(load(model).graph_def, program.graph_def)

    def test_dropout_on_one_part_of_a_split(self):
        def model(x, training=False):
            return tf.nn.dropout(tf.split(x, [1, 2], 1)[1], 0.5 if training else 0.0)

        program = load(model, data_specs=spec(3))
        self.assertEqual(program.outputs[0].shape, (None, 2))
        self.assertIn(0, run(program, [normal(32, 3)], training=True)[0])

    def test_what_cannot_be_matched_is_a_refusal(self):
        weight = tf.Variable(normal(3, 3))

        def transposing(x, training=False):
            return tf.matmul(x, weight, transpose_b=training)

        def failing(x, training=False):
            assert not training, "needs labels"
            return x @ weight

        for model, cause in ((transposing, "uses weights"), (failing, "needs labels")):
            program = load(model, data_specs=spec(3))
            self.assertIn(cause, program.training.refusal)
            self.assertAllClose(run(program, [normal(2, 3)])[0], model(normal(2, 3)))
        self.assertIsNone(load(failing, data_specs=spec(3), training=False).training.refusal)

    def test_keras_2_saved_model_keeps_its_training_mode(self):
        k = tf_keras
        inputs = [k.Input((3,), name="z"), k.Input((2,), name="a")]
        y = k.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(inputs[0])
        y = k.layers.BatchNormalization()(y)
        other = k.layers.Dropout(0.5, name="b")(k.layers.Dense(8, trainable=False)(inputs[1]))
        model = randomize(k.Model(inputs, [k.layers.ReLU(name="y")(y), other]))
        model.save(self.get_temp_dir())
        z, a = normal(6, 3), normal(6, 2)
        inferred, trained = model([z, a]), model([z, a], training=True)
        for source in (self.get_temp_dir(), tf.saved_model.load(self.get_temp_dir())):
            program = load(source)
            self.assertIsNone(program.training.refusal)
            order = [["y", "b"].index(p.name) for p in program.outputs]
            x = [{"z": z, "a": a}[p.name] for p in program.inputs]
            self.assertEqual(sum(v.trainable for v in program.variables), 4)
            self.assertAllClose(run(program, x), [inferred[i] for i in order], atol=1e-5)
            results = run(program, x, training=True, live_norms=True)
            y, dropped = (results[i] for i in order)
            self.assertAllClose(y, trained[0], atol=1e-5)
            self.assertIn(0, dropped)
            self.assertAllClose(sum(run(program, x, program.training.losses)), sum(model.losses))
