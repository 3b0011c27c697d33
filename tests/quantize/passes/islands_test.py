"""What stays float: simulated, trained, converted and reported."""

import pathlib
import unittest

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from tflite_micro.python.tflite_micro import runtime

import quantize
from tests.oracles import MODELS, File, normal, sqnr

L = keras.layers
X = normal(16, 6)
W = [normal(6, 6, seed=seed) / 2 for seed in (1, 2, 3)]


def prepare(model, data, **options):
    return quantize.prepare(model, data, effort="fast", **options)


def three_layers():
    keras.utils.set_random_seed(0)
    layers = [L.Dense(6, activation="tanh", name=name) for name in ("first", "middle", "last")]
    return keras.Sequential([keras.Input((6,)), *layers])


def traced(function, *shape, dtype="float32"):
    return tf.function(function, input_signature=[tf.TensorSpec(shape, dtype)], autograph=False)


def by_sample(function, x):
    rows = [tf.nest.flatten(function(sample[None])) for sample in x]
    return [np.concatenate(list(map(np.atleast_1d, column))) for column in zip(*rows)]


def halve_until_small(x):
    (y,) = tf.while_loop(
        lambda y: tf.reduce_max(tf.abs(y)) > 0.5, lambda y: [y * 0.99], [tf.matmul(x, W[0])]
    )
    return tf.matmul(y, W[1])


def branch(x):
    y = tf.matmul(x, W[0])
    return tf.matmul(tf.cond(x[0, 0] > 0, lambda: y * 2.0, lambda: tf.ones_like(y)), W[1])


def old_style(function):
    """Returns a frozen graph with Switch and Merge nodes."""
    was_enabled = tf.compat.v1.control_flow_v2_enabled()
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            tf.identity(function(tf.compat.v1.placeholder(tf.float32, (1, 6), "x")), "y")
    finally:
        if was_enabled:
            tf.compat.v1.enable_control_flow_v2()
    return graph.as_graph_def()


def pair_products(x):
    return tf.transpose(tf.math.unsorted_segment_prod(tf.transpose(x), [0, 0, 1, 1, 2, 2], 3))


class ExcludedLayerTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        ("first", "float32", "int8", 1, 0),
        ("middle", "int8", "int8", 1, 1),
        ("last", "int8", "float32", 0, 1),
        ("first|last", "float32", "float32", 1, 1),
        ("first|middle|last", "float32", "float32", 0, 0),
    )
    def test_converts_only_where_float_meets_integer(self, pattern, first, last, ups, downs):
        model = three_layers()
        file = File.export(prepare(model, X, rules={pattern: "float"}))
        self.assertEqual((file.report.inputs[0].dtype, file.report.outputs[0].dtype), (first, last))
        self.assertEqual((file.ops.count("QUANTIZE"), file.ops.count("DEQUANTIZE")), (ups, downs))
        self.assertGreater(sqnr(model(X), file(X)), 28)
        self.assertIn(f"the rule {pattern!r}", str(file.report))

    def test_trains_the_weights_inside_and_exports_them(self):
        qmodel = prepare(three_layers(), X, rules={"middle": "float"})
        before = {v.name: v.numpy() for v in qmodel.trainable_variables}
        qmodel.compile(keras.optimizers.SGD(0.3), "mse")
        qmodel.fit(X, normal(16, 6, seed=5), epochs=2, verbose=0)
        moved = [v.name for v in qmodel.trainable_variables if (v.numpy() != before[v.name]).any()]
        for layer in ("first", "middle", "last"):
            self.assertIn(f"{layer}.kernel", " ".join(moved))
        file = File.export(qmodel)
        self.assertAllClose(file(X)[0], qmodel(X), atol=2.1 * file.output_steps[0])

    def test_takes_along_what_folds_into_it(self):
        layers = [L.Dense(6), L.Dense(6, name="kept"), L.BatchNormalization(), L.ReLU(), L.Dense(6)]
        qmodel = prepare(keras.Sequential([keras.Input((6,)), *layers]), X, rules={"kept": "float"})
        dense = "FULLY_CONNECTED"
        self.assertEqual(File.export(qmodel).ops, [dense, "DEQUANTIZE", dense, "QUANTIZE", dense])

    def test_dropout_acts_between_float_layers(self):
        layers = [L.Dense(6, name="one"), L.Dropout(0.5), L.Dense(6, name="two")]
        qmodel = prepare(keras.Sequential([keras.Input((6,)), *layers]), X, rules={".": "float"})
        self.assertNotAllClose(qmodel(X, training=True), qmodel(X))
        self.assertEqual(File.export(qmodel).ops, ["FULLY_CONNECTED"] * 2)

    def test_survives_saving(self):
        qmodel = prepare(three_layers(), X, rules={"middle": "float"})
        path = pathlib.Path(self.get_temp_dir(), "island.keras")
        qmodel.save(path)
        loaded = keras.models.load_model(path)
        self.assertAllEqual(loaded(X), qmodel(X))
        self.assertEqual(File.export(loaded).content, File.export(qmodel).content)

    def test_runs_in_tflite_micro(self):
        qmodel = prepare(three_layers(), X, rules={"middle": "float"}, target="tflite-micro")
        file = File.export(qmodel, input_type="float32", output_type="float32")
        micro = runtime.Interpreter.from_bytes(file.content)
        micro.set_input(X[:1], 0)
        micro.invoke()
        self.assertAllClose(micro.get_output(0), file(X[:1])[0], atol=0.03)

    def test_a_float_end_has_no_integer_type(self):
        qmodel = prepare(three_layers(), X, rules={"first": "float"})
        with self.assertRaisesRegex(quantize.ExportError, "stays float"):
            File.export(qmodel, input_type="int8")


class ControlFlowTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(
        [{"function": halve_until_small, "op": "WHILE"}, {"function": branch, "op": "IF"}],
        is_old=[False, True],
    )
    def test_stays_whole_between_integer_layers(self, function, op, is_old):
        model = old_style(function) if is_old else traced(function, 1, 6)
        ends = {"inputs": ["x"], "outputs": ["y"]} if is_old else {}
        x = X + np.sign(X) * 0.1  # Away from the branch's threshold.
        with self.assertRaisesRegex(quantize.UnsupportedError, "depends on the data"):
            prepare(model, x, **ends)
        qmodel = prepare(model, x, allow_float=True, **ends)
        file = File.export(qmodel)
        self.assertIn(op, file.ops)
        for number, code in enumerate(file.ops):
            if code == "FULLY_CONNECTED":
                self.assertEqual(file.types[file.graph.operators[number].inputs[1]], "INT8")
        self.assertEqual(file.ops.count("FULLY_CONNECTED"), 2)
        self.assertGreater(sqnr(by_sample(function, x), file(x)), 25)
        qmodel.compile("sgd", "mse")
        self.assertTrue(np.isfinite(qmodel.train_on_batch(x[:2], x[:2])))

    def test_what_reads_a_growing_result_stays_with_the_loop(self):
        def grow(x):
            (rows,) = tf.while_loop(
                lambda rows: tf.reduce_sum(rows[:, 0] ** 2 + 1.0) < 6.0,
                lambda rows: [tf.concat([rows, rows[:1]], 0)],
                [x],
                shape_invariants=[tf.TensorShape((None, 6))],
            )
            return tf.matmul(rows, W[1]) * tf.cast(tf.shape(rows)[0], tf.float32)

        file = File.export(prepare(traced(grow, None, 6), X, allow_float=True))
        self.assertAllClose(file(X), by_sample(grow, X), atol=1e-4)

    def test_two_loops_keep_their_own_subgraphs(self):
        def twice(x):
            return halve_until_small(branch(x) * 3.0)

        x = X + np.sign(X) * 0.1
        file = File.export(prepare(traced(twice, 1, 6), x, allow_float=True))
        self.assertLen(file.model.subgraphs, 5)
        self.assertGreater(sqnr(by_sample(twice, x), file(x)), 20)


