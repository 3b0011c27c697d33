"""Training from scratch, and the callback that watches it."""

import pathlib

import keras
import numpy as np
import tensorflow as tf

import quantize
from tests.oracles import File, normal, sqnr

L = keras.layers


def network(dropout=0.1):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((6, 3)),
            L.Conv1D(8, 3, use_bias=False),
            L.BatchNormalization(momentum=0.2, name="norm"),
            L.ReLU(),
            L.Dropout(dropout),
            L.Activation("gelu"),
            L.Flatten(),
            L.Dense(2),
        ]
    )


def named(qmodel, suffix):
    return next(v.numpy() for v in qmodel.weights if v.name.endswith(suffix))


class ScheduleTest(tf.test.TestCase):
    def test_float_then_rounded_then_frozen(self):
        model, x = network(), 30 * normal(64, 6, 3) + 10
        qmodel = quantize.prepare(model, x, schedule=quantize.Schedule(2, 4))
        for step in range(6):
            before = named(qmodel, "moving_mean"), qmodel.bounds().numpy()
            with tf.GradientTape() as tape:
                y = qmodel(x, training=True)
            stretch = tape.gradient(y, qmodel.range_stretch)
            if step < 4:
                closeness = sqnr(model(x, training=True), y)
                self.assertBetween(closeness, *((80, np.inf) if step < 2 else (25, 60)))
                mean = model.get_layer("norm").moving_mean.numpy()
                self.assertAllClose(named(qmodel, "moving_mean"), mean, atol=0.1)
            else:
                self.assertAllEqual(named(qmodel, "moving_mean"), before[0])
                self.assertAllEqual(qmodel.bounds(), before[1])
            self.assertEqual(np.any(stretch), step >= 4)
        # Calibration saw activations 30 times larger, so the ranges must have followed.
        self.assertGreater(sqnr(model(x), qmodel(x)), 22)

    def test_statistics_may_freeze_before_the_delay_ends(self):
        model, x = network(), normal(16, 6, 3)
        qmodel = quantize.prepare(model, x, schedule=quantize.Schedule(3, 1))
        model(x, training=True), qmodel(x, training=True)
        model.get_layer("norm").trainable = False
        self.assertAllClose(qmodel(x, training=True), model(x, training=True), atol=1e-4)

    def test_learns_from_scratch_and_exports(self):
        x = normal(256, 6, 3)
        y = (x[:, :3, 0].sum(1) > 0).astype(np.int32)
        qmodel = quantize.prepare(network(), x, schedule=quantize.Schedule(20, 60))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        qmodel.compile(keras.optimizers.Adam(0.01), loss)
        logger = quantize.QuantizationLogger(x, self.get_temp_dir())
        logs = qmodel.fit(x, y, epochs=10, callbacks=[logger], verbose=0).history
        file = File.export(qmodel)
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(np.mean(file(x)[0].argmax(1) == y), 0.95)
        self.assertEqual(logs["sqnr"], [figures["sqnr"] for figures in logger.history])
        written = {
            (event.step, value.tag): value.simple_value
            for path in pathlib.Path(self.get_temp_dir()).glob("quantization/*")
            for event in tf.compat.v1.train.summary_iterator(str(path))
            for value in event.summary.value
        }
        self.assertAllClose({tag: written[9, tag] for tag in logger.history[9]}, logger.history[9])

    def test_masked_attention_keeps_its_ranges_tight(self):
        inputs, x = keras.Input((4, 8)), normal(32, 4, 8)
        attention = L.MultiHeadAttention(2, 4)(inputs, inputs, use_causal_mask=True)
        model = keras.Model(inputs, attention)
        qmodel = quantize.prepare(model, x / 2, schedule=quantize.Schedule())
        qmodel(x, training=True)
        self.assertGreater(sqnr(model(x), qmodel(x)), 25)

    def test_logger_counts_what_is_clipped(self):
        model = keras.Sequential([keras.Input((1,), name="x"), L.Dense(1)])
        x = np.linspace(-1, 1, 100, dtype=np.float32)[:, None]
        qmodel = quantize.prepare(model, x, effort="fast")
        qmodel.compile(keras.optimizers.SGD(0.0), "mse")
        logger = quantize.QuantizationLogger(2 * x)
        qmodel.fit(x, x, callbacks=[logger], verbose=0)
        (figures,) = logger.history
        expected = {"clipped/x": 0.5, "low/x": -1, "high/x": 1}
        self.assertAllClose({key: figures[key] for key in expected}, expected, atol=0.02)
        self.assertAllClose(figures["sqnr"], sqnr(model(2 * x), qmodel(2 * x)), atol=0.01)

    def test_bad_schedules(self):
        for options in ({"quant_delay": -1}, {"freeze_bn_delay": 0.5}, {"ema_decay": 1}):
            with self.assertRaisesRegex(quantize.QuantizeError, next(iter(options))):
                quantize.Schedule(**options)
        with self.assertRaisesRegex(quantize.QuantizeError, "quantize.Schedule"):
            quantize.prepare(network(), normal(4, 6, 3), schedule=100)

    def test_compiles_with_xla(self):
        x, results = normal(16, 6, 3), []
        for jit_compile in (False, True):
            qmodel = quantize.prepare(network(dropout=0), x, schedule=quantize.Schedule(1, 2))
            qmodel.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
            results.append(qmodel.fit(x, x[:, 0, :2], epochs=4, shuffle=False, verbose=0).history)
        self.assertAllClose(*results, rtol=0.01)
