"""Every export is measured against the float model, and a far file is not written in silence."""

import functools
import os
import re
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal
from tests.quantize.inspection_helpers import blobs, classifier, converted, scratch

L = keras.layers
X = normal(200, 4)


def traced(function, *shape):
    return tf.function(function, input_signature=[tf.TensorSpec(shape, name="x")], autograph=False)


def read(path):
    with open(path, "rb") as file:
        return File(file.read())


@functools.cache
def cancelling():
    """A model whose result is a small difference of large numbers: too small for 16 bits."""
    x = keras.Input((4,))
    spread, gather = L.Dense(8, name="spread"), L.Dense(4, use_bias=False, name="gather")
    model = keras.Model(x, gather(L.Activation("leaky_relu", name="kink")(spread(x))))
    eye = np.eye(4)
    spread.set_weights([np.hstack([eye, -eye]), np.full(8, 3e5)])
    gather.set_weights([np.vstack([eye, -eye])])
    return model


class ReportTest(tf.test.TestCase, parameterized.TestCase):
    def test_leads_with_figures_from_samples_that_tuning_did_not_fit(self):
        model, (x, y) = classifier(), blobs()
        qmodel = quantize.prepare(model, (x, y), weight_bits=5)
        file = File.export(qmodel)
        (held,) = qmodel.examples.inputs
        wanted, (actual,) = model(held).numpy(), file(held)
        share = np.mean((wanted - actual) ** 2 / wanted.var(0, ddof=1))
        self.assertNear(file.report.sqnr, -10 * np.log10(share), 0.01)
        self.assertEqual(file.report.changed, np.mean(wanted.argmax(1) != actual.argmax(1)))
        self.assertRegex(str(file.report), r"^.*\n.*float model, on 8\d .*\n +logits: .*changed")

    def test_says_when_tuning_saw_the_samples(self):
        report = File.export(quantize.prepare(classifier(), blobs(10))).report
        self.assertIn("on 10 samples, of which tuning saw 8", str(report))

    def test_says_when_nothing_was_measured(self):
        converted()[1].save(path := scratch("q.keras"))
        report = File.export(keras.saving.load_model(path)).report
        self.assertIsNone(report.sqnr)
        self.assertIn("not measured", str(report))

    def test_gives_what_each_port_holds(self):
        data = np.linspace(-1, 4.1, 256, dtype=np.float32)[:, None]
        qmodel = quantize.prepare(traced(tf.nn.relu, None, 1), data, effort="fast")
        self.assertRegex(str(File.export(qmodel).report), r"input x: .* holds -1 to 4.1\n")

    @parameterized.named_parameters(
        ("class numbers", lambda x: tf.argmax(x, 1)),
        ("whole numbers", lambda x: tf.cast(30 * x, tf.int32)),
        ("a mask", lambda x: x > 0.3),
        ("masked scores", lambda x: x + tf.constant([0, 0, -1e9, 0])),
        ("no batch axis", tf.reduce_sum),
        ("mixed samples", lambda x: x - tf.reduce_max(x)),
        ("the largest few", lambda x: tuple(tf.math.top_k(x, 2))),
        ("a random draw", lambda x: x + tf.random.normal(tf.shape(x))),
        ("a constant", lambda x: (x, tf.ones_like(x))),
        ("a size that varies", lambda x: tf.boolean_mask(x, x > 0.2)),
    )
    def test_sound_outputs_pass(self, function):
        qmodel = quantize.prepare(traced(function, None, 4), X, effort="fast", allow_float=True)
        with warnings.catch_warnings(action="error"):
            self.assertIsNotNone(quantize.export(qmodel, scratch("model.tflite")).sqnr)

    @parameterized.parameters({"batch_size": 7}, {"batch_size": None}, {"input_shapes": (1, 9, 4)})
    def test_any_shape_is_measured(self, **options):
        model = keras.Sequential([keras.Input((None, 4)), L.Dense(3)])
        qmodel = quantize.prepare(model, normal(40, 5, 4), effort="fast")
        self.assertNear(
            File.export(qmodel, **options).report.sqnr, File.export(qmodel).report.sqnr, 1
        )


class RefusalTest(tf.test.TestCase, parameterized.TestCase):
    def prepare(self, **options):
        with warnings.catch_warnings(action="ignore"):
            return quantize.prepare(cancelling(), X, effort="fast", **options)

    def test_names_the_layers_and_remedies_that_work(self):
        path = scratch("model.tflite")
        with self.assertRaisesRegex(quantize.ExportError, "(?s)far from float.*spread") as caught:
            quantize.export(self.prepare(), path)
        self.assertFalse(os.path.exists(path))
        remedies = re.findall(r"(?m)^  (.*)  # Gives", str(caught.exception))
        self.assertNotEmpty(remedies)
        for remedy in remedies:
            quantize.export(quantize.prepare(cancelling(), X, **eval(f"dict({remedy})")), path)
            test = normal(50, 4, seed=1) / 2
            self.assertLess(np.std(read(path)(test)[0] - cancelling()(test)), 0.3)

    def test_an_offset_hides_no_error(self):
        model = traced(lambda x: x + 1e6, None, 4)
        with warnings.catch_warnings(action="ignore"):
            qmodel = quantize.prepare(model, X, effort="fast")
        with self.assertRaisesRegex(quantize.ExportError, "allow_inaccurate=True"):
            quantize.export(qmodel, scratch("model.tflite"))

    @parameterized.parameters("allowed", "widths", "trained")
    def test_other_far_files_get_a_warning(self, case):
        qmodel = self.prepare(weight_bits=7 if case == "widths" else 8)
        if case == "trained":
            qmodel.compile("adam", "mse")
            qmodel.train_on_batch(X, X)
        with self.assertWarnsRegex(UserWarning, "far from float"):
            report = quantize.export(
                qmodel, scratch("a.tflite"), allow_inaccurate=case == "allowed"
            )
        self.assertIn("warning: The file is far", str(report))