class FrontAndBackEndTest(tf.test.TestCase):
    def test_a_spectrogram_takes_float_samples(self):
        mel = tf.signal.linear_to_mel_weight_matrix(6, 33, 8000, 80.0, 3800.0).numpy()

        def listen(samples):
            spectrum = tf.abs(tf.signal.stft(samples, 64, 32))
            features = tf.math.log(tf.tensordot(spectrum, mel, 1) + 1e-6)
            return tf.matmul(tf.reduce_mean(features, 1), W[0])

        # Quiet clips would round to nothing in 8 bits.
        clips = normal(16, 256) * np.logspace(-4, 0, 16, dtype="float32")[:, None]
        qmodel = prepare(traced(listen, None, 256), clips, allow_float=True)
        file = File.export(qmodel)
        self.assertEqual(file.report.inputs[0].dtype, "float32")
        self.assertEqual((file.ops.count("QUANTIZE"), file.ops.count("DEQUANTIZE")), (1, 0))
        self.assertGreater(sqnr(listen(clips), file(clips)), 30)
        self.assertGreater(sqnr(listen(clips), qmodel(clips)), 30)

    def test_an_input_may_be_text(self):
        model = traced(lambda s: tf.cast(s == "yes", tf.float32) @ W[0], None, 6, dtype="string")
        words = np.where(X > 0, b"yes", b"no").astype(object)
        file = File.export(prepare(model, words, allow_float=True))
        self.assertGreater(sqnr(model(words), file(words)), 30)

    def test_suppression_gives_as_many_boxes_as_it_finds(self):
        def detect(x):
            corners = tf.reshape(tf.matmul(x, W[0]), [3, 2])
            boxes = tf.concat([corners, corners + 2.0], 1)
            scores = tf.sigmoid(tf.matmul(x, W[1][:, :3]))[0]
            kept = tf.image.non_max_suppression(boxes, scores, 3, 0.9, 0.5)
            return tf.gather(boxes, kept), kept, tf.shape(kept)[0]

        file = File.export(prepare(traced(detect, 1, 6), X, allow_float=True))
        self.assertEqual([port.shape for port in file.report.outputs], [(None, 4), (None,), ()])
        self.assertEqual(file.ops.count("QUANTIZE"), 0)
        counts = set()
        for x in X[np.abs(X @ W[1][:, :3]).min(1) > 0.1]:
            (boxes, kept, count), expected = file(x[None]), detect(x[None])
            self.assertCountEqual(kept, expected[1].numpy())
            self.assertAllClose(
                boxes[kept.argsort()], expected[0].numpy()[np.argsort(expected[1])], atol=0.1
            )
            counts.add(count.item())
        self.assertGreater(len(counts), 1)

    @unittest.skipUnless(MODELS.exists(), "needs the shared models")
    def test_a_keyword_model_from_its_samples(self):
        path = MODELS / "arm_kws" / "DS_CNN_S.pb"
        clips = normal(4, 16000, 1) * 0.1
        ends = {"inputs": ["decoded_sample_data"], "outputs": ["labels_softmax"]}
        qmodel = prepare(
            path, clips, feeds={"decoded_sample_data:1": 16000}, allow_float=True, **ends
        )
        file = File.export(qmodel)
        self.assertNotIn("CUSTOM", file.ops)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
            feeds = {"decoded_sample_data:0": clips[0], "decoded_sample_data:1": 16000}
            expected = session.run("labels_softmax:0", feeds)
        self.assertAllClose(file(clips[:1])[0], expected, atol=0.05)
        qmodel.compile("sgd", "mse")
        self.assertTrue(np.isfinite(qmodel.train_on_batch(clips[:1], expected)))


class RefusalTest(tf.test.TestCase):
    def test_prepare_names_what_the_converter_lacks(self):
        def invert(x):
            return tf.linalg.inv(tf.reshape(tf.matmul(x, W[0])[:, :4], [-1, 2, 2]), name="undo")

        with self.assertRaisesRegex(quantize.UnsupportedError, "MatrixInverse at undo"):
            prepare(traced(invert, None, 6), X, allow_float=True)

    def test_prepare_names_what_the_target_lacks(self):
        model = traced(pair_products, None, 6)
        with self.assertRaisesRegex(quantize.UnsupportedError, "tflite-micro.*SEGMENT_PROD"):
            prepare(model, X, allow_float=True, target="tflite-micro")

    def test_a_rule_allows_only_what_it_names(self):
        def model(x):
            return pair_products(tf.matmul(x, W[0], name="mix"))

        with self.assertRaisesRegex(quantize.UnsupportedError, "UnsortedSegmentProd at"):
            prepare(traced(model, None, 6), X, rules={"mix": "float"})
