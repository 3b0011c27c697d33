"""A quantized model trains as its source would. The oracle is the source, run by Keras."""

import gc
import warnings
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.platform import tf_logging

import quantize
from tests.oracles import File, normal, sqnr
from tests.quantize.sources_helpers import randomize

L = keras.layers


def sequential(shape, *layers):
    return randomize(keras.Sequential([keras.Input(shape), *layers]))


def prepare(model, data, **options):
    return quantize.prepare(model, data, **{"effort": "fast", **options})


def gradients(model, x):
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(model(x, training=True))
        loss = sum(tf.reduce_mean(tf.sin(y)) for y in outputs) + sum(model.losses)
    return tape.gradient(loss, model.trainable_variables)


class TrainingTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    @parameterized.named_parameters(
        ("dropout", lambda: [L.Dense(8, "relu"), L.Dropout(0.2), L.Dense(2)]),
        ("input_and_output", lambda: [L.GaussianNoise(0.2), L.Dense(4), L.Dropout(0.5)]),
        ("before_relu", lambda: [L.Dense(8), L.Dropout(0.5), L.ReLU()]),
        ("before_norm", lambda: [L.Conv1D(8, 2), L.Dropout(0.5), L.BatchNormalization(), L.ReLU()]),
        (
            "twice_in_a_layer",
            lambda: [
                L.Dense(8),
                L.GaussianNoise(1.0),
                L.BatchNormalization(),
                L.Dropout(0.5),
                L.ReLU(6.0),
            ],
        ),
        ("zero_state", lambda: [L.LSTM(3, dropout=0.1, recurrent_dropout=0.1)]),
        (
            "augmentation",
            lambda: [L.Reshape((4, 4, 1)), L.RandomFlip(), L.RandomZoom(0.2), L.Conv2D(2, 2)],
        ),
    )
    def test_random_layers_act_as_in_keras_call_after_call(self, layers):
        model, x = sequential((4, 4), *layers()), normal(64, 4, 4)
        for layer in model.layers:  # Their statistics are frozen in fine-tuning.
            layer.trainable = not isinstance(layer, L.BatchNormalization)
        qmodel = prepare(model, 1.2 * x)
        results = [qmodel(x, training=True) for _ in range(2)]
        for result in results:
            self.assertGreater(sqnr(model(x, training=True), result), 25)
        self.assertLess(sqnr(*results), 22)
        self.assertGreater(sqnr(model(x, training=False), qmodel(x)), 25)

    def test_another_size_in_training_is_refused(self):
        def model(x, training=False):
            return tf.reduce_mean(tf.image.random_crop(x, [4, 3]) if training else x, 1)

        qmodel = prepare(model, x := normal(4, 5))
        with self.assertRaisesRegex(quantize.ModelError, "data pipeline"):
            qmodel(x, training=True)

    def test_dropout_acts_inside_layers_that_stay_float(self):
        model = sequential((4,), L.Dense(8, name="a"), L.Dropout(0.5), L.Dense(3, name="b"))
        x = normal(32, 4)
        qmodel = prepare(model, x, rules=[(".", "float")])
        self.assertAllClose(qmodel(x, training=True), model(x, training=True), atol=1e-5)

    def test_losses_and_gradients_are_those_of_the_source(self):
        class Penalized(L.Layer):
            def call(self, x):
                self.add_loss(tf.reduce_mean(x**2))
                return x

        dense = L.Dense(8, kernel_regularizer="l2", activity_regularizer="l1")
        model = sequential((4,), dense, L.Dropout(0.5), Penalized(), L.ReLU())
        x = normal(32, 4)
        qmodel = prepare(model, x)
        qmodel(x), model(x)
        self.assertAllClose(sum(qmodel.losses), sum(model.losses), rtol=0.01)
        for ours, theirs in zip(gradients(qmodel, x), gradients(model, x)):
            self.assertGreater(sqnr(theirs, ours), 20)

    def test_fit_keeps_frozen_layers_constraints_and_the_source(self):
        mask = tf.constant(normal(16, 16) > 0)

        class Pruned(keras.constraints.Constraint):
            def __call__(self, w):
                return tf.where(mask, w, 0.0)

        model = sequential(
            (4,),
            L.Dense(16, trainable=False, name="frozen"),
            L.BatchNormalization(name="norm"),
            L.Dense(16, "relu", kernel_constraint=Pruned(), name="pruned"),
            L.Dropout(0.1),
            L.Dense(2, kernel_constraint="non_neg", name="last"),
        )
        x, before = normal(32, 4), [v.numpy() for v in model.variables]
        qmodel = quantize.prepare(model, x)
        start = {v.name: v.numpy() for v in qmodel.weights}
        qmodel.compile(keras.optimizers.AdamW(0.01), "mse")
        qmodel.fit(x, normal(32, 2), verbose=0)
        weights = {v.name.removeprefix(model.name + "."): v for v in qmodel.weights}
        changed = {k for k, v in weights.items() if not np.array_equal(v, start[v.name])}
        self.assertContainsSubset({"norm.gamma", "pruned.bias", "range_stretch"}, changed)
        self.assertEmpty([name for name in changed if "frozen" in name or "moving" in name])
        self.assertAllGreaterEqual(weights["last.kernel"].numpy(), 0)
        self.assertAllEqual(weights["pruned.kernel"].numpy() != 0, mask)
        for variable, value in zip(model.variables, before):
            self.assertAllEqual(variable.numpy(), value)

    @parameterized.parameters(list, dict)
    def test_losses_and_metrics_go_by_output_name(self, kind):
        # "inputs" and "bounds" are what TensorFlow would call a function's arguments.
        a, b = keras.Input((3,), name="inputs"), keras.Input((2,), name="bounds")
        hidden = L.Dense(8, "relu")(L.Concatenate()([a, b]))
        z, c = L.Dense(1, name="z")(hidden), L.Dense(3, "softmax", name="c")(hidden)
        ends = ([a, b], [z, c]) if kind is list else ({"inputs": a, "bounds": b}, {"z": z, "c": c})
        model, x = keras.Model(*ends), {"inputs": normal(32, 3), "bounds": normal(32, 2)}
        y = {"z": normal(32, 1), "c": np.arange(32) % 3}
        qmodel = prepare(model, x)
        self.assertIsInstance(qmodel(x), kind)
        scores = []
        for each in (model, qmodel):
            losses = {"z": "mse", "c": "sparse_categorical_crossentropy"}
            each.compile("adam", losses, {"z": 0.5, "c": 2.0}, {"z": "mae"})
            scores.append(each.fit(x, y, verbose=0, shuffle=False).history)
        self.assertAllClose(*scores, rtol=0.02)
        with self.assertRaisesRegex(quantize.DataError, "inputs are"):
            qmodel({"inputs": x["inputs"], "typo": x["bounds"]})

    @parameterized.parameters(((4, 6),), ((1, 6),), ((6,),))
    def test_any_batch_size_on_a_graph_with_its_own(self, shape):
        weight = tf.Variable(normal(6, 6))
        generator = tf.random.Generator.from_seed(0)
        offsets = normal(*shape)  # One for each row of the batch, which fixes its size.

        def function(x, training=False):
            y = tf.reshape(tf.reshape(x + offsets, [-1, 6]) @ weight, shape)
            return y * tf.round(generator.uniform(shape)) if training else y

        traced = tf.function(function, input_signature=[tf.TensorSpec(shape)])
        x = normal(12, 6)
        qmodel = prepare(traced, x)
        expected = np.reshape([function(piece) for piece in x.reshape(-1, *shape)], x.shape)
        self.assertGreater(sqnr(expected[:7], qmodel.predict(x[:7], verbose=0)), 30)
        masks = qmodel(x, training=True).numpy() != 0
        self.assertNotAllEqual(masks[:4], masks[4:8])
        qmodel.compile(keras.optimizers.Adam(0.05), "mse")
        losses = qmodel.fit(x, 0 * x, batch_size=5, epochs=4, verbose=0).history["loss"]
        self.assertLess(np.square(qmodel(x)).mean(), 0.7 * np.square(expected).mean(), losses)

    def test_state_carries_over_between_calls(self):
        model = keras.Sequential([keras.Input((2, 3), 4), L.GRU(4, stateful=True)])
        x = normal(8, 2, 3)
        qmodel = prepare(model, x)
        expected = np.concatenate([model(x[:4]), model(x[4:])])
        actual = np.concatenate([qmodel(x[:4]), qmodel(x[4:])])
        self.assertGreater(sqnr(expected, actual), 25)
        qmodel.reset_states()
        self.assertAllEqual(qmodel(x), actual)
        qmodel.compile("adam", "mse")
        qmodel.fit(x, 0 * expected, batch_size=4, shuffle=False, verbose=0)
        qmodel.reset_states()
        self.assertLess(np.square(qmodel(x)).mean(), np.square(actual).mean())

    def test_branch_on_the_data_trains(self):
        weight = tf.Variable(normal(3, 3))

        def model(x):
            y = x @ weight
            return tf.cond(tf.reduce_sum(x) > 0, lambda: 2 * y, lambda: y @ weight)

        x = normal(8, 3)
        qmodel = prepare(model, x, allow_float=True)
        for batch in (x, -x):
            self.assertGreater(sqnr(model(batch), qmodel(batch)), 15)
        self.assertGreater(np.abs(gradients(qmodel, x)[0]).sum(), 0)

    def test_padded_steps_stay_out_of_the_loss(self):
        layers = [L.Embedding(4, 4, mask_zero=True), L.Dense(2)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        x = np.arange(24, dtype=np.int32).reshape(8, 3) % 4
        y = np.where(x == 0, 100, 0)[..., None] + normal(8, 3, 2)
        qmodel, expected = prepare(model, x), keras.losses.MeanSquaredError()(y, model(x))
        qmodel.compile(loss="mse")
        self.assertLess(expected, 2)
        self.assertAllClose(qmodel.evaluate(x, y, verbose=0), expected, rtol=0.01)

    def test_masked_rnn_computes_no_step_for_its_shape_alone(self):
        layers = [L.Embedding(4, 4, mask_zero=True), L.GRU(5)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        x = np.arange(24, dtype=np.int32).reshape(8, 3) % 4
        qmodel = prepare(model, x)
        self.assertGreater(sqnr(model(x), qmodel(x)), 25)
        (function,) = qmodel._simulation._functions.values()
        outputs = [y.op.name for y in function.outputs]
        needed = tf.compat.v1.graph_util.extract_sub_graph(function.graph.as_graph_def(), outputs)
        self.assertEmpty(
            [n.name for n in needed.node if n.op == "Tanh" and "quantized" not in n.name]
        )

    def test_no_warnings_and_nothing_left_behind(self):
        first, second = tf.Variable(normal(3, 3)), tf.Variable(normal(3, 3))
        x, alive = normal(8, 3), []

        def model(x):
            return tf.stop_gradient(x @ first) @ second

        with warnings.catch_warnings(), mock.patch.object(tf_logging, "warning") as warning:
            warnings.simplefilter("error", UserWarning)
            for _ in range(6):
                qmodel = prepare(model, x)
                qmodel(x)
                alive.append(weakref.ref(qmodel))
            qmodel.compile("adam", "mse")
            qmodel.fit(x, x, verbose=0)
        warning.assert_not_called()
        self.assertAllEqual(qmodel.parameters[0], first)
        self.assertNotAllEqual(qmodel.parameters[1], second)
        gc.collect()
        self.assertEmpty([ref for ref in alive[:-1] if ref()])

    def test_summary(self):
        lines = []
        prepare(sequential((4,), L.Dense(3, name="only")), normal(8, 4)).summary(
            print_fn=lines.append
        )
        self.assertRegex("\n".join(lines), r"(?s)FULLY_CONNECTED +W8A8 +only.*Trainable params: 15")

    def test_own_train_step_is_never_dropped_in_silence(self):
        class Doubling(keras.Model):
            def train_step(self, data):
                return keras.Model.train_step(self, (data[0], 2 * data[1]))

        inputs, x = keras.Input((3,)), normal(8, 3)
        qmodel = prepare(Doubling(inputs, L.Dense(3)(inputs)), x)
        qmodel.compile(keras.optimizers.SGD(0.0), "mse")
        with self.assertRaisesRegex(quantize.ModelError, "own train_step.*train_like"):
            qmodel.fit(x, x, verbose=0)
        for model_class, factor in ((Doubling, 2), (keras.Model, 1)):
            qmodel.train_like(model_class)
            loss = qmodel.fit(x, x, verbose=0).history["loss"][0]
            self.assertAllClose(loss, np.square(qmodel(x) - factor * x).mean(), rtol=1e-4)


class SetupsTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.y = normal(32, 6, 6, 2), normal(32, 2, seed=1)

    def make(self):
        keras.utils.set_random_seed(0)
        layers = [L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), L.Flatten(), L.Dense(2)]
        qmodel = prepare(sequential((6, 6, 2), *layers), self.x)
        return qmodel, keras.optimizers.SGD(0.002)

    def fitted(self, **options):
        qmodel, optimizer = self.make()
        qmodel.compile(optimizer, "mse", **options)
        before = qmodel.evaluate(self.x, self.y, verbose=0)
        qmodel.fit(self.x, self.y, epochs=3, shuffle=False, verbose=0)
        self.assertLess(qmodel.evaluate(self.x, self.y, verbose=0), 0.9 * before)
        return qmodel

    def test_loops_and_compilers_agree_with_fit(self):
        expected = self.fitted().get_weights()
        results = [self.fitted(jit_compile=True), self.fitted(run_eagerly=True)]
        for wrap in (lambda f: f, tf.function):
            qmodel, optimizer = self.make()

            def step(qmodel=qmodel, optimizer=optimizer):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(qmodel(self.x, training=True) - self.y))
                variables = qmodel.trainable_variables
                optimizer.apply(tape.gradient(loss, variables), variables)

            step = wrap(step)
            for _ in range(3):
                step()
            results.append(qmodel)
        for qmodel in results:
            self.assertAllClose(qmodel.get_weights(), expected, atol=2e-4)

    @parameterized.parameters("mixed_float16", "mixed_bfloat16", "bfloat16")
    def test_policies(self, policy):
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_dtype_policy(policy)
        qmodel = self.fitted()
        file = File.export(qmodel)
        self.assertNotIn("FLOAT32", file.types)
        self.assertAllClose(file(self.x)[0], qmodel(self.x), atol=2.01 * file.output_steps[0])

    def test_standard_callbacks(self):
        qmodel, optimizer = self.make()
        folder, C = self.get_temp_dir(), keras.callbacks
        qmodel.compile(optimizer, "mse", steps_per_execution=2)
        callbacks = [
            C.ModelCheckpoint(f"{folder}/best.keras", save_best_only=True),
            C.EarlyStopping(restore_best_weights=True, patience=3),
            C.ReduceLROnPlateau(),
            C.BackupAndRestore(f"{folder}/backup"),
            C.TensorBoard(f"{folder}/logs", histogram_freq=1),
        ]
        data = self.x, self.y
        qmodel.fit(*data, 8, 2, validation_data=data, callbacks=callbacks, verbose=0)
        self.assertAllEqual(keras.models.load_model(f"{folder}/best.keras")(self.x), qmodel(self.x))
